"""Rules for operations that change the resolution."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqweave.sharded.rulebook import Function, collective, decomposition
from seqweave.sharded.rules.stretches import (
    by_stretches,
    locally,
    moved,
    per_axis,
    rescaled,
    rows_of,
    with_zeros,
)
from seqweave.sharded.tensor import Sharded, resized

_MOST_TAPS = 64  # rows that one result may read
_LONGEST = 2**22  # float32 tells the positions apart to within half a row


@collective("interpolate")
def interpolate(
    function: Function,
    input: Sharded,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Every mode is separable: resample the sharded dimension here, and leave torch the others."""
    old, axes, axis = input.sharding, input.dim() - 2, input.sharding.dim - 2
    options = mode, align_corners, recompute_scale_factor, antialias
    if axis < 0:
        return locally(input, lambda rows: function(rows, size, scale_factor, *options))
    if (size is None) == (scale_factor is None):
        return NotImplemented
    given = per_axis(scale_factor if size is None else size, axes)
    length = int(old.length * given[axis]) if size is None else given[axis]
    if not isinstance(length, int) or length < 1:
        return NotImplemented
    ratio = 1 / given[axis] if size is None and not recompute_scale_factor else old.length / length
    nearest = mode in ("nearest", "nearest-exact")

    def resample(rows: Tensor, factor: int) -> Tensor:
        """The other dimensions as asked, and the sharded one by a whole factor."""
        wanted = list(given)
        wanted[axis] = float(factor) if size is None else rows.size(old.dim) * factor
        return function(rows, *((None, wanted) if size is None else (wanted, None)), *options)

    if length == old.length and ratio == 1:
        return locally(input, lambda rows: resample(rows, 1))
    new, factor = rescaled(old, length), length // old.length
    if nearest and ratio * factor == 1 and factor & (factor - 1) == 0:  # no rounding to follow
        return by_stretches(
            input,
            new,
            lambda start, stop: (start // factor, (stop - 1) // factor + 1),
            lambda rows, a, b: rows_of(resample(rows, factor), old.dim, a % factor, b - a),
        )

    def response(values: Tensor) -> Tensor:
        """What torch makes of these `[count, rows]` values."""
        shape = [1, len(values), *resized([1] * axes, axis, old.length)]
        # Two columns, since with antialiasing torch gets a single one wrong.
        columns = values.view(shape).repeat(1, 1, *resized([2] * axes, axis, 1))
        wanted = [given[n] if n == axis else 1.0 if size is None else 2 for n in range(axes)]
        result = function(columns, *((None, wanted) if size is None else (wanted, None)), *options)
        return result.movedim(old.dim, -1).reshape(len(values), -1, length)[:, 0]

    slope, offset = ratio, (ratio - 1) / 2
    if align_corners:
        slope, offset = (old.length - 1) / max(length - 1, 1), 0.0
    elif mode == "area":
        slope = old.length / length
        offset = (slope - 1) / 2
    widened = math.ceil(slope) if nearest or antialias or mode == "area" else 1
    radius = {"bicubic": 2, "lanczos": 3}.get(mode, 1) * max(widened, 1)
    taps = 2 * radius + 2  # one more on each side, since torch rounds positions in its own way
    if taps > _MOST_TAPS or old.length > _LONGEST or not (nearest or input.is_floating_point()):
        return NotImplemented

    def needs(start: int, stop: int) -> tuple[int, int]:
        low, high = (math.floor(n * slope + offset) for n in (start, stop - 1))
        return max(low - radius, 0), min(high + radius + 2, old.length)

    def compute(rows: Tensor, start: int, stop: int) -> Tensor:
        exact = torch.promote_types(rows.dtype, torch.float32)
        positions, (low, high) = torch.arange(old.length, device=rows.device), needs(start, stop)
        if nearest:
            sources = response(positions[None].to(exact))[0, start:stop].long()
            return resample(rows.index_select(old.dim, sources - low), 1)
        # Recover the weights from impulse responses: a result reads one row of each residue.
        residues = torch.arange(taps, device=rows.device)[:, None]
        weights = response((positions % taps == residues).to(exact))[:, start:stop]
        centres = torch.arange(start, stop, device=rows.device).to(exact) * slope + offset
        first = centres.floor().long() - radius
        sources = (first + (residues - first) % taps).clamp(low, high - 1) - low
        # A tap with no weight reads zeros, since an infinity in its own row would give NaN.
        rows, sources = with_zeros(rows, old.dim, 1), sources.masked_fill(weights == 0, high - low)
        shape = resized([1] * rows.dim(), old.dim, stop - start)
        total = rows.index_select(old.dim, sources[0]) * weights[0].view(shape)
        for tap in range(1, taps):
            total = total.addcmul(
                rows.index_select(old.dim, sources[tap]), weights[tap].view(shape)
            )
        return resample(total.to(rows.dtype), 1)

    return by_stretches(input, new, needs, compute)


def adaptive_average(axes: int) -> Function:
    def pooled(function: Function, input: Sharded, output_size: Any) -> Any:
        old, axis = input.sharding, input.sharding.dim - (input.dim() - axes)
        if axis < 0:
            return locally(input, lambda rows: function(rows, output_size))
        sizes = per_axis(output_size, axes)
        if sizes[axis] not in (None, 1, old.length):
            if None in sizes or input.dim() != axes + 2:
                return NotImplemented
            return functional.interpolate(input, sizes, mode="area")
        kept = [*sizes[:axis], old.owned or 1, *sizes[axis + 1 :]]
        result = locally(input, lambda rows: function(rows, kept))
        return result.mean(old.dim, True) if sizes[axis] == 1 else result

    return pooled


for _axes in (1, 2, 3):
    decomposition(f"adaptive_avg_pool{_axes}d")(adaptive_average(_axes))


@collective("pixel_shuffle")
def pixel_shuffle(function: Function, input: Sharded, upscale_factor: int) -> Any:
    old, factor = input.sharding, upscale_factor
    if old.dim == input.dim() - 3 or factor < 1:
        return NotImplemented
    new = (
        old if old.dim < input.dim() - 3 else moved(old, old.length * factor, lambda n: n * factor)
    )
    return locally(input, lambda rows: function(rows, factor), new)


@collective("pixel_unshuffle")
def pixel_unshuffle(function: Function, input: Sharded, downscale_factor: int) -> Any:
    old, factor = input.sharding, downscale_factor
    if old.dim < input.dim() - 3:
        return locally(input, lambda rows: function(rows, factor))
    if old.dim == input.dim() - 3 or factor < 1 or old.length % factor:
        return NotImplemented
    return by_stretches(
        input,
        moved(old, old.length // factor, lambda n: -(-n // factor)),
        lambda start, stop: (start * factor, stop * factor),
        lambda rows, start, stop: function(rows, factor),
    )
