"""Whether the ranks of another process group, such as a tensor-parallel one, hold the same tokens.

Each is in a context of its own, which chooses a layout by its own inputs.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.host_channel import channel_for
from seqweave.comm.terms import digest
from seqweave.encoding import target_of
from seqweave.layouts.placements import Placement, read_layout
from seqweave.ops.effects import mark_communicating

# With the model's call in which they were given.
_answers: weakref.WeakKeyDictionary[CPGroup, tuple[int, dict[object, bool]]]
_answers = weakref.WeakKeyDictionary()


def have_same_tokens(cp_group: CPGroup, group_name: str, layout: Placement, dim: int) -> bool:
    """All ranks of the group ask together, on the CPU, and once in a model's call."""
    if (own := cp_group.peers) is None:
        return True
    if _answers.get(cp_group, (None,))[0] != own.epoch:
        _answers[cp_group] = own.epoch, {}
    answers, key = _answers[cp_group][1], (group_name, layout, dim)
    if key not in answers:
        group = _torch.distributed.group_named(group_name)
        channel = channel_for(group, tuple(range(group.size())), own.timeout)
        tokens = digest(repr((layout.sharded[cp_group.rank], layout.length, dim)))
        answers[key] = len(set(channel.all_gather("comparing another group's tokens", tokens))) == 1
    return answers[key]


@torch.library.custom_op(
    "seqweave::same_tokens", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def same_tokens_op(
    handle: Tensor, group_name: str, spec: str, data: Sequence[Tensor], dim: int
) -> None:
    """A graph cannot fall back on a gather, so it raises."""
    if not have_same_tokens(target_of(handle), group_name, read_layout(spec, data), dim):
        raise ValueError(
            "a compiled collective joins ranks that hold other tokens; take its group and the "
            "context from two dimensions of one mesh, and give all those ranks the same inputs"
        )


same_tokens_op.register_fake(lambda *_: None)
mark_communicating(same_tokens_op)
