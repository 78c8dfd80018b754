"""Which dimension of a tensor is sharded, and which rank owns each token along it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.host_copies import upload
from seqweave.layouts.layout import Layout
from seqweave.sharded import runs
from seqweave.sharded.runs import Runs

# A stretch of tokens: a length that is split evenly, explicit runs, or a layout. A graph follows a
# length symbolically, and carries a layout without reading it.
Part = int | Runs | Layout

_MOST_OWNERS = 512  # that are kept for one context


class Ranks:
    """A context's ranks, with what has been decided for the tensors that are sharded over them.

    In a graph nothing is kept, since its sizes are symbols and its tensors its own.
    """

    def __init__(self, cp: ContextParallel, in_graph: bool = False) -> None:
        self.cp, self.in_graph = cp, in_graph
        self.longest = 0  # of the sequences that a model has sharded
        self.is_outer = False  # its shards may themselves be sharded, over other ranks
        self.has_cache = False  # from `shard_cache`, so that keys are wanted by tokens
        self.has_parameter_hooks = False  # on any rank, so that DDP's average would come too late
        self.recipes: dict[Any, Any] = {}  # by an operation's signature
        self._owners: dict[tuple[Part, ...], Owners] = {}

    @property
    def splits_samples(self) -> bool:
        """Whether a rank may get whole samples, which no stated strategy asks for."""
        return self.cp._planning[0] is None and not self.has_cache

    def __deepcopy__(self, memo: object) -> Ranks:
        return self

    @classmethod
    def of(cls, cp: ContextParallel) -> Ranks:
        if "ranks" not in vars(cp):
            vars(cp)["ranks"] = cls(cp)
        return vars(cp)["ranks"]

    def owners(self, *parts: Part) -> Owners:
        if self.in_graph:
            return Owners(self, parts)
        if (found := self._owners.get(parts)) is None:
            if len(self._owners) == _MOST_OWNERS:
                self._owners.clear()
                self.recipes.clear()
            found = self._owners[parts] = Owners(self, parts)
        return found


class Owners:
    """The owners of a sequence's tokens: `length` in all, of which this rank holds `owned`."""

    def __init__(self, ranks: Ranks, parts: tuple[Part, ...]) -> None:
        self.ranks, self.cp, self.parts = ranks, ranks.cp, parts
        self.length = sum([_length(part) for part in parts])
        self.owned = sum([_owned(part, self.cp.rank, self.cp.size) for part in parts])
        self._shardings: dict[int, Sharding] = {}
        self._positions: dict[torch.device, Tensor] = {}

    def at(self, dim: int) -> Sharding:
        if dim not in self._shardings:
            self._shardings[dim] = Sharding(self, dim)
        return self._shardings[dim]

    @cached_property
    def runs(self) -> Runs | None:
        each = [self.runs_of(part) for part in self.parts]
        return None if None in each else runs.join(chain(*each))  # type: ignore[arg-type]

    @cached_property
    def layout(self) -> Layout:
        size = self.cp.size
        each = [p if isinstance(p, Layout) else runs.layout(p, size) for p in self.parts]
        return each[0] if len(each) == 1 else Layout.concat(*each)

    @cached_property
    def counts(self) -> list[int]:
        """How many tokens each rank holds."""
        size = self.cp.size
        return [sum([_owned(part, rank, size) for part in self.parts]) for rank in range(size)]

    @cached_property
    def is_thin(self) -> bool:
        """Whether some rank has fewer than two tokens, so that its strides do not show theirs."""
        return any(count < 2 for count in self.counts)

    def positions(self, device: torch.device) -> Tensor:
        """This rank's global positions: int64 `[owned]`."""
        if self.ranks.in_graph:
            return self.cp.positions(self.layout).to(device, non_blocking=True)
        if device not in self._positions:
            # A checkpoint's replay must not see fewer operations than its forward.
            with torch.inference_mode(False), _torch.dispatch.without_dispatch_modes():
                positions = self.cp.positions(self.layout)
                self._positions[device] = upload(positions, device)
        return self._positions[device]

    def runs_of(self, part: Part) -> Runs | None:
        if isinstance(part, tuple):
            return part
        if not isinstance(part, Layout):
            return runs.even(part, self.cp.size)
        if part.spec == "contiguous":
            return runs.even(part.length, self.cp.size)
        if part.spec == "zigzag":
            return runs.zigzag(part.length, self.cp.size)
        if part.spec == "sizes":
            return runs.join(enumerate(part.sizes))
        return None if self.ranks.in_graph else runs.of_placement(part.placement())

    def is_as_hinted(self) -> bool:
        """Whether each part is still an even split or a layout."""
        return tuple not in map(type, self.parts)

    def same_as(self, other: Owners) -> bool:
        if self is other:
            return True
        if self.ranks is not other.ranks or self.length != other.length:
            return False
        if _same_parts(self.parts, other.parts):
            return True
        if any(map(is_cyclic, (*self.parts, *other.parts))):  # it has a run for each token
            return not self.ranks.in_graph and self.layout == other.layout
        return self.runs is not None and self.runs == other.runs

    @cached_property
    def ranges(self) -> list[tuple[int, int, int, int]] | None:
        """`(rank, start, stop, step)`, in each rank's order. None if a graph cannot read them."""
        found, at, size = [], 0, self.cp.size
        for part in self.parts:
            if is_cyclic(part):
                found += [(rank, at + rank, at + _length(part), size) for rank in range(size)]
                at += _length(part)
            elif (own := self.runs_of(part)) is None:
                return None
            else:
                for rank, count in own:
                    found.append((rank, at, at + count, 1))
                    at += count
        return found


class Sharding:
    """The tokens lie along `dim`. `Owners.at` makes these."""

    def __init__(self, owners: Owners, dim: int) -> None:
        self.owners, self.dim = owners, dim
        self.cp, self.length, self.owned = owners.cp, owners.length, owners.owned
        self.specs: dict[Any, Any] = {}  # of the tensors that are sharded so

    def same_as(self, other: Sharding) -> bool:
        return self is other or (self.dim == other.dim and self.owners.same_as(other.owners))

    def __deepcopy__(self, memo: object) -> Sharding:
        return self

    @property
    def runs(self) -> Runs | None:
        """`(rank, count)` in order of position. None for a layout that a graph cannot read."""
        return self.owners.runs

    @property
    def layout(self) -> Layout:
        return self.owners.layout

    def at(self, dim: int) -> Sharding:
        return self.owners.at(dim)

    def over(self, *parts: Part) -> Sharding:
        """The same dimension with other tokens."""
        return self.owners.ranks.owners(*parts).at(self.dim)

    def cut(self, start: int, stop: int) -> tuple[Sharding, int] | None:
        """Of tokens `start` to `stop`, with the row of the shard at which they begin."""
        kept: list[Part] = []
        at = row = 0
        for part in self.owners.parts:
            end = at + _length(part)
            if end <= start:
                row += _owned(part, self.cp.rank, self.cp.size)
            elif start <= at and end <= stop:
                kept.append(part)
            elif at < stop and is_cyclic(part):
                first, size = start - at if start > at else 0, self.cp.size
                row += (first + size - 1 - self.cp.rank) // size
                kept += runs.cut_cyclic(first, (stop if stop < end else end) - at, size)
            elif at < stop:
                if (own := self.owners.runs_of(part)) is None:
                    return None
                row += runs.owned(runs.cut(own, 0, start - at), self.cp.rank)
                kept.append(runs.cut(own, start - at, stop - at))
            at = end
        return self.over(*kept), row

    def reshaped(self, before: Sequence[int], after: Sequence[int]) -> Sharding | None:
        """Gives each element the same owner in whole shape `after`."""
        if found := self._with_same_tokens(before, after):
            return found
        if self.runs is None:
            return self._stretched(before, after)
        other = runs.reshape(self.runs, self.dim, tuple(before), tuple(after))
        return None if other is None else self.at(other[0]).over(other[1])

    def _stretched(self, before: Sequence[int], after: Sequence[int]) -> Sharding | None:
        """For layouts that a graph cannot read: a token is cut into rows, or those are joined."""
        inner, parts = math.prod(before[self.dim + 1 :]), self.owners.parts
        for dim in range(len(after)):
            row = math.prod(after[dim + 1 :])
            if not (runs.is_static(inner) and runs.is_static(row)):
                continue
            new = [runs.stretched(p, int(inner), int(row)) for p in parts if isinstance(p, Layout)]
            if len(kept := [each for each in new if each is not None]) == len(parts):
                rows = self.over(*kept)
                if found := rows._with_same_tokens((*before[: self.dim], rows.length, row), after):
                    return found
        return None

    def _with_same_tokens(self, before: Sequence[int], after: Sequence[int]) -> Sharding | None:
        """If a token's elements stay together. Outer dimensions may fold in or out."""
        inner, parts = math.prod(before[self.dim + 1 :]), self.owners.parts
        dim, size, known = len(after), 1, runs.known
        while dim and not known(size == inner):
            dim -= 1
            size *= after[dim]
        while dim > 1 and known(after[dim - 1] == 1) and self.length != 1:
            dim -= 1
        if dim:
            dim, length = dim - 1, after[dim - 1]
            if length == self.length:
                return self.at(dim)
            if known(length % self.length == 0):
                times = operator.index(length // self.length)  # a constant, even in a graph
                if times * len(parts) <= runs.MOST:
                    return self.at(dim).over(*parts * times)
            for count in range(1, len(parts) // 2 + 1):
                times = len(parts) // count
                folded = len(parts) % count == 0 and known(length * times == self.length)
                if folded and _same_parts(parts[:count] * times, parts):
                    return self.at(dim).over(*parts[:count])
        return None


def is_cyclic(part: Part) -> bool:
    return isinstance(part, Layout) and part.spec == "cyclic"


def _length(part: Part) -> int:
    if isinstance(part, tuple):
        return sum([count for _, count in part])
    return part.length if isinstance(part, Layout) else part


def _owned(part: Part, rank: int, ranks: int) -> int:
    if isinstance(part, tuple):
        return runs.owned(part, rank)
    return part.sizes[rank] if isinstance(part, Layout) else (part + ranks - 1 - rank) // ranks


def _same_parts(some: tuple[Part, ...], others: tuple[Part, ...]) -> bool:
    """By form, which needs no runs."""
    return len(some) == len(others) and all(map(_same_part, some, others))


def _same_part(one: Part, other: Part) -> bool:
    if isinstance(one, Layout) and isinstance(other, Layout):
        if one.spec == other.spec and one.spec in ("cyclic", "zigzag"):
            return bool(one.length == other.length)
        return one.spec == other.spec and all(map(operator.is_, one.data, other.data))
    if isinstance(one, Layout) or isinstance(other, Layout):
        return False
    return isinstance(one, tuple) == isinstance(other, tuple) and bool(one == other)
