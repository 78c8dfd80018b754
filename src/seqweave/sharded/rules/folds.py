"""Reshapes that cut the rows into groups, where a group lies on two ranks.

    rows of two ranks   a b c | d e f     viewed as (3, 2):   a b   c d | e f

So `d` moves first. The result is then a copy, which is linked to its source.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqweave.sharded import aliases, runs
from seqweave.sharded.redistribute import align
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.rules.shapes import reshaped
from seqweave.sharded.rules.stretches import moved
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, memory_order

_ROOMY = 8  # groups for each rank, above which an inner dimension is not merely a patch


@decomposition("reshape unflatten view")
def regroup(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Tried once the recipe has found that the present owners do not fit the new shape."""
    # Whether other owners would fit depends on the sizes, and a graph must serve them all.
    if not isinstance(tensor, Sharded) or not runs.is_static(tensor.sharding.length):
        return NotImplemented
    whole, copies = reshaped(function, tensor, *args, **kwargs)
    if tensor.sharding.runs is None or whole.dtype != tensor.dtype or 0 in whole.shape:
        return NotImplemented
    target = _whole_groups(tensor, whole.shape)
    if target is None or target.reshaped(tensor.shape, whole.shape) is None:
        return NotImplemented
    rows = from_local(align(tensor, target, function), target, memory_order(tensor))
    if not copies:
        aliases.link(aliases.Link(tensor, rows), rows)
    return rows.reshape(whole.shape)


def _whole_groups(tensor: Sharded, shape: Sequence[int]) -> Sharding | None:
    old = tensor.sharding
    inner, ranks = math.prod(tensor.shape[old.dim + 1 :]), old.cp.size
    # The dimensions that count groups of rows, outermost first: (how many, rows in each).
    levels = []
    for dim in range(len(shape)):
        group = math.prod(shape[dim + 1 :])
        if group % inner == 0 and old.length % (group // inner) == 0:
            count = min(shape[dim], old.length // (group // inner))
            if count > 1 and old.length % (count * group // inner) == 0:
                levels.append((count, group // inner))
    if not levels:
        return None
    count, size = levels[0]
    roomy = [level for level in levels if level[0] >= _ROOMY * ranks]
    if count >= ranks or not roomy:
        return moved(old, old.length, lambda start: -(-start // size) * size)
    count, size = roomy[0]  # such as fewer frames than ranks: share out each frame's rows
    repeats = old.length // (count * size)
    if repeats * ranks > runs.MOST:
        return None
    return old.over(tuple([(rank, n * size) for rank, n in runs.even(count, ranks)] * repeats))
