"""The stages that the planner would make for one rank, as bytes and seconds from a survey."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from seqweave.schedule.clusters import Cluster
from seqweave.schedule.heads import head_chunks, kv_heads_of
from seqweave.schedule.ring import Ring, RingStep
from seqweave.schedule.stages import AttentionSpec, Side, Strategy
from seqweave.schedule.survey import GroupView

_TILE_ROWS = 128  # queries that one SM takes at a time


class Traffic(NamedTuple):
    """One round, in bytes."""

    near: float = 0  # within the host
    far: float = 0
    copied: float = 0  # to pack it, or to unpack and add it


class Load(NamedTuple):
    seconds: float = 0  # of kernels and merges
    fetch: Traffic = Traffic()
    reduce: Traffic = Traffic()


def pair_flops(spec: AttentionSpec, backward: bool) -> int:
    head, value = spec.head_size, spec.value_size
    return 2 * (3 * head + 2 * value if backward else head + value)


class Loads:
    """Of the first rank of the group that `view` describes, in one direction."""

    def __init__(
        self,
        spec: AttentionSpec,
        strategy: Strategy,
        ring: Ring,
        cluster: Cluster,
        view: GroupView,
        backward: bool,
    ) -> None:
        self.spec, self.ring, self.cluster, self.view = spec, ring, cluster, view
        self.backward, self.hosts, self.degree = backward, strategy.hosts, ring.ulysses_degree
        self.chunks = [c[0] for c in head_chunks(spec, strategy, len(ring.steps), backward)]
        self.members = range(view.group * self.degree, (view.group + 1) * self.degree)
        self.rows = sum(spec.queries.sharded_sizes[rank] for rank in self.members)
        self.ulysses_first = self.degree > 1 and not strategy.local_first
        self.local_pairs = 0 if self.ulysses_first or ring.gathers_own else view.local_pairs

    def __iter__(self) -> Iterator[Load]:
        heads = sum(map(len, self.chunks))
        local = self.work(self.local_pairs, self.rows / self.degree, heads, 1, merges=False)
        early = 0.5 if self.backward or self.degree > 1 else 1
        yield Load(local * early)
        for chunk in self.chunks:
            loads = [self.ring_step(step, chunk) for step in self.ring.steps]
            if self.degree > 1:  # its results return after the last step
                first = self.ulysses(chunk)
                loads.insert(0, first._replace(reduce=Traffic()))
                both = zip(loads[-1].reduce, first.reduce, strict=True)
                loads[-1] = loads[-1]._replace(reduce=Traffic(*map(sum, both)))
            yield from loads
        yield Load(local * (1 - early))

    def ulysses(self, heads: range) -> Load:
        keeps = self.ulysses_first and self.spec.may_keep
        queries = self.sizes("query", heads, self.rows)
        keys = self.sizes("key", heads, self.view.keys[self.view.group])
        coming, going = (
            queries[0] + (0 if keeps and self.backward else keys[0]),
            queries[1] + keys[1],
        )
        far = sum(map(self.is_far, self.members)) / self.degree
        near = 1 - far - 1 / self.degree
        pairs = 0 if self.ring.gathers_own else self.view.pairs[self.view.group] - self.local_pairs
        if self.ulysses_first:
            seconds = self.work(pairs, self.rows, len(heads), 1, merges=False)
        else:  # theirs x theirs, ours x theirs and theirs x ours, and a merge for each peer
            seconds = self.work(pairs, self.rows, len(heads), 3) + self.degree * self.cluster.launch
        return Load(seconds, *(Traffic(n * near, n * far, n) for n in (coming, going)))

    def ring_step(self, step: RingStep, heads: range) -> Load:
        owners, senders = (
            of(self.view.group, step) for of in (self.ring.owners, self.ring.senders)
        )
        keys = sum(self.view.keys[owner] for owner in owners)
        far = sum(self.is_far(sender * self.degree) for sender in senders) / len(senders)
        near = 1 - far - (self.view.group in senders) / len(senders)
        rows = min(self.rows, keys * self.spec.queries.length / self.spec.keys.length)
        launches = 2 if self.degree > 1 and not self.ulysses_first else 1
        pairs = sum(self.view.pairs[owner] for owner in owners)
        coming, going = self.sizes("key", heads, keys)
        return Load(
            self.work(pairs, rows, len(heads), launches, merges=not self.ring.gathers_own),
            Traffic(coming * near, coming * far, coming / len(senders)),
            Traffic(going * near, going * far, going),
        )

    def is_far(self, rank: int) -> bool:
        return self.hosts[rank] != self.hosts[self.members[0]]

    def sizes(self, side: Side, heads: range, tokens: float) -> tuple[float, float]:
        """The bytes that come for so many tokens, and those that go back."""
        spec, first = self.spec, self.ulysses_first
        rows = tokens * len(
            kv_heads_of(heads, spec.heads // spec.kv_heads) if side == "key" else heads
        )
        coming = spec.input_bytes(side, self.backward, keeps=first and spec.may_keep)
        going = spec.result_bytes(side, self.backward, partial=side == "key", lse=not first)
        return rows * coming, rows * going * (self.backward or side == "query")

    def work(
        self, pairs: float, rows: float, heads: int, launches: int, merges: bool = True
    ) -> float:
        """Seconds for the kernels over so many pairs of each head, and for their merges."""
        if pairs <= 0 or not heads:
            return 0.0
        spec, cluster = self.spec, self.cluster
        seconds = pairs * heads * pair_flops(spec, self.backward) / cluster.flops
        if cluster.multiprocessors:
            tiles = max(spec.batch * heads * math.ceil(rows / launches / _TILE_ROWS), 1)
            waves = math.ceil(tiles / cluster.multiprocessors)
            seconds *= waves * cluster.multiprocessors / tiles
        totals = merges * (3 if self.backward else 1)  # the output's, or dQ's, dK's and dV's
        merged = totals * spec.batch * rows * heads * spec.value_size * 8  # float32, in and out
        return (
            seconds + launches * (1 + totals) * cluster.launch + merged / cluster.memory_bandwidth
        )
