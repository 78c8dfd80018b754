"""Rules for norms whose statistics span the rows. Only each rank's mean and variance travel."""

from __future__ import annotations

import math
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from seqweave.sharded.redistribute import name_of
from seqweave.sharded.rulebook import Function, collective
from seqweave.sharded.rules.reductions import across_tokens, of_each_rank
from seqweave.sharded.rules.stretches import locally
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local


@collective(functional.group_norm)
def group_norm(
    function: Function,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if not _fits(input, weight, bias) or num_groups < 1 or input.size(1) % num_groups:
        return NotImplemented
    if input.sharding.dim == 0:  # the function itself refuses one row of one value for each group
        eps = _safe_eps(input, eps)
        return locally(input, lambda rows: torch.group_norm(rows, num_groups, weight, bias, eps))
    rows = _autocast(input.local)
    grouped = rows.unflatten(1, (num_groups, input.size(1) // num_groups))
    variance, mean = _moments(grouped, list(range(2, grouped.dim())), input.sharding)
    variance, mean = (each.repeat_interleave(grouped.size(2), 1) for each in (variance, mean))
    return from_local(_normalized(rows, variance, mean, weight, bias, eps), input.sharding)


@collective(torch.group_norm)
def builtin_group_norm(
    function: Function, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float, *_: bool
) -> Any:
    return group_norm(functional.group_norm, input, num_groups, weight, bias, eps)


@collective(functional.instance_norm)
def instance_norm(
    function: Function,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return batch_norm(
            functional.batch_norm, input, running_mean, running_var, weight, bias, eps=eps
        )
    if not _fits(input, weight, bias) or running_mean is not None or running_var is not None:
        return NotImplemented
    if input.sharding.dim == 0:
        eps = _safe_eps(input, eps)
        return locally(input, lambda rows: function(rows, weight=weight, bias=bias, eps=eps))
    variance, mean = _moments(input.local, list(range(2, input.dim())), input.sharding)
    return from_local(_normalized(input.local, variance, mean, weight, bias, eps), input.sharding)


@collective(functional.batch_norm)
def batch_norm(
    function: Function,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not _fits(input, running_mean, running_var, weight, bias):
        return NotImplemented
    if not training:
        options = running_mean, running_var, weight, bias, False, momentum, eps
        return locally(input, lambda rows: function(rows, *options))
    count = math.prod(input.shape) // input.size(1)
    if count == 1:
        return NotImplemented
    variance, mean = _moments(input.local, [0, *range(2, input.dim())], input.sharding)
    for running, found in (running_mean, mean), (running_var, variance * count / (count - 1)):
        if running is not None:  # torch's own kernel gives it no new version either
            running.data.lerp_(found.detach().to(running.dtype), momentum)
    return from_local(_normalized(input.local, variance, mean, weight, bias, eps), input.sharding)


@collective("var std")
def spread(
    function: Function,
    tensor: Sharded,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    dims = across_tokens(tensor, dim)
    count = math.prod([tensor.shape[each] for each in dims])
    freedom = count - (unbiased if correction is None else correction)
    if not tensor.is_floating_point() or freedom <= 0:
        return NotImplemented
    variance = _moments(tensor.local, dims, tensor.sharding)[0] * (count / freedom)
    # Where all values are equal, `relu` keeps the root's infinite slope out of the gradient.
    result = (variance.relu().sqrt() if name_of(function) == "std" else variance).to(tensor.dtype)
    kept = [1 if n in dims else size for n, size in enumerate(tensor.shape)]
    return result.reshape(kept) if keepdim else result


def _fits(input: Tensor, *per_channel: Tensor | None) -> TypeGuard[Sharded]:
    if not isinstance(input, Sharded) or input.dim() < 2 or input.sharding.dim == 1:
        return False
    given = [each for each in per_channel if each is not None]
    whole = all(not isinstance(each, Sharded) and each.shape == input.shape[1:2] for each in given)
    return whole and input.is_floating_point()


def _safe_eps(input: Sharded, eps: float) -> float:
    """A rank with no rows normalises zeros, where an `eps` of 0 would make the gradients NaN."""
    return eps if input.sharding.owned else 1.0


def _autocast(input: Tensor) -> Tensor:
    """On accelerators autocast runs this norm in float32."""
    kind = input.device.type
    widened = kind != "cpu" and input.element_size() < 4 and torch.is_autocast_enabled(kind)
    return input.float() if widened else input


def _moments(rows: Tensor, dims: list[int], sharding: Sharding) -> tuple[Tensor, Tensor]:
    """The variance and mean over all the ranks' rows, by Chan's formula, in float32 or better."""
    exact = torch.promote_types(rows.dtype, torch.float32)
    if not sharding.owned:
        variance = mean = rows.sum(dims, dtype=exact)
    elif rows.dtype == exact:
        variance, mean = torch.var_mean(rows, dims, correction=0)
    else:  # `var_mean` would round to 16 bits, and a float32 copy would double the memory
        mean = rows.mean(dims, keepdim=True, dtype=exact)
        centre = mean.detach().to(rows.dtype)
        norms = torch.linalg.vector_norm(rows - centre, dim=dims[-1], keepdim=True, dtype=exact)
        squares = norms.square().mean(dims, keepdim=True) / rows.size(dims[-1])
        variance, mean = (squares - (mean - centre).square()).squeeze(dims), mean.squeeze(dims)
    own = torch.stack([variance, mean, torch.full_like(mean, sharding.owned)])
    variances, means, counts = of_each_rank(own, sharding).unbind(1)
    shares = counts.detach() / sharding.length
    mean = (means * shares).sum(0)
    return ((variances + (means - mean).square()) * shares).sum(0), mean


def _normalized(
    rows: Tensor,
    variance: Tensor,  # [batch, channels] or [channels]
    mean: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """One pass over the rows, which keeps nothing else of their size for backward."""
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    scale, shift = scale.expand(rows.shape[:2]), shift.expand(rows.shape[:2])
    if rows.dtype == scale.dtype or not rows.numel():
        axes = (..., *[None] * (rows.dim() - 2))
        return torch.addcmul(shift[axes], rows, scale[axes]).to(rows.dtype)
    # Only batch norm applies float32 factors to 16-bit rows and rounds once. Its own are neutral.
    scale, shift = scale.flatten(), shift.flatten()
    neutral = torch.zeros_like(scale), torch.full_like(scale, 0.5)
    channels = rows.reshape(1, scale.numel(), -1)
    return functional.batch_norm(channels, *neutral, scale, shift, eps=0.5).view(rows.shape)
