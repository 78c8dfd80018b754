"""Rules that reduce over the tokens. Each rank reduces its own, and only those results travel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.rulebook import Function
from seqweave.sharded.rules.elementwise import along, pointwise
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, name_of, resized, whole_shape


def of_each_rank(own: Tensor, sharding: Sharding) -> Tensor:
    """`[ranks, *shape]`, with gradients."""
    cp = sharding.cp
    return cp.unshard(own[None], runs.layout(cp.size, cp.size), dim=0)


def sum_over_ranks(partial: Tensor, sharding: Sharding) -> Tensor:
    return of_each_rank(partial, sharding).sum(0, dtype=partial.dtype)


def total(
    function: Function,
    tensor: Sharded,
    dims: list[int],
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    divisor: int = 1,
) -> Any:
    kind = function(tensor.new_empty(0, 1), 1, dtype=dtype).dtype  # autocast may widen it
    exact = torch.promote_types(kind, torch.float32) if kind.is_floating_point else kind
    result = sum_over_ranks(tensor.sum(dims, keepdim, dtype=exact), tensor.sharding)
    return (result if divisor == 1 else result / divisor).to(kind)


def mean(function: Function, tensor: Sharded, dims: list[int], *args: Any, **kwargs: Any) -> Any:
    count = math.prod([whole_shape(tensor)[dim] for dim in dims])
    return total(function, tensor, dims, *args, **kwargs, divisor=count)


def truth(
    function: Function, tensor: Sharded, dims: list[int], dim: Any = None, keepdim: bool = False
) -> Any:
    """`all` and `any`."""
    return function(of_each_rank(function(tensor, dims, keepdim), tensor.sharding), 0)


def extreme(
    function: Function, tensor: Sharded, dims: list[int], dim: Any = None, keepdim: bool = False
) -> Any:
    """`amax` and `amin`, whose gradient is shared evenly between the elements that tie."""
    if not tensor.is_floating_point():
        return NotImplemented
    sharding, largest = tensor.sharding, "max" in name_of(function)
    reduce, values = torch.amax if largest else torch.amin, tensor.detach()
    if sharding.owned == 0:
        shape = resized(tensor.shape, sharding.dim, 1)
        values = values.new_full(shape, -math.inf if largest else math.inf)
    result = reduce(of_each_rank(reduce(values, dims, True), sharding), 0)
    if tensor.requires_grad and torch.is_grad_enabled():
        ties = tensor == result
        # These carry the gradient, and add nothing: they are zeros, or the result's own infinity.
        zeros = torch.where(ties, tensor - result.nan_to_num(0, 0, 0), 0).sum(dims, True)
        count = sum_over_ranks(ties.sum(dims, True), sharding).clamp(min=1)
        result = result + sum_over_ranks(zeros, sharding) / count
    return result if keepdim else result.squeeze(tuple(dims))


def max_or_min(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """They compare two tensors, reduce along a dimension with indices, or reduce everything."""
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return pointwise(function, tensor, *args, **kwargs)
    if args or kwargs or not isinstance(tensor, Sharded):
        return _with_indices(function, tensor, *args, **kwargs)
    return extreme(function, tensor, list(range(tensor.dim())))


_with_indices = along(0)
