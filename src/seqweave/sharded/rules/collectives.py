"""Rules for the model's own collectives. Among ranks that hold the same tokens, shards will do."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from seqweave import _torch
from seqweave.sharded import aliases
from seqweave.sharded.dispatch import gather_first
from seqweave.sharded.other_groups import check_sum, holds_same_tokens
from seqweave.sharded.redistribute import name_of
from seqweave.sharded.rulebook import UNSEEN_WRITERS, Function, decomposition
from seqweave.sharded.tensor import Sharded, from_local, wrap

_COLLECTIVES = [
    getattr(dist, name)
    for name in """
        all_gather all_gather_into_tensor all_gather_single all_reduce all_reduce_coalesced
        all_to_all all_to_all_single broadcast gather recv reduce reduce_scatter
        reduce_scatter_single reduce_scatter_tensor scatter
    """.split()  # noqa: SIM905
    if hasattr(dist, name)
]
UNSEEN_WRITERS.update(_COLLECTIVES)


@decomposition(*_COLLECTIVES, priority=-1)
def on_wholes(function: Function, *args: Any, **kwargs: Any) -> Any:
    return gather_first(_finished(function), args, kwargs, name_of(function), writes_unseen=True)


def _finished(function: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(work := function(*args, **kwargs), dist.Work):
            work.wait()
        return work

    return run


def sums_shards(tensor: Any, group: Any) -> bool:
    """Whether an all-reduce of the tensor may run on its shard."""
    if not isinstance(tensor, Sharded):
        return False
    check_sum(group, tensor.sharding)
    return holds_same_tokens(group, tensor.sharding)


@decomposition(dist.all_reduce)
def all_reduce(function: Function, tensor: Sharded, op: Any, group: Any, async_op: bool) -> Any:
    if not sums_shards(tensor, group):
        return NotImplemented
    own = tensor.local.detach().contiguous()
    work = _finished(function)(own, op=op, group=group, async_op=async_op)
    if not tensor.local.is_contiguous():
        aliases.write(tensor.local, own, raw=True)
    aliases.note_write(tensor)
    return work


@decomposition("_c10d_functional:all_reduce")
def functional_all_reduce(function: Function, tensor: Sharded, op: str, group: Any) -> Any:
    if not sums_shards(tensor, group):
        return NotImplemented
    return from_local(function(tensor.local, op, group), tensor.sharding)


@decomposition("_c10d_functional:wait_tensor")
def wait(function: Function, tensor: Sharded) -> Tensor:
    return wrap(function(tensor.local), tensor.spec)


@decomposition("_c10d_functional:_wrap_tensor_autograd")
def wait_now(function: Function, tensor: Sharded) -> Tensor:
    """It would wait at the first use, which the rules come before."""
    return _torch.distributed.wait_tensor(tensor)


@decomposition("torch:_AllReduce")
def differentiable_all_reduce(apply: Function, op: Any, group: Any, tensor: Sharded) -> Any:
    """Of `torch.distributed.nn.functional`."""
    if not sums_shards(tensor, group):
        return NotImplemented
    return from_local(apply(op, group, tensor.local), tensor.sharding)
