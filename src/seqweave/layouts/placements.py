"""What layouts mean: the global positions on each rank, and the reading of a layout's encoding."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise

from torch import Tensor

from seqweave import limits
from seqweave.layouts.balance import balanced_runs, zigzag_runs
from seqweave.layouts.tokens import Run, Tokens, joined, split_evenly
from seqweave.masks.expressions import read_mask, slots
from seqweave.masks.patterns import Pattern


@dataclass(frozen=True, eq=False)
class Placement:
    """A rank holds its `sharded` runs and the `replicated` ones, in order of position."""

    name: str
    sharded: tuple[tuple[range, ...], ...]
    replicated: tuple[range, ...] = ()
    _shards: dict[int, tuple[Tokens, Tokens]] = field(default_factory=dict, repr=False)
    _groups: dict[tuple[int, int], Tokens] = field(default_factory=dict, repr=False)

    @property
    def ranks(self) -> int:
        return len(self.sharded)

    @cached_property
    def sharded_sizes(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.sharded)

    @cached_property
    def replicated_size(self) -> int:
        return sum(map(len, self.replicated))

    @cached_property
    def length(self) -> int:
        return sum(self.sharded_sizes) + self.replicated_size

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(
            repr((self.sharded, self.replicated)).encode(), digest_size=12
        ).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return self.name

    def size(self, rank: int) -> int:
        return self.sharded_sizes[rank] + self.replicated_size

    def shard(self, rank: int) -> Tokens:
        return Tokens.packed(
            sorted(self.sharded[rank] + self.replicated, key=lambda run: run.start)
        )

    def group(self, index: int, size: int) -> Tokens:
        """The sharded tokens of one of the groups of `size` neighbouring ranks, side by side."""
        if (index, size) not in self._groups:
            runs = chain.from_iterable(self.sharded[index * size : (index + 1) * size])
            self._groups[index, size] = Tokens.packed(sorted(runs, key=lambda run: run.start))
        return self._groups[index, size]

    def parts(self, rank: int) -> tuple[Tokens, Tokens]:
        """The rank's sharded tokens and the replicated ones, where they lie in its shard."""
        if rank not in self._shards:
            tagged = [(run, 0) for run in self.sharded[rank]] + [
                (run, 1) for run in self.replicated
            ]
            parts: tuple[list[Run], list[Run]] = [], []
            offset = 0
            for positions, part in sorted(tagged, key=lambda item: item[0].start):
                parts[part].append(Run(offset, positions))
                offset += len(positions)
            self._shards[rank] = Tokens(parts[0]), Tokens(parts[1])
        return self._shards[rank]


def _placed(name: str, sharded: Iterable[Iterable[range]]) -> Placement:
    return Placement(name, tuple(joined(runs) for runs in sharded))


@lru_cache(maxsize=64)
def from_sizes(sizes: tuple[int, ...]) -> Placement:
    runs = ([range(*ends)] for ends in pairwise(accumulate(sizes, initial=0)))
    return _placed(f"Layout.from_sizes({list(sizes)})", runs)


@lru_cache(maxsize=64)
def regular(kind: str, length: int, ranks: int, block: int = 1) -> Placement:
    name = f"Layout.{kind}({length}, {ranks}{f', block={block}' if block > 1 else ''})"
    even = split_evenly(range(length), ranks)
    if kind == "contiguous" or ranks == 1:
        return _placed(name, ([run] for run in even))
    if kind == "replicated":
        return Placement(name, ((),) * ranks, joined([range(length)]))
    if kind == "zigzag":
        return _placed(name, zigzag_runs(length, ranks))
    if block == 1:
        return _placed(name, ([range(rank, length, ranks)] for rank in range(ranks)))
    if length // block > limits.RUNS:
        raise ValueError(f"{name} has more than {limits.RUNS:,} blocks; use larger ones")
    starts = (range(rank * block, length, ranks * block) for rank in range(ranks))
    return _placed(
        name, ([range(s, min(s + block, length)) for s in sharded] for sharded in starts)
    )


@lru_cache(maxsize=16)
def balanced(length: int, ranks: int, pattern: Pattern) -> Placement:
    return _placed(
        f"Layout.balanced({length}, {ranks}, ...)", balanced_runs(length, ranks, pattern)
    )


@lru_cache(maxsize=64)
def concat(*parts: Placement) -> Placement:
    starts = list(accumulate((part.length for part in parts), initial=0))

    def moved(runs_of_parts: Iterable[tuple[range, ...]]) -> tuple[range, ...]:
        pairs = zip(runs_of_parts, starts, strict=False)
        return joined(
            chain.from_iterable(
                (range(run.start + start, run.stop + start, run.step) for run in runs)
                for runs, start in pairs
            )
        )

    sharded = tuple(moved(part.sharded[rank] for part in parts) for rank in range(parts[0].ranks))
    name = f"Layout.concat({', '.join(part.name for part in parts)})"
    return Placement(name, sharded, moved(part.replicated for part in parts))


@lru_cache(maxsize=64)
def stretched(whole: Placement, times: int) -> Placement:
    """Each token becomes `times` tokens in a row."""

    def longer(runs: tuple[range, ...]) -> Iterator[range]:
        for run in runs:
            for each in [run] if run.step == 1 else (range(n, n + 1) for n in run):
                yield range(each.start * times, each.stop * times)

    return _placed(f"{times} rows for each token of {whole}", map(longer, whole.sharded))


def read_part(part: str) -> tuple[int, str, str]:
    """The stretch, the kind and the detail in "4*balanced:causal", "striped:64" or "zigzag"."""
    head, _, detail = part.partition(":")
    times, _, kind = head.rpartition("*")
    return int(times or 1), kind, detail


def read_layout(spec: str, data: Sequence[Tensor]) -> Placement:
    """The placement of an encoding such as "replicated,balanced:causal", a part to each comma."""
    parts, slot = [], 0
    for times, kind, detail in map(read_part, spec.split(",")):
        numbers = data[slot].tolist()
        slot += 1
        if kind == "sizes":
            part = from_sizes(tuple(numbers))
        elif kind == "balanced":
            part = balanced(*numbers, read_mask(detail, data[slot:]))
            slot += slots(f"{detail} end")[-1][1]
        else:
            part = regular(kind, *numbers)
        parts.append(part if times == 1 else stretched(part, times))
    return parts[0] if len(parts) == 1 else concat(*parts)


def most_runs(spec: str, ranks: int) -> int | None:
    """A bound on a rank's runs from a layout's kinds alone, which is all that the compiler sees.

    None if there is no such bound, or if the ranks share tokens.
    """
    # Each halving of the ranks in a balanced layout adds at most one run.
    bounds = {"contiguous": 1, "sizes": 1, "zigzag": 2, "balanced": 1 + (ranks - 1).bit_length()}
    kinds = [read_part(part)[1] for part in spec.split(",")]
    return sum(bounds[kind] for kind in kinds) if all(kind in bounds for kind in kinds) else None
