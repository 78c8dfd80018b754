"""Estimate each strategy's time, and choose the least. No schedule is made for that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

from seqweave.config import ContextParallelConfig
from seqweave.masks.patterns import Pattern
from seqweave.schedule.clusters import Cluster
from seqweave.schedule.heads import share_heads
from seqweave.schedule.loads import Load, Loads, Traffic, pair_flops
from seqweave.schedule.ring import Ring
from seqweave.schedule.stages import AttentionSpec, Strategy
from seqweave.schedule.survey import Survey

_GOOD_ENOUGH = 1.04  # times the arithmetic alone; no other strategy could gain much
_MEMORY_ALLOWANCE = 2**30  # bytes of received buffers that are never held against a strategy
_TRAINING_ALLOWANCE = 4  # times a rank's own query, key and value, if that is less
_LONG = 1.4  # times the queries, from which the keys that they see are a history
_UNEVEN = 1.25  # times an even share of the keys
_CHUNKS = (1, 2, 4, 8)
_EDGE = {"cpu": 256, "gpu": 64}  # hidden pairs that a kernel computes beside a slanted tile's key


class Span(NamedTuple):
    """A stretch of one rank's estimated timeline."""

    activity: str  # "compute", "fetch" or "reduce"
    start: float
    stop: float


class Estimate(NamedTuple):
    seconds: float
    memory: float  # the most bytes of received inputs held at once
    timeline: list[Span]


class CostModel:
    """It depends on its arguments alone, so all ranks estimate alike without talking."""

    def __init__(self, spec: AttentionSpec, cluster: Cluster) -> None:
        self.spec, self.cluster = spec, cluster
        self.survey = Survey(spec, _EDGE["gpu" if cluster.multiprocessors else "cpu"])
        self._view = cache(self.survey.view)

    def floor(self) -> float:
        """Seconds for an even share of the arithmetic alone."""
        ranks = self.spec.queries.ranks
        pairs = sum(self._view(None, ranks).pairs) * self.spec.heads / ranks
        flops = pair_flops(self.spec, False) + self.spec.gradients * pair_flops(self.spec, True)
        return pairs * flops / self.cluster.flops

    def estimate(self, strategy: Strategy, group: int | None = None) -> Estimate:
        """Of a Ulysses group's first rank; by default, of the group with the most work."""
        view = self._view(group, strategy.config.ulysses_degree)
        clock, ring, memory = _Clock(self.cluster), Ring(strategy), 0.0
        for backward in (False, True)[: 1 + self.spec.gradients]:
            loads = list(Loads(self.spec, strategy, ring, self.cluster, view, backward))
            sizes = [load.fetch.near + load.fetch.far for load in loads]
            memory = max(memory, *map(sum, pairwise(sizes)))
            clock.run(loads)
        return Estimate(clock.now, memory, clock.timeline)


class _Clock:
    """Steps through stages as the executor does, with one wire beside one processor."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.now, self.wire_free = cluster, 0.0, 0.0
        self.timeline: list[Span] = []

    def run(self, loads: list[Load]) -> None:
        fetched = reduced = 0.0
        for load, following in zip(loads, [*loads[1:], Load()], strict=True):
            self.now = max(self.now, fetched)
            fetched = self.transfer("fetch", following.fetch)
            if load.seconds:
                self.timeline.append(Span("compute", self.now, self.now + load.seconds))
            self.now = max(self.now + load.seconds, reduced)
            reduced = self.transfer("reduce", load.reduce)
        self.now = max(self.now, reduced)

    def transfer(self, activity: str, traffic: Traffic) -> float:
        """Start a round, and give the time at which it ends."""
        if not traffic.copied:
            return self.now
        cluster = self.cluster
        self.now += cluster.launch + 2 * traffic.copied / cluster.memory_bandwidth
        seconds = max(traffic.near / cluster.within_host, traffic.far / cluster.between_hosts)
        start = max(self.now, self.wire_free)
        self.wire_free = start + cluster.latency + seconds
        self.timeline.append(Span(activity, start, self.wire_free))
        return self.wire_free


def configs(ranks: int, heads: int) -> Iterator[ContextParallelConfig]:
    """Each Ulysses degree that leaves no rank idle, with a ring and with all keys at once."""
    for degree in range(1, min(ranks, heads) + 1):
        if ranks % degree == 0:
            yield ContextParallelConfig(degree, ring_degree=ranks // degree)
            if ranks // degree > 2:
                yield ContextParallelConfig(degree, allgather_degree=ranks // degree)


def strategies(
    spec: AttentionSpec, config: ContextParallelConfig, cluster: Cluster, hosts: tuple[int, ...]
) -> list[Strategy]:
    """The ways to run a config on a cluster."""
    local_first, ulysses_first = Strategy(config, True, 1, hosts), Strategy(config, False, 1, hosts)
    if not cluster.multiprocessors:
        return [local_first]
    if config.ulysses_degree == 1:
        return [local_first, ulysses_first] if Ring(ulysses_first).gathers_own else [local_first]
    ratio = spec.heads // spec.kv_heads
    counts = {len(share_heads(spec.heads, ratio, config.ulysses_degree, n)) for n in _CHUNKS}
    return [ulysses_first._replace(chunks=count) for count in sorted(counts)]


@lru_cache(maxsize=64)
def cheapest(
    spec: AttentionSpec,
    config: ContextParallelConfig | None,
    cluster: Cluster,
    hosts: tuple[int, ...],
) -> Strategy:
    """The strategy with the least estimated time, among those that need little memory."""
    choices = [config] if config else list(configs(len(hosts), spec.heads))
    if not spec.travels or 0 in spec.extent:
        return Strategy(choices[0])
    if _keys_stay(spec, config):
        return Strategy(ContextParallelConfig(len(hosts)), keys_stay=True)
    candidates = [each for one in choices for each in strategies(spec, one, cluster, hosts)]
    if len(candidates) == 1:
        return candidates[0]
    model = CostModel(spec, cluster)
    best, (least, memory, _) = candidates[0], model.estimate(candidates[0])
    allowed, enough = max(2 * memory, _allowance(spec)), _GOOD_ENOUGH * model.floor()
    for candidate in candidates[1:]:
        if least <= enough and not config:
            break
        seconds, memory, _ = model.estimate(candidate)
        if seconds < least and memory <= allowed:
            best, least = candidate, seconds
    return best if config else _as_one_collective(spec, best)


@lru_cache(maxsize=64)
def smallest(
    spec: AttentionSpec,
    config: ContextParallelConfig | None,
    cluster: Cluster,
    hosts: tuple[int, ...],
) -> Strategy:
    """The strategy that holds least."""
    if not spec.travels or 0 in spec.extent or _keys_stay(spec, config):
        return cheapest(spec, config, cluster, hosts)
    model, choices = (
        CostModel(spec, cluster),
        [config] if config else configs(len(hosts), spec.heads),
    )
    # Unless Ulysses finishes each row on one rank, a shard's results add up in float32.
    totals = 4 * spec.batch * max(spec.queries.sharded_sizes) * spec.heads * spec.head_size

    def held(strategy: Strategy) -> float:
        is_sole = strategy.config.ulysses_degree > 1 and not strategy.local_first
        received = 2 * model.estimate(strategy).memory  # and as much again for their results
        return received + (0 if is_sole else totals)

    return min(
        (each for one in choices for each in strategies(spec, one, cluster, hosts)), key=held
    )


def _allowance(spec: AttentionSpec) -> float:
    """Training is short of memory, so there a token's bytes must not grow with the ranks."""
    if not spec.gradients:
        return _MEMORY_ALLOWANCE
    query = spec.queries.length * spec.heads * spec.input_bytes("query", False, False)
    key_value = spec.keys.length * spec.kv_heads * spec.input_bytes("key", False, False)
    return min(_MEMORY_ALLOWANCE, _TRAINING_ALLOWANCE * (query + key_value) / spec.queries.ranks)


def _keys_stay(spec: AttentionSpec, config: ContextParallelConfig | None) -> bool:
    """Whether a few queries meet a long history, so that it is they who should travel."""
    queries, keys, ranks = spec.queries, spec.keys, spec.queries.ranks
    if keys.length < _LONG * queries.length or queries.replicated or keys.replicated:
        return False
    if max(keys.sharded_sizes) * ranks > _UNEVEN * keys.length + ranks:
        return False
    seen = sum(Survey(spec, 0).view(None, ranks).pairs) / (spec.batch * queries.length)
    if seen < _LONG * queries.length:
        return False
    # The bytes of all queries and their outputs, and of the keys and values that one sees.
    asked, kept = queries.length * spec.heads, seen * spec.kv_heads
    degree = config.ulysses_degree if config else 1
    trade = (asked + kept) * (degree - 1) / degree / ranks
    return asked * (ranks - 1) / ranks <= trade + kept * (ranks - degree) / ranks / degree


def _as_one_collective(spec: AttentionSpec, strategy: Strategy) -> Strategy:
    """Where all get every key at once, an all-gather spares the host two calls for each peer."""
    gathers = strategy.config.ulysses_degree == 1 and Ring(strategy).gathers_own
    if not gathers or spec.pattern != Pattern() or len(set(spec.keys.sharded_sizes)) > 1:
        return strategy
    return strategy._replace(config=replace(strategy.config, rotate_method="allgather"))
