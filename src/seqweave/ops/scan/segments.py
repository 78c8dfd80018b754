"""How a sequence is cut for a scan: where its owner changes, and around the documents cut there.

    document    0 0 0   1 1   1 1 1   1   2 2 3 3   4   4 4
    owner       a a a   a a   b b b   c   c c c c   c   a a
    segments   [. . .] [. .]>[. . .]>[.] [. . . .] [.]>[. .]      > is a state that travels

A segment that takes or gives a state lies within one document. Any other holds whole documents.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from seqweave.layouts.placements import Placement


class Segment(NamedTuple):
    owner: int
    rows: slice  # in the owner's shard
    documents: range
    cu_seqlens: tuple[int, ...]  # of those documents, counted from the segment's start
    takes: bool  # it continues a document, so it starts from the state of the segment before it
    gives: bool  # the segment after it takes its state

    def reversed(self) -> Segment:
        """As gradients see it, which flow from later tokens to earlier ones."""
        return self._replace(takes=self.gives, gives=self.takes)

    def states(self, batch: int) -> slice:
        """Its documents' rows in a tensor of states. Only a batch of one is packed."""
        return slice(self.documents.start * batch, self.documents.stop * batch)


@lru_cache(maxsize=64)
def cut(layout: Placement, boundaries: tuple[int, ...]) -> tuple[Segment, ...]:
    """All ranks' segments, in order of position. `boundaries` rise from 0 to the length."""
    runs = sorted(
        (run.positions.start, run.positions.stop, owner, run.offset)
        for owner in range(layout.ranks)
        for run in layout.shard(owner).runs
    )
    return tuple(segment for run in runs for segment in _cut_run(*run, boundaries))


def _cut_run(
    start: int, stop: int, owner: int, offset: int, boundaries: tuple[int, ...]
) -> Iterator[Segment]:
    inside = boundaries[bisect_left(boundaries, start) : bisect_right(boundaries, stop)]
    for begin, end in pairwise(sorted({start, *inside[:1], *inside[-1:], stop})):
        first, last = bisect_right(boundaries, begin) - 1, bisect_left(boundaries, end)
        starts = [boundary - begin for boundary in boundaries[first + 1 : last]]
        yield Segment(
            owner,
            slice(offset + begin - start, offset + end - start),
            range(first, last),
            (0, *starts, end - begin),
            takes=boundaries[first] < begin,
            gives=end < boundaries[last],
        )
