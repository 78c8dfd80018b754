"""A schedule: the stages that one rank goes through, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from seqweave.config import ContextParallelConfig
from seqweave.layouts.placements import Placement
from seqweave.layouts.tokens import Tokens
from seqweave.masks.bands import Band
from seqweave.masks.patterns import Extent, Pattern

Side = Literal["query", "key"]


class AttentionSpec(NamedTuple):
    """Everything about a call that its schedule depends on; the same on every rank."""

    queries: Placement
    keys: Placement
    pattern: Pattern
    batch: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    itemsize: int  # of the inputs
    partial_itemsize: int  # of results that their receiver must still add up
    dropout: bool = False
    gradients: bool = False
    may_keep: bool = False  # backward may use what forward received, in place of the shards
    sinks: bool = False
    return_lse: bool = False

    @property
    def extent(self) -> Extent:
        return Extent(self.batch, self.heads, self.queries.length, self.keys.length)

    @property
    def travels(self) -> bool:
        """Whether sharded queries must meet the keys of other ranks."""
        sharded = any(self.queries.sharded_sizes) and any(self.keys.sharded_sizes)
        return sharded and self.queries.ranks > 1

    def input_bytes(self, side: Side, backward: bool, keeps: bool) -> int:
        """What is fetched for one token and head, over the batch."""
        if side == "key":
            return self.batch * (self.head_size + self.value_size) * self.itemsize
        if not backward:
            return self.batch * self.head_size * self.itemsize
        saved = (self.head_size + self.value_size) * self.itemsize + max(self.itemsize, 4)
        return self.batch * (self.value_size * self.itemsize + (0 if keeps else saved))

    def result_bytes(self, side: Side, backward: bool, partial: bool, lse: bool) -> int:
        """What is returned for them."""
        itemsize = self.partial_itemsize if partial else self.itemsize
        if not backward:
            return self.batch * (self.value_size * itemsize + lse * max(self.itemsize, 4))
        return self.batch * (self.head_size + (side == "key") * self.value_size) * itemsize


class Strategy(NamedTuple):
    """The degrees, and the choices that follow from the hardware."""

    config: ContextParallelConfig
    # A rank attends within its own shard while the first transfer is under way. Without that, its
    # tokens join those that arrive, which takes fewer kernels and can spare every merge.
    local_first: bool = True
    chunks: int = 1  # of heads, without `local_first`: one travels while another is computed
    hosts: tuple[int, ...] = ()  # each rank's host, if K/V is to cross to a host only once
    keys_stay: bool = False  # all queries, with all their heads, visit each rank's keys instead


@dataclass(frozen=True, eq=False)
class Buffer:
    """[batch, tokens, heads, size] tensors: the rank's shard, or rows that it has received."""

    side: Side
    heads: range
    tokens: Tokens


class Piece(NamedTuple):
    """Rows of a buffer that come from a peer or go to it."""

    peer: int
    rows: tuple[range, ...]
    heads: range

    @property
    def size(self) -> int:
        return sum(map(len, self.rows)) * len(self.heads)


class Route(NamedTuple):
    """Inputs go from each rank's `source` to its peers' `buffer`, and results the other way."""

    buffer: Buffer
    source: Buffer
    recv: tuple[Piece, ...]  # where the peers' tokens lie in `buffer`
    send: tuple[Piece, ...]  # the rows of `source` that the peers get
    partial: bool = False  # other ranks add to the results, so they return unrounded
    sole: bool = False  # the results fill `source` exactly once, so they are copied, not added


@dataclass(frozen=True, eq=False)
class Round:
    """One message to each peer. Its routes have the same tokens, and share each row of it."""

    routes: tuple[Route, ...]
    method: str  # "p2p", "alltoall", "allgather", or "local" where nothing leaves the rank

    @cached_property
    def copies_source(self) -> bool:
        """Whether its one buffer would hold just what the source does."""
        buffer, source, *_ = self.routes[0]
        return self.method == "local" and buffer.tokens.count == source.tokens.count


class Tile(NamedTuple):
    """Visible pairs, in the rows and heads of a job's two buffers."""

    samples: range
    heads: range
    kv_heads: range
    band: Band

    @property
    def pairs(self) -> int:
        return len(self.samples) * len(self.heads) * self.band.pairs


@dataclass(frozen=True, eq=False)
class Job:
    query: Buffer
    key: Buffer
    tiles: tuple[Tile, ...]


class Stage(NamedTuple):
    """Wait for `fetch`, compute the jobs, drop what `release` fetched, and start `reduce`."""

    jobs: tuple[Job, ...] = ()
    fetch: tuple[Round, ...] = ()
    release: tuple[Round, ...] = ()
    reduce: tuple[Round, ...] = ()


@dataclass(frozen=True, eq=False)
class Schedule:
    rank: int
    query: Buffer  # this rank's shards
    key: Buffer
    forward: tuple[Stage, ...]
    backward: tuple[Stage, ...]  # empty without gradients
    kept: tuple[Round, ...]  # forward's rounds whose buffers are saved for backward
    returns_lse: bool  # whether the LSE comes back with the output
    # Replicated queries: every rank's partial result, or upstream gradient, goes to every rank.
    reduce_replicated: Round | None

    @cached_property
    def merges_once(self) -> bool:
        """Whether that round alone makes the output, as in decoding."""
        rounds = [each for stage in self.forward for each in stage.reduce]
        if rounds != [self.reduce_replicated] or not self.query.tokens.count:
            return False
        return rounds[0].routes[0].buffer.tokens.count == self.query.tokens.count
