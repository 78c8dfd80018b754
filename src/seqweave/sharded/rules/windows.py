"""Rules for convolutions and pooling, for which only the rows at a shard's edges travel.

A result's row belongs to the rank that owns the row at which its window starts, not counting
padding. So a layer that keeps the length keeps the layout, and its residual needs no transfer:

    input     . a b c | d e f .      "." is padding
    kernel 3    A B C | D E F        the first rank fetches d, and the second c
    stride 2    A   C |   E
"""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import Tensor

from seqweave.halo import halo
from seqweave.sharded.rulebook import Function, collective
from seqweave.sharded.rules.stretches import (
    by_stretches,
    fetch,
    locally,
    moved,
    per_axis,
    rescaled,
    rows_of,
    spans,
)
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local

_TALL = 24


@collective("conv1d conv2d conv3d")
def convolution(
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not _only_input_sharded(input, weight, bias):
        return NotImplemented
    old, axes = input.sharding, weight.dim() - 2
    axis = old.dim - (input.dim() - axes)
    if axis < 0:
        return from_local(
            function(input.local, weight, bias, stride, padding, dilation, groups), old
        )
    steps, gaps = per_axis(stride, axes), per_axis(dilation, axes)
    reaches = [gap * (size - 1) for gap, size in zip(gaps, weight.shape[2:], strict=True)]
    if padding == "same" and {*steps} == {1}:
        pads, extra = [reach // 2 for reach in reaches], [reach % 2 for reach in reaches]
    elif padding == "valid" or not isinstance(padding, str):
        pads, extra = per_axis(0 if padding == "valid" else padding, axes), [0] * axes
    else:
        return NotImplemented
    step, reach, pad = steps[axis], reaches[axis], pads[axis]
    if min(step, gaps[axis], pad + 1) < 1 or old.length + 2 * pad + extra[axis] <= reach:
        return NotImplemented
    length = (old.length + 2 * pad + extra[axis] - reach - 1) // step + 1
    pads[axis] = extra[axis] = 0

    def needs(start: int, stop: int) -> tuple[int, int]:
        return start * step - pad, (stop - 1) * step - pad + reach + 1

    def compute(rows: Tensor, start: int, stop: int) -> Tensor:
        if any(extra):
            rows = torch.nn.functional.pad(rows, [n for each in extra[::-1] for n in (0, each)])
        return function(rows, weight, bias, steps, pads, gaps, groups)

    if reach == pad == 0 and step == 1:
        return locally(input, lambda rows: compute(rows, 0, 0))
    keeps_rows = step == 1 and 2 * pad == reach and length == old.length
    if keeps_rows and not any(extra) and not torch.is_grad_enabled() and _is_tall(old, reach):
        # A widened copy would raise the peak memory by half. Convolve the shard as it is, and
        # compute the rows at its edges again. Training keeps one of the two either way.
        strips = [
            (rank, edge - pad, edge + 2 * pad, 1)
            for rank, start, stop in spans(old)
            for edge in (start, stop - pad)
        ]
        edges = fetch(input, strips).chunk(2, old.dim)
        result = function(input.local, weight, bias, stride, padding, dilation, groups)
        for at, rows in zip((0, old.owned - pad), edges, strict=True):
            result.narrow(old.dim, at, pad).copy_(compute(rows, 0, 0))
        return from_local(result, old)
    if old.runs is None and step == 1 and length == old.length:
        window = {"layout": old.layout, "before": pad, "after": reach - pad, "dim": old.dim}
        return from_local(
            halo(lambda rows: compute(rows, 0, 0), input.local, cp=old.cp, **window), old
        )
    return by_stretches(input, _strided(input, length, step, reach, pad), needs, compute)


@collective("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    function: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """Row `n` adds to the results from `n * step - pad` to `reach` further on."""
    if not _only_input_sharded(input, weight, bias):
        return NotImplemented
    old, axes = input.sharding, weight.dim() - 2
    axis = old.dim - (input.dim() - axes)
    if axis < 0:
        options = stride, padding, output_padding, groups, dilation
        return from_local(function(input.local, weight, bias, *options), old)
    steps, pads, extra, gaps = (
        per_axis(each, axes) for each in (stride, padding, output_padding, dilation)
    )
    step, pad, reach = steps[axis], pads[axis], gaps[axis] * (weight.size(axis + 2) - 1)
    length = (old.length - 1) * step - 2 * pad + reach + extra[axis] + 1
    if min(step, length, pad + 1) < 1 or not 0 <= extra[axis] < max(step, gaps[axis]):
        return NotImplemented
    # A kernel shorter than the stride leaves gaps, and the gap after a stretch's last row is kept.
    pads[axis], extra[axis] = 0, max(step - 1 - reach, 0)

    def needs(start: int, stop: int) -> tuple[int, int]:
        return -((reach + extra[axis] - start - pad) // step), (stop - 1 + pad) // step + 1

    def compute(rows: Tensor, start: int, stop: int) -> Tensor:
        result = function(rows, weight, bias, steps, pads, extra, groups, gaps)
        return rows_of(result, old.dim, start + pad - needs(start, stop)[0] * step, stop - start)

    new = rescaled(old, length) if step > 1 else moved(old, length, lambda start: start)
    return by_stretches(input, new, needs, compute)


def _only_input_sharded(input: Tensor, weight: Tensor, bias: Tensor | None) -> TypeGuard[Sharded]:
    """And not along its channels."""
    if not isinstance(input, Sharded) or isinstance(weight, Sharded) or isinstance(bias, Sharded):
        return False
    channels = input.dim() - weight.dim() + 1
    return weight.dim() > 2 and channels in (0, 1) and input.sharding.dim != channels


def _is_tall(sharding: Sharding, reach: int) -> bool:
    """Whether each rank has one run, to which `reach` more rows add little arithmetic."""
    own = sharding.runs or ()
    one_each = [rank for rank, _ in own] == list(range(sharding.cp.size))
    return one_each and all(count >= _TALL * reach for _, count in own)


def _strided(operand: Sharded, length: int, step: int, reach: int, pad: int) -> Sharding:
    # Padding that was added beforehand does not count either, if this window uses it up.
    earlier = min(getattr(operand, "padded", 0), max(reach - pad, 0))
    return moved(operand.sharding, length, lambda start: -((earlier - start) // step))


def pooling(axes: int, maximum: bool) -> Function:
    """A stretch begins at a multiple of the stride and stays inside, so torch does the padding."""

    def pooled(
        function: Function,
        input: Sharded,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        *rest: Any,
        **options: Any,
    ) -> Any:
        names = ("dilation", "ceil_mode") if maximum else ("ceil_mode",)
        given = {**dict(zip(names, rest, strict=False)), **options}
        old, axis = input.sharding, input.sharding.dim - (input.dim() - axes)
        stride = stride or kernel_size

        def pool(rows: Tensor) -> Tensor:
            return function(rows, kernel_size, stride, padding, *rest, **options)

        if axis < 0:
            return locally(input, pool)
        size, step, pad, gap = (
            per_axis(each, axes)[axis]
            for each in (kernel_size, stride, padding, given.get("dilation", 1))
        )
        reach = gap * (size - 1)
        room = old.length + 2 * pad - reach - 1
        if min(size, step, gap) < 1 or room < 0:
            return NotImplemented
        length = room // step + 1
        if given.get("ceil_mode") and room % step and length * step < old.length + pad:
            length += 1

        def needs(start: int, stop: int) -> tuple[int, int]:
            # torch refuses an input that is shorter than the kernel.
            high = min(max((stop - 1) * step - pad, 0) + reach + 1, old.length)
            return max(min(start * step - pad, high - reach - 1), 0) // step * step, high

        def compute(rows: Tensor, start: int, stop: int) -> Tensor:
            return rows_of(pool(rows), old.dim, start - needs(start, stop)[0] // step, stop - start)

        return by_stretches(input, _strided(input, length, step, reach, pad), needs, compute)

    return pooled


for _axes in (1, 2, 3):
    collective(f"avg_pool{_axes}d")(pooling(_axes, maximum=False))
    collective(f"max_pool{_axes}d")(pooling(_axes, maximum=True))
