"""Rules that reduce over the tokens. Each rank reduces its own, and only those results travel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.redistribute import name_of
from seqweave.sharded.rulebook import DeclinedError, Function, collective
from seqweave.sharded.rules.elementwise import dimensions
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, resized


def of_each_rank(own: Tensor, sharding: Sharding) -> Tensor:
    """`[ranks, *shape]`, with gradients."""
    cp = sharding.cp
    return cp.unshard(own[None], runs.layout(cp.size, cp.size), dim=0)


def sum_over_ranks(partial: Tensor, sharding: Sharding) -> Tensor:
    return of_each_rank(partial, sharding).sum(0, dtype=partial.dtype)


def across_tokens(tensor: Tensor, dim: Any) -> list[int]:
    """The dimensions that are reduced. The call is declined unless the tokens' is among them."""
    dims = list(range(tensor.ndim)) if dim is None else dimensions(dim, tensor.ndim)
    if not isinstance(tensor, Sharded) or tensor.sharding.dim not in dims or 0 in tensor.shape:
        raise DeclinedError
    return dims


@collective("sum mean")
def total(
    function: Function,
    tensor: Sharded,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dims, local = across_tokens(tensor, dim), tensor.local
    kind = function(local.new_empty(0, 1), 1, dtype=dtype).dtype  # autocast may widen it
    exact = torch.promote_types(kind, torch.float32) if kind.is_floating_point else kind
    local = local if dtype is None else local.to(dtype)
    result = sum_over_ranks(local.sum(dims, keepdim, dtype=exact), tensor.sharding)
    if name_of(function) == "mean":
        result = result / math.prod([tensor.shape[each] for each in dims])
    return result.to(kind)


@collective("all any")
def truth(function: Function, tensor: Sharded, dim: Any = None, keepdim: bool = False) -> Tensor:
    dims = across_tokens(tensor, dim)
    return function(of_each_rank(function(tensor.local, dims, keepdim), tensor.sharding), 0)


@collective("amax amin")
def extreme(function: Function, tensor: Sharded, dim: Any = None, keepdim: bool = False) -> Any:
    """The gradient is shared evenly between the elements that tie."""
    dims = across_tokens(tensor, dim)
    if not tensor.is_floating_point():
        return NotImplemented
    sharding, local, largest = tensor.sharding, tensor.local, "max" in name_of(function)
    reduce, values = torch.amax if largest else torch.amin, local.detach()
    if sharding.owned == 0:
        shape = resized(local.shape, sharding.dim, 1)
        values = values.new_full(shape, -math.inf if largest else math.inf)
    result = reduce(of_each_rank(reduce(values, dims, True), sharding), 0)
    if local.requires_grad and torch.is_grad_enabled():
        ties = local == result
        # These carry the gradient, and add nothing: they are zeros, or the result's own infinity.
        zeros = torch.where(ties, local - result.nan_to_num(0, 0, 0), 0).sum(dims, True)
        count = sum_over_ranks(ties.sum(dims, True), sharding).clamp(min=1)
        result = result + sum_over_ranks(zeros, sharding) / count
    return result if keepdim else result.squeeze(tuple(dims))


@collective("max min")
def extreme_of_all(function: Function, tensor: Sharded) -> Any:
    return extreme(function, tensor)
