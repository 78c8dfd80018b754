"""When a collective over another process group, as in tensor parallelism, can run on shards."""

from __future__ import annotations

from typing import Any, NoReturn

import torch.distributed as dist

from seqweave import _torch
from seqweave.call import current
from seqweave.context import ContextParallel
from seqweave.ops.same_tokens import have_same_tokens, same_tokens_op
from seqweave.sharded.sharding import Sharding

MESH_ADVICE = (
    "Tensor parallelism needs a dimension of its own: mesh = init_device_mesh(device, (c, t), "
    'mesh_dim_names=("context", "tensor")), with mesh["tensor"] for the weights and '
    'ContextParallel(mesh=mesh["context"])'
)


def overlaps(ranks: Any, cp: ContextParallel) -> bool:
    """Whether these global ranks include another rank of the context."""
    return len(set(ranks).intersection(cp._global_ranks)) > 1


def holds_same_tokens(group: Any, sharding: Sharding) -> bool:
    """Whether each rank of the group has the tokens that this one has. They all ask together."""
    cp, group = sharding.cp, _torch.distributed.group_named(group or dist.group.WORLD)
    if overlaps(dist.get_process_group_ranks(group), cp):
        return False
    if group.size() == 1:
        return True
    layout = sharding.layout
    if not sharding.owners.ranks.in_graph:
        return have_same_tokens(cp._cp_group, group.group_name, layout.placement(), sharding.dim)
    same_tokens_op(cp._handle, group.group_name, layout.spec, list(layout.data), sharding.dim)
    return True


def check_sum(group: Any, sharding: Sharding) -> None:
    """A sum over the context's own ranks is gathered, and right only if their weights agree."""
    cp, model = sharding.cp, current.cell.value.model
    ranks = dist.get_process_group_ranks(_torch.distributed.group_named(group or dist.group.WORLD))
    weights = filter(_torch.distributed.is_dtensor, model.parameters() if model else ())
    if overlaps(ranks, cp) and (
        sharding.owners.ranks.in_graph
        or any(overlaps(_torch.distributed.ranks_of_mesh(each.device_mesh), cp) for each in weights)
    ):
        refuse_own_ranks()


def refuse_own_ranks() -> NoReturn:
    raise ValueError(
        f"the model splits its weights over the ranks that split its tokens. {MESH_ADVICE}"
    )
