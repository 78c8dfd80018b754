"""Reshapes that cut the rows into groups, where a group lies on two ranks.

    rows of two ranks   a b c | d e f     viewed as (3, 2):   a b   c d | e f

So `d` moves first. The result is then a copy, which is watched as a gathered view is.
"""

from __future__ import annotations

import math
from typing import Any

from torch.compiler import is_dynamo_compiling

from seqweave.sharded import guards, runs
from seqweave.sharded.rulebook import Function, rule
from seqweave.sharded.rules.stretches import moved
from seqweave.sharded.tensor import (
    Sharded,
    align,
    dry_run,
    mark,
    resized,
    watch_moved,
    whole_shape,
)

_ROOMY = 8  # groups for each rank, above which an inner dimension is not merely a patch


@rule("reshape reshape_as unflatten view view_as")
def regroup(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    """Tried once the plain rule has found that the present owners do not fit the new shape."""
    wanted = dry_run(function, tensor, *args, **kwargs)
    old, before, shape = tensor.sharding, whole_shape(tensor), wanted.shape
    inner, ranks = math.prod(before[old.dim + 1 :]), old.cp.size
    if old.runs is None or wanted.dtype != tensor.dtype or 0 in shape:
        return NotImplemented
    # The dimensions that count groups of rows, outermost first: (how many, rows in each).
    levels = []
    for dim in range(len(shape)):
        group = math.prod(shape[dim + 1 :])
        if group % inner == 0 and old.length % (group // inner) == 0:
            count = min(shape[dim], old.length // (group // inner))
            if count > 1 and old.length % (count * group // inner) == 0:
                levels.append((count, group // inner))
    if not levels:
        return NotImplemented
    count, size = levels[0]
    roomy = [level for level in levels if level[0] >= _ROOMY * ranks]
    if count < ranks and roomy:  # such as fewer frames than ranks: share out each frame's rows
        count, size = roomy[0]
        repeats = old.length // (count * size)
        if repeats * ranks > runs.MOST:
            return NotImplemented
        target = old.over(
            tuple([(rank, n * size) for rank, n in runs.even(count, ranks)] * repeats)
        )
    else:
        target = moved(old, old.length, lambda start: -(-start // size) * size)
    if (new := target.reshaped(before, shape)) is None:
        return NotImplemented
    rows = align(tensor, target, function)
    rows = rows if is_dynamo_compiling() else guards.versioned(rows)
    result = rows.reshape(resized(shape, new.dim, new.owned))
    if rows is not tensor:
        watch_moved(tensor, rows, target, result, shape)
    return mark(result, new)
