"""Which rows go to which rank, when each rank fetches rows of a sharded tensor by position.

A request says what every rank wants, so an owner knows what to send without being asked. It is
encoded as layouts are, in a spec and tensors of values:

    "halo"            [before, after]           each run of the rank's own, widened
    "ranges"          [[rank, start, stop, step], ...]
    "index:<layout>"  index, *the layout's data   the rank's shard of `index`, under that layout
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.encoding import Frozen, freeze, integers
from seqweave.host_copies import upload
from seqweave.layouts.placements import Placement, read_layout

_MOST_SLICES = 4  # beyond this, one indexed copy takes fewer launches than a copy for each slice


@dataclass(frozen=True)
class RowRequest:
    kind: str
    values: Frozen
    target: Placement | None = None

    @cached_property
    def description(self) -> str:
        """What the ranks compare."""
        if self.kind == "halo":
            return "{} before and {} after".format(*self.values.integers())
        digest = hashlib.blake2b(self.values.content, digest_size=8).hexdigest()
        return f"{self.kind} #{digest}" + (f" to #{self.target.digest}" if self.target else "")

    def positions(self, layout: Placement) -> list[Tensor]:
        """The global positions that each rank wants, in order."""
        values, ranks = integers(self.values.integers()), range(layout.ranks)
        if self.target:
            return [values[self.target.shard(rank).positions()] for rank in ranks]
        if self.kind == "halo":
            before, after = values.tolist()
            return [halo_positions(layout, rank, before, after, values.device) for rank in ranks]
        tables = [values.view(-1, 4)[values[::4] == rank].T for rank in ranks]
        return [
            _expand(start, (-((start - stop) // step)).clamp(min=0), step)
            for _, start, stop, step in tables
        ]


def read_request(spec: str, data: Sequence[Tensor]) -> RowRequest:
    kind, _, target_spec = spec.partition(":")
    target = read_layout(target_spec, data[1:]) if target_spec else None
    if target and data[0].shape != (target.length,):
        raise ValueError(f"the index has shape {list(data[0].shape)}, which is not for {target}")
    return _request(kind, freeze(data[0]), target)


_request = lru_cache(maxsize=256)(RowRequest)


@lru_cache(maxsize=256)
def own_runs(layout: Placement, rank: int) -> tuple[Tensor, Tensor]:
    """The first position and the size of each run of consecutive positions that a rank holds."""
    positions = layout.shard(rank).positions()
    edges = _edges(positions)
    return positions[edges[:-1]], edges.diff()


def _edges(*sequences: Tensor) -> Tensor:
    """Where the stretches begin in which all of these count up by one, and then their length."""
    breaks = torch.ones(len(sequences[0]) + 1, dtype=torch.bool, device="cpu")
    breaks[1:-1] = torch.stack([each.diff() != 1 for each in sequences]).any(0)
    return breaks.nonzero()[:, 0]


def _count_to(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _expand(first: Tensor, sizes: Tensor, step: Tensor | int) -> Tensor:
    """Ranges, end to end."""
    run = torch.repeat_interleave(sizes)
    within = _count_to(len(run)) - (sizes.cumsum(0) - sizes)[run]
    return first[run] + within * (step if isinstance(step, int) else step[run])


class RowMap:
    """Pairs of a row in a source tensor and a row in a target. No target row is named twice."""

    def __init__(self, source: Tensor, target: Tensor, device: torch.device) -> None:
        self.count = len(source)
        edges = _edges(source, target).tolist()
        self._slices: list[tuple[int, int, int]] = []
        self._indices: tuple[Tensor, Tensor] | None = None
        if len(edges) - 1 <= _MOST_SLICES:
            self._slices = [(int(source[a]), int(target[a]), b - a) for a, b in pairwise(edges)]
        else:
            self._indices = upload(source, device), upload(target, device)

    def read(self, source: Tensor, dim: int) -> Tensor:
        """The source's rows in order: a view, where they are one slice."""
        if self._indices:
            return source.index_select(dim, self._indices[0])
        parts = [source.narrow(dim, start, size) for start, _, size in self._slices]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def copy(self, source: Tensor, target: Tensor, dim: int) -> None:
        if self._indices:
            target.index_copy_(dim, self._indices[1], self.read(source, dim))
        for start, to, size in self._slices:
            target.narrow(dim, to, size).copy_(source.narrow(dim, start, size))

    def add_back(self, source: Tensor, target: Tensor, dim: int) -> None:
        """The backward of `copy`: add the target's rows to those that they were read from."""
        if self._indices:
            source.index_add_(dim, self._indices[0], target.index_select(dim, self._indices[1]))
        for start, to, size in self._slices:
            source.narrow(dim, start, size).add_(target.narrow(dim, to, size))

    def clear(self, target: Tensor, dim: int) -> None:
        if self._indices:
            target.index_fill_(dim, self._indices[1], 0)
        for _, to, size in self._slices:
            target.narrow(dim, to, size).zero_()


class RowRoutes(NamedTuple):
    """One rank's part. A row travels to a peer once, however often the peer wants it."""

    local: RowMap  # shard -> result
    outside: RowMap  # the result's rows of zeros
    sends: dict[int, RowMap]  # shard -> message, by peer
    receives: dict[int, tuple[int, RowMap]]  # the message's rows, and message -> result, by peer


@lru_cache(maxsize=256)
def row_routes(
    request: RowRequest, layout: Placement, rank: int, count: int, device: torch.device
) -> RowRoutes:
    """`count` is the result's length: rows past those that the rank wants are zeros."""
    # By position, with one more entry that stands for every position outside the sequence.
    nobody, everybody = -1, -2
    owner = torch.full((layout.length + 1,), everybody, device="cpu")
    for peer in range(layout.ranks):
        owner[layout.parts(peer)[0].positions()] = peer
    owner[-1] = nobody
    own = layout.shard(rank).positions()

    wanted = [each.clamp(-1, layout.length) for each in request.positions(layout)]
    mine = torch.nn.functional.pad(wanted[rank], (0, count - len(wanted[rank])), value=-1)
    source = owner[mine]
    source[source == everybody] = rank

    def rows_from(peer: int) -> Tensor:
        return (source == peer).nonzero()[:, 0]

    sends, receives = {}, {}
    for peer, theirs in enumerate(wanted):
        if peer == rank:
            continue
        if len(leaving := theirs[owner[theirs] == rank].unique()):
            sends[peer] = RowMap(torch.searchsorted(own, leaving), _count_to(len(leaving)), device)
        if len(rows := rows_from(peer)):
            arriving, slots = mine[rows].unique(return_inverse=True)
            receives[peer] = len(arriving), RowMap(slots, rows, device)
    kept, outside = rows_from(rank), rows_from(nobody)
    local = RowMap(torch.searchsorted(own, mine[kept]), kept, device)
    return RowRoutes(local, RowMap(outside, outside, device), sends, receives)


@lru_cache(maxsize=64)
def halo_centres(layout: Placement, rank: int, reach: int, device: torch.device) -> Tensor:
    """Of the windows of `reach + 1` rows over a rank's widened runs, those that lie in one run."""
    _, sizes = own_runs(layout, rank)
    widened = sizes + reach
    return upload(_expand(widened.cumsum(0) - widened, sizes, 1), device)


@lru_cache(maxsize=64)
def halo_positions(
    layout: Placement, rank: int, before: int, after: int, device: torch.device
) -> Tensor:
    """The positions of a rank's runs, each widened."""
    first, sizes = own_runs(layout, rank)
    return upload(_expand(first - before, sizes + before + after, 1), device)
