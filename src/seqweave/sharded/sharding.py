"""Which dimension of a tensor is sharded, and which rank owns each token along it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor

from seqweave._torch.compiler import is_traced
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.sharded import runs
from seqweave.sharded.runs import Runs

# A stretch of tokens: a length that is split evenly, explicit runs, or a layout. The compiler
# follows a length symbolically, and carries a layout without reading it.
Part = int | Runs | Layout


class GatherListener(Protocol):
    cp: ContextParallel
    longest: int  # of the sequences that it has sharded in eager mode
    verdicts: dict[Any, list[int] | None]  # of probes

    def report_gather(self, operation: str) -> None: ...


class Owners:
    """The owners of a sequence's tokens. All tensors with those tokens share one."""

    def __init__(self, cp: ContextParallel, parts: tuple[Part, ...]) -> None:
        self.cp, self.parts = cp, parts
        self.length = self.owned = 0
        for part in parts:
            self.length, self.owned = self.length + _length(part), self.owned + _owned(part, cp)
        self.cut_from: Any = None  # a weak reference to the storage that these are a slice of
        # Filled at first use in eager mode. A graph that read them would specialise on them.
        self._runs: Runs | None = None
        self._layout: Layout | None = None
        self._positions: dict[torch.device, Tensor] = {}

    def runs(self) -> Runs | None:
        if is_traced():
            return _joined_runs(self.parts, self.cp.size)
        if self._runs is None:
            self._runs = _joined_runs(self.parts, self.cp.size)
        return self._runs

    def layout(self) -> Layout:
        if is_traced():
            return _joined_layout(self.parts, self.cp.size)
        if self._layout is None:
            self._layout = _joined_layout(self.parts, self.cp.size)
        return self._layout

    def positions(self, device: torch.device) -> Tensor:
        """This rank's global positions: int64 `[owned]`."""
        if is_traced():
            return self.cp.positions(self.layout()).to(device, non_blocking=True)
        if device not in self._positions:
            with torch.inference_mode(False):
                positions = self.cp.positions(self.layout())
                self._positions[device] = positions.to(device, non_blocking=True)
        return self._positions[device]

    def is_as_hinted(self) -> bool:
        """Whether each part is still an even split or a layout."""
        return tuple not in map(type, self.parts)

    def same_as(self, other: Owners) -> bool:
        if self is other:
            return True
        if self.cp is not other.cp or self.length != other.length:
            return False
        if _same_parts(self.parts, other.parts):
            return True
        mine = self.runs()
        return mine is not None and mine == other.runs()


class Sharding:
    """Dimension `dim` has `length` tokens in all, of which this rank holds `owned`."""

    def __init__(self, route: GatherListener, dim: int, owners: Owners) -> None:
        self.route, self.dim, self.owners = route, dim, owners
        self.cp, self.length, self.owned = owners.cp, owners.length, owners.owned

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sharding):
            return False
        return self.dim == other.dim and self.owners.same_as(other.owners)

    def __deepcopy__(self, memo: object) -> Sharding:
        return self

    @property
    def runs(self) -> Runs | None:
        """`(rank, count)` in order of position. None if the compiler cannot read the layout."""
        return self.owners.runs()

    @property
    def layout(self) -> Layout:
        return self.owners.layout()

    def at(self, dim: int) -> Sharding:
        return self if dim == self.dim else Sharding(self.route, dim, self.owners)

    def over(self, *parts: Part) -> Sharding:
        """The same dimension with other tokens."""
        return Sharding(self.route, self.dim, Owners(self.cp, parts))

    def cut(self, start: int, stop: int) -> tuple[Sharding, int] | None:
        """Of tokens `start` to `stop`, with the row of the shard at which they begin."""
        kept: list[Part] = []
        at = row = 0
        for part in self.owners.parts:
            end = at + _length(part)
            if end <= start:
                row += _owned(part, self.cp)
            elif start <= at and end <= stop:
                kept.append(part)
            elif at < stop:
                if (own := _runs_of(part, self.cp.size)) is None:
                    return None
                row += runs.owned(runs.cut(own, 0, start - at), self.cp.rank)
                kept.append(runs.cut(own, start - at, stop - at))
            at = end
        return self.over(*kept), row

    def reshaped(self, before: Sequence[int], after: Sequence[int]) -> Sharding | None:
        """Gives each element the same owner in whole shape `after`. `before` may be the shard's."""
        inner, parts = math.prod(before[self.dim + 1 :]), self.owners.parts
        dim, size, known = len(after), 1, runs.known if is_traced() else bool
        while dim and not known(size == inner):
            dim -= 1
            size *= after[dim]
        while dim > 1 and known(after[dim - 1] == 1) and self.length != 1:
            dim -= 1
        if dim:  # a token's elements stay together; outer dimensions may fold in or out
            dim, length = dim - 1, after[dim - 1]
            if length == self.length:
                return self.at(dim)
            if runs.known(length % self.length == 0):
                times = operator.index(length // self.length)  # a constant, even while tracing
                if times * len(parts) <= runs.MOST:
                    return self.at(dim).over(*parts * times)
            for count in range(1, len(parts) // 2 + 1):
                times = len(parts) // count
                folded = len(parts) % count == 0 and runs.known(length * times == self.length)
                if folded and _same_parts(parts[:count] * times, parts):
                    return self.at(dim).over(*parts[:count])
        own, before = self.runs, (*before[: self.dim], self.length, *before[self.dim + 1 :])
        found = None if own is None else runs.reshape(own, self.dim, before, tuple(after))
        return None if found is None else self.at(found[0]).over(found[1])


def _length(part: Part) -> int:
    if isinstance(part, tuple):
        return sum([count for _, count in part])
    return part.length if isinstance(part, Layout) else part


def _owned(part: Part, cp: ContextParallel) -> int:
    if isinstance(part, tuple):
        return runs.owned(part, cp.rank)
    if isinstance(part, Layout):
        return part.sizes[cp.rank]
    return (part + cp.size - 1 - cp.rank) // cp.size


def _same_parts(some: tuple[Part, ...], others: tuple[Part, ...]) -> bool:
    """By form, which needs no runs."""
    if len(some) != len(others):
        return False
    for one, other in zip(some, others, strict=True):
        if isinstance(one, Layout) or isinstance(other, Layout):
            if not (isinstance(one, Layout) and isinstance(other, Layout) and one is other):
                return False
        elif isinstance(one, tuple) != isinstance(other, tuple) or one != other:
            return False
    return True


def _runs_of(part: Part, ranks: int) -> Runs | None:
    if isinstance(part, tuple):
        return part
    if not isinstance(part, Layout):
        return runs.even(part, ranks)
    if part.spec == "contiguous":
        return runs.even(part.length, ranks)
    if part.spec == "sizes":
        return runs.join(enumerate(part.sizes))
    return None if is_traced() else runs.of_placement(part.placement())


def _joined_runs(parts: tuple[Part, ...], ranks: int) -> Runs | None:
    if len(parts) == 1:
        return _runs_of(parts[0], ranks)
    each = [own for own in [_runs_of(part, ranks) for part in parts] if own is not None]
    return runs.join(chain(*each)) if len(each) == len(parts) else None


def _joined_layout(parts: tuple[Part, ...], ranks: int) -> Layout:
    each = [part if isinstance(part, Layout) else runs.layout(part, ranks) for part in parts]
    return each[0] if len(each) == 1 else Layout.concat(*each)
