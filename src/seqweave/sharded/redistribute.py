"""Move between whole tensors and shards, and between shardings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave.call import report_gather
from seqweave.halo import fetch_ranges
from seqweave.nested import replace
from seqweave.sharded import gradients
from seqweave.sharded.averaging import averager_of
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, Wrapper, from_local, memory_order, unpermuted

_FEW_RUNS = 4  # on one rank; more are selected by an index


# For the model's side of a rule, where a whole tensor's gradient is one device's.


def shard(whole: Tensor, sharding: Sharding) -> Tensor:
    """A sharded copy. Backward gathers the gradient."""
    return from_local(own_rows(whole, sharding, copy=True), sharding, memory_order(whole))


def own_rows(whole: Tensor, sharding: Sharding, copy: bool = False) -> Tensor:
    """This rank's tokens of a whole tensor, as a plain one."""

    def forward(whole: Tensor) -> Tensor:
        return take(whole, sharding).clone() if copy else take(whole, sharding)

    if not gradients.needs_gradient(whole) or averager_of(whole, sharding.cp):
        return forward(gradients.replicated(whole, sharding.cp))
    return gradients.linear(whole, lambda x: forward(x).detach(), partial(_unshard, sharding))


def full_tensor(tensor: Sharded, average: bool = False) -> Tensor:
    """The whole tensor, with its dimensions in one device's order in memory.

    Backward takes this rank's rows. With `average` the ranks' gradients may differ, and it takes
    those of their mean.
    """
    local, sharding = tensor.local, tensor.sharding
    if not gradients.needs_gradient(local):
        whole = _unshard(sharding, local)
    elif average:
        local = gradients.linear(local, Tensor.detach, lambda rows: rows / sharding.cp.size)
        whole = _unshard(sharding, local)
    else:
        whole = gradients.linear(
            local, partial(_unshard, sharding), partial(take, sharding=sharding)
        )
    order = memory_order(tensor)
    return whole if order == sorted(order) else unpermuted(whole.permute(order).contiguous(), order)


def full_tensors(value: Any) -> Any:
    """`value`, with an ordinary copy of each tensor in it that stands for another."""
    return replace(value, Wrapper, _full)


def _full(tensor: Wrapper) -> Tensor:
    return full_tensor(tensor) if isinstance(tensor, Sharded) else full_tensors(tensor.unwrapped())


def local_part(tensor: Tensor, sharding: Sharding | None, function: Any = None) -> Tensor:
    """`align`, for a tensor that may be whole with one device's gradient."""
    if isinstance(tensor, Sharded):
        return align(tensor, sharding, function)
    return tensor if sharding is None else own_rows(tensor, sharding)


# For the inside of a rule, where a whole tensor's gradient is a partial sum.


def take(whole: Tensor, sharding: Sharding) -> Tensor:
    """This rank's tokens of a whole tensor: a view where they are one run."""
    runs, rank, dim = sharding.runs, sharding.cp.rank, sharding.dim
    if runs is None or len(runs) > _FEW_RUNS * sharding.cp.size:
        return whole.index_select(dim, sharding.owners.positions(whole.device))
    pieces, at = [], 0
    for owner, count in runs:
        if owner == rank:
            pieces.append(whole.narrow(dim, at, count))
        at += count
    if len(pieces) > 1:
        return torch.cat(pieces, dim)
    return pieces[0] if pieces else whole.narrow(dim, 0, 0)


def all_gather(tensor: Any) -> Any:
    """All the tokens of a sharded tensor. Anything else stays as it is."""
    return _unshard(tensor.sharding, tensor.local) if isinstance(tensor, Sharded) else tensor


def align(tensor: Tensor, sharding: Sharding | None, function: Any) -> Tensor:
    """An operand's shard under `sharding`, or all of it under `None`, for `function`."""
    if isinstance(tensor, Sharded):
        own = tensor.sharding
        if sharding is not None and own.dim == sharding.dim:
            if own.same_as(sharding):
                return tensor.local
            if own.cp is sharding.cp and own.length == sharding.length and sharding.owners.ranges:
                return _reshard(tensor, sharding)
        if function is not None:
            report_gather(name_of(function))
        if sharding is not None and own.cp is not sharding.cp:
            return own_rows(full_tensor(tensor), sharding)
        tensor = all_gather(tensor)
    return tensor if sharding is None else take(tensor, sharding)


def _unshard(sharding: Sharding, local: Tensor) -> Tensor:
    while isinstance(local, Wrapper) and type(local) is not Sharded:
        local = local.unwrapped()
    local = full_tensor(local) if type(local) is Sharded else local
    return sharding.cp.unshard(local, sharding.layout, dim=sharding.dim)


def _reshard(tensor: Sharded, sharding: Sharding) -> Tensor:
    """Only the rows that change owner travel."""
    ranges = sharding.owners.ranges or ()
    return fetch_ranges(tensor.local, sharding.cp, tensor.sharding.layout, ranges, sharding.dim)


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
