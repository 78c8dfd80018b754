"""The sum of a tensor over the ranks, with the same bits on each."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from seqweave.backends.protocol import cast
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.transport import Messages
from seqweave.encoding import target_of
from seqweave.ops.effects import mark_communicating

_ONE_ROUND = 2**10  # elements, up to which a second round costs more than sending everyone all
# Elements from which a sum goes in pieces: where memory is to be saved, and anywhere.
_LARGE, _HUGE, _PIECES = 2**18, 2**26, 8


@torch.library.custom_op(
    "seqweave::all_reduce", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def all_reduce_op(tensor: Tensor, handle: Tensor) -> Tensor:
    """Each rank adds up one part in order of rank, and sends that to the others."""
    cp_group: CPGroup = target_of(handle)
    fields = {"shape": list(tensor.shape), "dtype": tensor.dtype, "device": tensor.device.type}
    cp_group.agree({"operation": "the sum of a gradient over the ranks", **fields}, None)
    with cp_group.communicating("all-reduce", tensor.device):
        if not tensor.numel():
            return tensor.new_empty(tensor.shape)
        if tensor.numel() < (_LARGE if cp_group.saving_memory else _HUGE):
            return _sum(cp_group, tensor.flatten()).view(tensor.shape)
        total = tensor.new_empty(tensor.shape)
        pieces = (each.flatten().chunk(_PIECES) for each in (total, tensor))
        for target, piece in zip(*pieces, strict=True):
            target.copy_(_sum(cp_group, piece))
        return total


def _sum(cp_group: CPGroup, flat: Tensor) -> Tensor:
    count, ranks = len(flat), cp_group.size
    small = count <= max(_ONE_ROUND, ranks)
    if padding := 0 if small else -count % ranks:
        flat = functional.pad(flat, (0, padding))
    addends = _exchange(cp_group, "allgather" if small else "alltoall", flat)
    exact = torch.promote_types(flat.dtype, torch.float32)
    total = cast(addends.sum(0, dtype=exact), flat.dtype)
    del addends  # before the result takes as much again
    if not small:
        total = _exchange(cp_group, "allgather", total).view(-1)
    return total[:count] if padding else total


def _exchange(cp_group: CPGroup, method: str, vector: Tensor) -> Tensor:
    """A row from each rank: its whole vector, or under "alltoall" this rank's part of it."""
    ranks = cp_group.size
    if ranks == 1:
        return vector[None]
    rows = vector.new_empty(ranks, len(vector) // (ranks if method == "alltoall" else 1))
    outbox, inbox = _as_bytes(vector), rows.view(-1).view(torch.uint8)
    messages = _messages(method, len(inbox) // ranks, ranks)
    cp_group.transport.start("all-reduce", "gradients", messages, outbox, inbox)()
    return rows


def _as_bytes(vector: Tensor) -> Tensor:
    if vector.stride(0) != 1 or vector.is_conj() or vector.is_neg():
        vector = vector.new_empty(len(vector)).copy_(vector)
    return vector.view(torch.uint8)


@lru_cache(maxsize=256)
def _messages(method: str, size: int, ranks: int) -> Messages:
    """Of so many bytes each."""
    parts = {peer: slice(peer * size, (peer + 1) * size) for peer in range(ranks)}
    sends = parts if method == "alltoall" else dict.fromkeys(parts, slice(0, size))
    moved = size * (ranks - 1)
    return Messages(method, sends, parts, moved, moved, ([size] * ranks, [size] * ranks))


all_reduce_op.register_fake(lambda tensor, handle: tensor.new_empty(tensor.shape))
mark_communicating(all_reduce_op)
