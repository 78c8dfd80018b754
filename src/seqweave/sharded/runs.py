"""Who owns each token, as runs in order of position, and how cuts and reshapes change that."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from seqweave.encoding import integers
from seqweave.layouts.layout import Layout
from seqweave.layouts.placements import Placement, read_part

Runs = tuple[tuple[int, int], ...]  # (rank, number of tokens); neighbours differ in rank
_Pure = TypeVar("_Pure", bound=Callable[..., Any])

MOST = 2**14  # beyond so many runs, a reshape has scattered the tokens too finely to follow


def known(condition: bool) -> bool:
    """Whether it holds for every length that a graph may see. Asking so causes no recompile."""
    if isinstance(condition, torch.SymBool):
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition


def is_static(size: Any) -> bool:
    return isinstance(size, int) or torch.fx.experimental.symbolic_shapes.has_static_value(size)


def cached_when_eager(function: _Pure) -> _Pure:
    """A graph's symbolic sizes have no hash, and its layouts hold tensors of that graph."""
    cached = functools.lru_cache(maxsize=256)(function)

    def call(*arguments: Any) -> Any:
        return function(*arguments) if is_compiling() else cached(*arguments)

    return cast(_Pure, call)


def join(runs: Iterable[tuple[int, int]]) -> Runs:
    joined: list[tuple[int, int]] = []
    for rank, count in runs:
        if joined and joined[-1][0] == rank:
            joined[-1] = rank, joined[-1][1] + count
        elif count != 0:
            joined.append((rank, count))
    return tuple(joined)


def even(length: int, ranks: int) -> Runs:
    counts = [(length + ranks - 1 - rank) // ranks for rank in range(ranks - 1)]
    return join(enumerate([*counts, length - sum(counts)]))  # symbolic counts then add up too


def zigzag(length: int, ranks: int) -> Runs:
    """As `Layout.zigzag`, also for a symbolic length."""
    sizes = [(length + ranks - 1 - rank) // ranks for rank in range(ranks - 1)]
    heads = [(rank, (size + 1) // 2) for rank, size in enumerate(sizes)]
    tails = [(rank, size - head) for size, (rank, head) in zip(sizes, heads, strict=True)]
    return join([*heads, (ranks - 1, length - sum(sizes)), *tails[::-1]])


def cyclic(length: int, ranks: int) -> Layout:
    """`Layout.striped` by single tokens, as a kind of its own, so that a graph can cut it."""
    sizes = tuple([(length + ranks - 1 - rank) // ranks for rank in range(ranks)])
    return Layout(length, sizes, "cyclic", (integers([length, ranks]),))


def stretched(layout: Layout, more: int, fewer: int) -> Layout | None:
    """With `more` tokens for every `fewer`. None if those may have several owners."""
    parts = []
    for times, kind, detail in map(read_part, layout.spec.split(",")):
        times, rest = divmod(times * more, fewer)
        if rest:
            return None
        parts.append(f"{times}*" * (times > 1) + kind + f":{detail}" * bool(detail))
    sizes = tuple([size * more // fewer for size in layout.sizes])
    return Layout(layout.length * more // fewer, sizes, ",".join(parts), layout.data)


def cut_cyclic(start: int, stop: int, ranks: int) -> list[Runs | Layout]:
    """The rest of a round, and then whole rounds."""
    first = operator.index(start % ranks)
    head = tuple(
        [(rank, 1) for rank in range(first, ranks) if first and start + rank - first < stop]
    )
    rest = stop - start - len(head)
    return [*([head] if head else []), *([cyclic(rest, ranks)] if rest > 0 else [])]


def owned(runs: Runs, rank: int) -> int:
    return sum([count for owner, count in runs if owner == rank])


def cut(runs: Runs, start: int, stop: int) -> Runs:
    """The runs of tokens `start` to `stop`."""
    kept, at = [], 0
    for rank, count in runs:
        end = at + count
        if start < end and at < stop and start < stop:  # `min` would make symbols unreadable
            kept.append((rank, (end if end <= stop else stop) - (at if start <= at else start)))
        at = end
    return join(kept)


@functools.lru_cache(maxsize=64)
def of_placement(placement: Placement) -> Runs:
    if placement.replicated:
        raise ValueError(f"a sharded tensor has one owner for each token, unlike {placement}")
    pieces: list[tuple[int, int, int]] = []
    for rank, own in enumerate(placement.sharded):
        for run in own:
            pieces += (
                [(run.start, rank, len(run))] if run.step == 1 else [(n, rank, 1) for n in run]
            )
    return join((rank, count) for _, rank, count in sorted(pieces))


@cached_when_eager
def reshape(
    runs: Runs, dim: int, before: tuple[int, ...], after: tuple[int, ...]
) -> tuple[int, Runs] | None:
    """The dimension and runs that give each element the same owner in shape `after`, if any.

    In row-major order the owners repeat with a period: the size of `dim` and all after it.
    """
    inner = math.prod(before[dim + 1 :])
    period = before[dim] * inner
    elements = tuple([(rank, count * inner) for rank, count in runs])
    found = None
    for new_dim, size in enumerate(after):
        new_inner = math.prod(after[new_dim + 1 :])
        pattern = _with_period(elements, period, size * new_inner)
        fits = pattern and all(known(count % new_inner == 0) for _, count in pattern)
        # Several fit only when one rank owns everything. Then keep the length, if it is there.
        if fits and (found is None or size == before[dim]):
            found = new_dim, tuple([(rank, count // new_inner) for rank, count in pattern])
    return found


def _with_period(runs: Runs, period: int, wanted: int) -> Runs:
    if known(wanted % period == 0):
        repeats = wanted // period
        return join(runs * int(repeats)) if known(repeats * len(runs) <= MOST) else ()
    if known(period % wanted == 0) and known(period // wanted <= len(runs)):
        first = cut(runs, 0, wanted)
        return first if join(first * int(period // wanted)) == runs else ()
    return ()


@cached_when_eager
def layout(runs: Runs | int, ranks: int) -> Layout:
    """Of an even split, or of runs: a part for each stretch in which the ranks ascend."""
    if not isinstance(runs, tuple):
        return Layout.contiguous(runs, ranks)
    parts = [[0] * ranks]
    previous = -1
    for rank, count in runs:
        if rank <= previous:
            parts.append([0] * ranks)
        parts[-1][rank], previous = count, rank
    return Layout.concat(*[Layout.from_sizes(sizes) for sizes in parts])


@cached_when_eager
def replicated(length: int, ranks: int) -> Layout:
    return Layout.replicated(length, ranks)
