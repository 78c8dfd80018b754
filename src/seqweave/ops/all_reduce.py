"""The sum of a tensor over the ranks, with the same bits on each."""

from __future__ import annotations

import torch
from torch import Tensor

from seqweave.comm.cp_group import CPGroup
from seqweave.comm.transport import TensorSpec
from seqweave.encoding import target_of
from seqweave.ops.effects import mark_communicating

_ONE_ROUND = 2**10  # elements, up to which a second round costs more than sending everyone all


@torch.library.custom_op(
    "seqweave::all_reduce", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def all_reduce_op(tensor: Tensor, handle: Tensor) -> Tensor:
    """Each rank adds up one part in order of rank, and sends that to the others."""
    cp_group: CPGroup = target_of(handle)
    fields = {"shape": list(tensor.shape), "dtype": tensor.dtype, "device": tensor.device.type}
    cp_group.agree({"operation": "the sum of a gradient over the ranks", **fields}, None)
    flat, ranks, rank = tensor.flatten(), cp_group.size, cp_group.rank
    small = len(flat) <= max(_ONE_ROUND, ranks)
    parts = [flat] * ranks if small else list(flat.tensor_split(ranks))
    with cp_group.communicating("all-reduce", tensor.device):
        addends = _exchange(cp_group, parts, [parts[rank]] * ranks)
        exact = torch.promote_types(flat.dtype, torch.float32)
        total = torch.stack(addends).sum(0, dtype=exact).to(flat.dtype)
        if not small:
            total = torch.cat(_exchange(cp_group, [total] * ranks, parts))
    return total.view(tensor.shape)


def _exchange(cp_group: CPGroup, sends: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """One vector to each rank, and from each one that is `like` the given one."""
    if not len(sends[0]):
        return like
    receives = {peer: [TensorSpec((len(each),), each.dtype)] for peer, each in enumerate(like)}
    outgoing = {peer: [each] for peer, each in enumerate(sends)}
    arrival = cp_group.transport.exchange(
        "all-reduce", "gradients", outgoing, receives, sends[0].device
    )
    return [each for _, (each,) in sorted(arrival().items())]


all_reduce_op.register_fake(lambda tensor, handle: tensor.new_empty(tensor.shape))
mark_communicating(all_reduce_op)
