"""Make one rank's schedule. Every strategy is the same sequence of stages with other numbers.

Ranks form groups of `ulysses_degree` neighbours. A rank computes its share of the heads for all
of its group's queries. It fetches those queries, and then the keys that they can see:

    stage        0             1              2 ...              last
    computes     own x own     own group      the ring's steps   the rest of own x own
    meanwhile    fetch 1       fetch 2        fetch 3, reduce 1  reduce the stage before

The middle stages may repeat for a few chunks of heads, so that one chunk travels while another is
computed. Without `local_first`, a rank's own tokens are computed with its group's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from seqweave.layouts.tokens import Tokens, covered, split_evenly
from seqweave.schedule.heads import Chunks, head_chunks, worth_hiding
from seqweave.schedule.ring import OWN_GROUP, Ring, RingStep
from seqweave.schedule.routes import RouteFinder
from seqweave.schedule.stages import (
    AttentionSpec,
    Buffer,
    Job,
    Piece,
    Round,
    Route,
    Schedule,
    Stage,
    Strategy,
)
from seqweave.schedule.tiles import Operand, Tiler


@lru_cache(maxsize=32)
def make_schedule(spec: AttentionSpec, strategy: Strategy, rank: int) -> Schedule:
    return _Planner(spec, strategy, rank).schedule()


class _Phase(NamedTuple):
    """A stage, before it is known when its buffers go and their results return."""

    jobs: tuple[Job, ...] = ()
    fetch: tuple[Round, ...] = ()
    reads: tuple[Buffer, ...] = ()  # whatever the mask, so that all ranks reduce at one stage


class _Planner:
    def __init__(self, spec: AttentionSpec, strategy: Strategy, rank: int) -> None:
        self.spec, self.strategy, self.rank = spec, strategy, rank
        self.ring, self.tiler = Ring(strategy), Tiler(spec)
        self.routes = RouteFinder(self.tiler, strategy, self.ring, rank)
        self.query = Buffer("query", range(spec.heads), spec.queries.shard(rank))
        self.key = Buffer("key", range(spec.kv_heads), spec.keys.shard(rank))
        sharded_queries, self.replicated_queries = spec.queries.parts(rank)
        sharded_keys, self.replicated_keys = spec.keys.parts(rank)
        self.own_queries, self.own_keys = (self.query, sharded_queries), (self.key, sharded_keys)
        self.travels = spec.travels
        replicated = spec.queries.replicated or spec.keys.replicated
        # Whether every output row is finished on the Ulysses rank that has its head.
        self.sole = self.travels and self.routes.ulysses_first and not (replicated or spec.sinks)
        self.keeps = self.sole and spec.gradients and spec.may_keep

    def schedule(self) -> Schedule:
        spec, steps = self.spec, len(self.ring.steps)
        opening, everyone = self.replicated()
        chunks = head_chunks(spec, self.strategy, steps, False) if self.travels else []
        chunks = [] if self.strategy.keys_stay else chunks
        middle = [self.visit()] if self.strategy.keys_stay else list(self.remote_phases(chunks))
        forward = _stages(self.around(opening, middle, backward=False), backward=False)
        if everyone:
            forward[0] = forward[0]._replace(reduce=(everyone,))
        rounds = (each for phase in middle for each in phase.fetch)
        shards = (self.query, self.key) if self.keeps else ()
        kept = tuple(each for each in rounds if each.routes[0].source in shards)
        backward = []
        if spec.gradients:
            if chunks and (others := head_chunks(spec, self.strategy, steps, True)) != chunks:
                middle = list(self.remote_phases(others))
            backward = _stages(self.around(opening, middle, not spec.dropout), True, kept)
        lse = not self.sole or spec.return_lse or (spec.gradients and not self.keeps)
        return Schedule(
            self.rank, self.query, self.key, tuple(forward), tuple(backward), kept, lse, everyone
        )

    def replicated(self) -> tuple[_Phase, Round | None]:
        """The work on replicated tokens, and the round that shares replicated queries' results.

        Those queries meet each key on one rank, so that no key has to move.
        """
        spec, heads, ranks = self.spec, self.query.heads, self.strategy.config.size
        jobs = self.tiler.jobs(self.own_queries, (self.key, self.replicated_keys), heads)
        if not self.replicated_queries.count:
            return _Phase(jobs), None
        # Dropout must not draw a pattern for each rank's copy, so it shares the work too.
        if not any(spec.keys.sharded_sizes) and not spec.dropout:
            queries = self.query, self.replicated_queries
            return _Phase(self.tiler.jobs(queries, _whole(self.key), heads) + jobs), None
        # Replicated keys are dealt by number, since each rank has them in other rows.
        dealt = split_evenly(range(self.replicated_keys.count), ranks)[self.rank]
        runs = (*self.replicated_keys.numbered(dealt).rows, *self.own_keys[1].rows)
        keys = self.key.tokens.select(covered((run.start, run.stop) for run in runs))
        buffer = Buffer("query", heads, Tokens.packed(spec.queries.replicated))
        jobs = self.tiler.jobs(_whole(buffer), (self.key, keys), heads) + jobs

        def among(peers: Sequence[int], method: str) -> Round:
            recv = tuple(Piece(peer, buffer.tokens.rows, heads) for peer in peers)
            send = tuple(Piece(peer, self.replicated_queries.rows, heads) for peer in peers)
            return Round((Route(buffer, self.query, recv, send, partial=True),), method)

        return _Phase(jobs, (among([self.rank], "local"),)), among(range(ranks), "allgather")

    def around(self, opening: _Phase, middle: list[_Phase], backward: bool) -> list[_Phase]:
        """Put the work within the rank's own shard where it hides the first and last transfers."""
        heads = self.query.heads
        if self.travels and not self.strategy.keys_stay:
            heads = split_evenly(heads, self.ring.ulysses_degree)[self.routes.ulysses_rank]
            if self.routes.ulysses_first or self.ring.gathers_own:
                return [opening, *middle]
        cut = math.ceil(len(heads) * self.opening_share(middle, backward))
        early, late = (
            self.tiler.jobs(self.own_queries, self.own_keys, part)
            for part in (heads[:cut], heads[cut:])
        )
        return [opening._replace(jobs=opening.jobs + early), *middle, _Phase(late)]

    def opening_share(self, middle: list[_Phase], backward: bool) -> float:
        """The first fetch's share of the bytes that no remote work can hide."""
        if not (middle and worth_hiding(self.spec)):
            return 1
        spec = self.spec
        coming = sum(
            _busier_way(route) * spec.input_bytes(route.buffer.side, backward, keeps=False)
            for each in middle[0].fetch
            for route in each.routes
        )
        going = sum(
            _busier_way(route) * spec.result_bytes(route.buffer.side, backward, route.partial, True)
            for phase in middle
            for each in phase.fetch
            for route in each.routes
            if route.buffer in middle[-1].reads and (backward or route.buffer.side == "query")
        )
        return coming / (coming + going) if going else 1

    def remote_phases(self, chunks: Chunks) -> Iterator[_Phase]:
        for chunk in chunks:
            heads = chunk[self.routes.ulysses_rank]
            queries = [] if self.routes.ulysses_first else [self.own_queries]
            sources: dict[RingStep | None, Buffer] = {None: self.key}
            if self.ring.ulysses_degree > 1:
                rounds = self.ulysses_rounds(chunk)
                query, key = (route.buffer for each in rounds for route in each.routes)
                queries.insert(0, _whole(query))
                jobs = () if self.ring.gathers_own else self.meet(queries, key, heads)
                if self.routes.ulysses_first:
                    sources[None] = key
                else:
                    jobs += self.tiler.jobs(_whole(query), self.own_keys, heads)
                yield _Phase(jobs, rounds, (query, key))
            for step in self.ring.steps:
                route = self.routes.keys(sources[step.via], step, chunk)
                key = sources[step] = route.buffer
                fetch = (Round((route,), self.ring_method()),)
                yield _Phase(self.meet(queries, key, heads), fetch, (queries[0][0], key))

    def visit(self) -> _Phase:
        """The other ranks' queries meet this rank's keys, and their partial results go back."""
        heads = self.query.heads
        route = self.routes.queries(self.query, [heads] * self.ring.ulysses_degree)
        jobs = self.tiler.jobs(_whole(route.buffer), self.own_keys, heads)
        return _Phase(jobs, (Round((route._replace(partial=True),), "p2p"),), (route.buffer,))

    def meet(self, queries: list[Operand], key: Buffer, heads: range) -> tuple[Job, ...]:
        return tuple(job for each in queries for job in self.tiler.jobs(each, _whole(key), heads))

    def ulysses_rounds(self, chunk: Sequence[range]) -> tuple[Round, ...]:
        """Trade tokens for heads within the group."""
        query = self.routes.queries(self.query, chunk)._replace(sole=self.sole)
        key = self.routes.keys(self.key, OWN_GROUP, chunk)
        shares = split_evenly(self.query.heads, self.ring.ulysses_degree)
        unshared = all(share.start % self.tiler.ratio == 0 for share in shares)
        if self.sole and self.routes.same_tokens and unshared:
            key = key._replace(partial=False, sole=True)
        method = "alltoall" if self.routes.ulysses_first else "p2p"
        together = [(query, key)] if self.routes.same_tokens else [(query,), (key,)]
        return tuple(Round(routes, method) for routes in together)

    def ring_method(self) -> str:
        method = self.strategy.config.rotate_method
        if method != "allgather":
            return method
        # The collective needs all ranks and one size. Otherwise an all-to-all does the same.
        sizes = self.spec.keys.sharded_sizes
        alike = self.ring.groups == len(sizes) == len(self.ring.grid[0]) and len(set(sizes)) == 1
        return "allgather" if alike else "alltoall"


def _stages(phases: list[_Phase], backward: bool, kept: Sequence[Round] = ()) -> list[Stage]:
    """Release each buffer after its last reader, and return its results once they are whole."""
    last_read = {buffer: at for at, phase in enumerate(phases) for buffer in phase.reads}
    finished = dict(last_read)
    fetch, release, reduce = (defaultdict[int, list[Round]](list) for _ in range(3))
    for at, phase in reversed(list(enumerate(phases))):  # a buffer's readers come first
        for whole in phase.fetch:
            queries = _queries_of(whole)
            if fetched := (queries if whole in kept else whole):
                fetch[at].append(fetched)
                until = max(last_read.get(route.buffer, at) for route in fetched.routes)
                release[until].append(fetched)
                for route in fetched.routes:  # it is packed during the stage before
                    last_read[route.source] = max(last_read.get(route.source, 0), at - 1)
            if returned := (whole if backward else queries):
                until = max(finished.get(route.buffer, at) for route in returned.routes)
                method = "alltoall" if returned.method == "allgather" else returned.method
                reduce[until].append(Round(returned.routes, method))
                for route in returned.routes:  # it is added up during the stage after
                    finished[route.source] = max(finished.get(route.source, 0), until + 1)
    jobs = [phase.jobs for phase in phases] + [()] * (max(reduce, default=0) + 1 - len(phases))
    return [
        Stage(each, tuple(fetch[at]), tuple(release[at]), tuple(reduce[at]))
        for at, each in enumerate(jobs)
    ]


def _queries_of(whole: Round) -> Round | None:
    routes = tuple(route for route in whole.routes if route.buffer.side == "query")
    return Round(routes, whole.method) if routes else None


def _whole(buffer: Buffer) -> Operand:
    return buffer, buffer.tokens


def _busier_way(route: Route) -> int:
    """Tokens times heads."""
    return max(sum(piece.size for piece in pieces) for pieces in (route.recv, route.send))
