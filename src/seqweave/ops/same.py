"""A custom op that raises on all ranks unless they hold the same whole tensors."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from seqweave.backends import hardware
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.terms import digest
from seqweave.encoding import freeze, target_of
from seqweave.errors import RankMismatchError
from seqweave.ops.digests import digests, rounds, sketches
from seqweave.ops.effects import mark_communicating

_SHOWN = 8  # integers that an error lists


@torch.library.custom_op("seqweave::same", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def same_op(
    handle: Tensor, tensors: list[Tensor], names: str, notes: str, extras: Tensor, ranks: int
) -> Tensor:
    """Every rank's `extras`, which travel in the same handshake. Only the compiler reads `ranks`.

    `names` has a line for each tensor, and `notes` a line `name=text` for each other value.
    """
    cp_group: CPGroup = target_of(handle)
    described = defaultdict(list)
    for note in notes.splitlines():
        name, _, text = note.partition("=")
        described[name].append(text)
    named = sorted(zip(names.splitlines(), tensors, strict=True), key=lambda each: each[0])
    shapes = [(name, each.dtype, each.shape) for name, each in named]
    # While a CUDA graph is being captured, the device has no values to give.
    named = [(name, each) for name, each in named if not hardware.is_capturing(each.device)]
    floats = []
    for (name, tensor), own in zip(named, digests([each for _, each in named]), strict=True):
        text = f"{tensor.dtype} {list(tensor.shape)}"
        if rounds(tensor):
            floats.append(own)
        elif tensor.numel() <= _SHOWN:
            text = str(tensor.tolist())
        else:
            text += f" #{own.hex()}"
        described[name].append(text)
    fields = {f"argument {name}": ", ".join(described[name]) for name in sorted(described)}
    terms = cp_group.terms(
        {"operation": "a model's forward", "arguments": sorted(described), **fields}, shapes
    )
    bits = int.from_bytes(digest(repr(floats), 8), "little", signed=True)
    numbers = cp_group.agree(terms, None, [bits, *extras.tolist()])
    if len({each[0] for each in numbers}) > 1:
        _check_close(cp_group, [each for each in named if rounds(each[1])])
    return torch.tensor([each[1:] for each in numbers], dtype=torch.int64, device="cpu")


def _check_close(cp_group: CPGroup, named: list[tuple[str, Tensor]]) -> None:
    """The ranks' floats are not the same to the last bit, and need not be."""
    assert cp_group.peers is not None
    own = torch.stack(sketches([each for _, each in named]))
    gathered = cp_group.peers.all_gather("comparing a model's inputs", freeze(own).content)
    theirs = torch.frombuffer(bytearray().join(gathered), dtype=own.dtype).view(-1, *own.shape)
    for (name, tensor), sketch in zip(named, theirs.unbind(1), strict=True):
        # Last bits that differ everywhere move a projection by about 1.3 eps of the norm.
        allowed = max(6 * torch.finfo(tensor.dtype).eps, 1e-4) * sketch[:1, :, :1]
        if others := ((sketch - sketch[0]).abs() > allowed).flatten(1).any(1).nonzero().tolist():
            raise RankMismatchError(
                f"argument {name} has other values on rank{'s' * (len(others) > 1)} "
                f"{', '.join(str(rank) for (rank,) in others)} than on rank 0. Every rank needs "
                "the same whole input: seed the ranks alike, or broadcast it"
            )


@same_op.register_fake
def _(
    handle: Tensor, tensors: list[Tensor], names: str, notes: str, extras: Tensor, ranks: int
) -> Tensor:
    return extras.new_empty(ranks, len(extras))


mark_communicating(same_op)
