"""What the rules for windows share: each run of the result is computed from a stretch of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.halo import fetch_ranges
from seqweave.sharded import runs
from seqweave.sharded.rulebook import DeclinedError
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, resized


def spans(sharding: Sharding) -> list[tuple[int, int, int]]:
    """Each run's rank, start and stop."""
    found, start = [], 0
    for rank, count in readable(sharding):
        found.append((rank, start, start + count))
        start += count
    return found


def readable(sharding: Sharding) -> runs.Runs:
    if (found := sharding.runs) is None:
        raise DeclinedError  # a graph cannot read this layout
    return found


def moved(sharding: Sharding, length: int, border: Callable[[int], int]) -> Sharding:
    """The same owners over `length` rows. A run that began at `n` begins at `border(n)`."""
    old, counts, start = spans(sharding), [], 0
    for rank, _, end in old[:-1]:
        stop = border(end)
        stop = start if stop < start else length if stop > length else stop  # symbols stay plain
        counts.append((rank, stop - start))
        start = stop
    new = runs.join([*counts, (old[-1][0], length - start)])
    if length == sharding.length and new == sharding.runs:
        return sharding
    return sharding.over(length if new == runs.even(length, sharding.cp.size) else new)


def rescaled(sharding: Sharding, length: int) -> Sharding:
    """Upsampling would multiply an imbalance of one row, so bands are evened out as they grow."""
    owners = [rank for rank, _ in readable(sharding)]
    if length > sharding.length and owners == sorted(owners):
        return sharding.over(length)
    return moved(sharding, length, lambda start: -(-start * length // sharding.length))


def fetch(tensor: Sharded, ranges: Sequence[tuple[int, int, int, int]]) -> Tensor:
    """`fetch_ranges`, with no call where every rank asks for just what it has."""
    old = tensor.sharding
    if list(ranges) == [(*span, 1) for span in spans(old)]:
        return tensor.local
    return fetch_ranges(tensor.local, old.cp, old.layout, ranges, old.dim)


def by_stretches(
    tensor: Sharded,
    new: Sharding,
    needs: Callable[[int, int], tuple[int, int]],
    compute: Callable[[Tensor, int, int], Tensor],
) -> Tensor:
    """Give a result with the sharding `new`.

    Its rows `start` to `stop` are `compute(rows, start, stop)`, from the operand's rows in the
    range `needs(start, stop)`. Rows outside the operand are zeros.
    """
    rank, dim = new.cp.rank, new.dim
    rows = fetch(tensor, [(owner, *needs(start, stop), 1) for owner, start, stop in spans(new)])
    own = [(start, stop) for owner, start, stop in spans(new) if owner == rank]
    if not own:
        low, high = needs(0, 1)
        return from_local(compute(with_zeros(rows, dim, high - low), 0, 1).narrow(dim, 0, 0), new)
    if len(own) == 1:
        return from_local(compute(rows, *own[0]), new)
    stretches = rows.split([high - low for low, high in [needs(*span) for span in own]], dim)
    parts = [compute(each, *span) for each, span in zip(stretches, own, strict=True)]
    return from_local(torch.cat(parts, dim), new)


def locally(tensor: Sharded, compute: Callable[[Tensor], Any], new: Sharding | None = None) -> Any:
    """For an operation that reads no other rank's rows, but may refuse an empty shard."""
    new = new or tensor.sharding
    if new.owned and tensor.sharding.owned:
        return from_local(compute(tensor.local), new)
    least = -(-tensor.sharding.length // new.length)
    return from_local(compute(with_zeros(tensor.local, new.dim, least)).narrow(new.dim, 0, 0), new)


def with_zeros(rows: Tensor, dim: int, count: int) -> Tensor:
    """A rank with no rows computes on these, so that its backward takes the others' path."""
    return torch.cat([rows, rows.new_zeros(resized(rows.shape, dim, count))], dim)


def rows_of(tensor: Tensor, dim: int, start: int, count: int) -> Tensor:
    """A copy, which does not keep the other rows alive."""
    return tensor if count == tensor.size(dim) else tensor.narrow(dim, start, count).clone()


def per_axis(value: Any, axes: int) -> list[Any]:
    """One value for each spatial dimension, from any of torch's spellings."""
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    if len(values) not in (1, axes):
        raise DeclinedError  # torch will judge it
    return values * (axes // len(values))
