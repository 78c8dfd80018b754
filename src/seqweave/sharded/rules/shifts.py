"""Rules for padding, and for other operations that shift, repeat or drop rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.rulebook import Function, collective, decomposition
from seqweave.sharded.rules.stretches import fetch, locally, moved, readable, spans
from seqweave.sharded.tensor import Sharded, dry_run, from_local, memory_order


@decomposition("pad")
def crop(
    function: Function,
    tensor: Sharded,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Any:
    """Negative padding of the tokens is a slice."""
    sizes, at, before, after = _padding(tensor, pad)
    start, count = max(-before, 0), tensor.sharding.length + min(before, 0) + min(after, 0)
    if min(before, after) >= 0 or mode != "constant" or count <= 0:
        return NotImplemented
    sizes[at : at + 2] = max(before, 0), max(after, 0)
    return function(tensor.narrow(tensor.sharding.dim, start, count), sizes, mode, value)


def _padding(tensor: Sharded, pad: Sequence[int]) -> tuple[list[int], int, int, int]:
    """The sizes, the place of the tokens' among them, and those two."""
    sizes, at = list(pad), 2 * (tensor.ndim - 1 - tensor.sharding.dim)
    return sizes, at, *(sizes[at : at + 2] if at + 1 < len(sizes) else (0, 0))  # type: ignore[return-value]


@collective("pad")
def pad(
    function: Function,
    tensor: Sharded,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Any:
    """New rows go to the owners of the first and the last one."""
    old, (sizes, at, before, after) = tensor.sharding, _padding(tensor, pad)
    if min(before, after) < 0 or (mode != "constant" and min(sizes) < 0):
        return NotImplemented
    if before == after == 0:
        result: Any = locally(tensor, lambda rows: function(rows, sizes, mode, value))
        result.padded = getattr(tensor, "padded", 0)
        return result
    own, rank = readable(old), old.cp.rank
    (first, head), (last, tail) = own[0], own[-1]
    new = old.over(runs.join([(first, before), *own, (last, after)]))
    elsewhere = mode == "circular" or (mode == "reflect" and (before >= head or after >= tail))
    if not elsewhere:
        sizes[at : at + 2] = before * (rank == first), after * (rank == last)
        result = locally(tensor, lambda rows: function(rows, sizes, mode, value), new)
    elif max(before, after) <= old.length - (mode == "reflect"):
        end = old.length
        front, back = (end - before, end, 1), (0, after, 1)
        if mode == "reflect":
            front, back = (before, 0, -1), (end - 2, end - 2 - after, -1)
        ranges = [(first, *front), *[(*span, 1) for span in spans(old)], (last, *back)]
        sizes[at : at + 2] = 0, 0
        widened: Any = from_local(fetch(tensor, ranges), new)
        result = locally(widened, lambda rows: function(rows, sizes, mode, value))
    else:
        return NotImplemented
    # A rank that adds no rows may get another order in memory.
    order = memory_order(dry_run(function, tensor, pad, mode, value))
    result = from_local(result.local, new, order)
    result.padded = before  # tells a window that follows which rows were there before
    return result


@collective("roll")
def roll(function: Function, tensor: Sharded, shifts: Any, dims: Any = ()) -> Any:
    """Rows keep their owners and get new positions, so nothing travels."""
    old = tensor.sharding
    shifts, dims = _listed(shifts), _listed(dims)
    along = [n for n, dim in enumerate(dims) if dim in (old.dim, old.dim - tensor.dim())]
    if len(along) != 1 or len(shifts) != len(dims):
        return NotImplemented
    cut = -shifts[along[0]] % old.length
    head, tail = runs.cut(readable(old), 0, cut), runs.cut(readable(old), cut, old.length)
    shifts[along[0]] = runs.owned(tail, old.cp.rank)
    return from_local(function(tensor.local, shifts, dims), old.over(runs.join(tail + head)))


@collective("flip")
def flip(function: Function, tensor: Sharded, *args: Any, dims: Any = ()) -> Any:
    old, dims = tensor.sharding, [dim for each in (*args, dims) for dim in _listed(each)]
    along = old.dim in dims or old.dim - tensor.dim() in dims
    return from_local(function(tensor.local, dims), old.over(readable(old)[::-1]) if along else old)


@collective("repeat_interleave")
def repeat_interleave(
    function: Function,
    tensor: Tensor,
    repeats: Any,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Any:
    if not isinstance(tensor, Sharded) or not isinstance(repeats, int) or repeats < 1:
        return NotImplemented
    old = tensor.sharding
    length = old.length * repeats
    if dim not in (old.dim, old.dim - tensor.dim()) or output_size not in (None, length):
        return NotImplemented
    return from_local(
        function(tensor.local, repeats, dim), moved(old, length, lambda n: n * repeats)
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]
