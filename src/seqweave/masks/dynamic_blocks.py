"""Block masks that are data for the kernel, and the rule for which masks those are."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqweave.encoding import freeze
from seqweave.host_copies import upload
from seqweave.masks.patterns import BlockPattern, Extent, Grid, Pattern, check_blocks, pick

PLANNED_REGIONS = 4096  # planning takes some 20 microseconds for each
_PLANNED_FLAGS = 2**26
_COVER_SIDE = 32  # cells


@dataclass(frozen=True)
class DynamicBlocks(Pattern):
    """To the planner, everything is visible. It holds no values, so new ones keep the schedule."""

    slot: int  # where its bool flags lie among the mask's tensors
    shape: tuple[int, ...]  # [samples or 1, heads or 1, row blocks, column blocks]
    size: int
    # Each rank gives only its queries' rows, though `shape` is the whole. By the time it runs,
    # the flags are a table of rows, and the next of the mask's tensors has each query's row.
    own_rows: bool = False

    def __repr__(self) -> str:
        rows = ", in each rank's own rows" * self.own_rows
        return f"BlockSparse({list(self.shape)} blocks of {self.size}{rows})"

    @property
    def residual(self) -> Pattern:
        return self

    def check(self, extent: Extent) -> None:
        check_blocks(self.shape, self.size, extent)

    def rows(self, queries: Tensor, data: Sequence[Tensor]) -> Tensor:
        """The row of flags for each of these global queries."""
        if self.own_rows:
            return upload(data[self.slot + 1], queries.device)[queries]
        return queries // self.size

    def evaluate(self, grid: Grid) -> Tensor:
        blocks = grid.b, grid.h, self.rows(grid.i, grid.data), grid.j // self.size
        return pick(grid.data[self.slot].to(grid.j.device), blocks)


def is_planned(flags: Tensor) -> bool:
    """Whether the planner gets a block mask as it is: one on the host, with few visible regions."""
    if flags.device.type != "cpu" or flags.numel() > _PLANNED_FLAGS:
        return False
    if flags.numel() <= PLANNED_REGIONS:
        return True
    # A region is a run of blocks in a row, together with the equal rows below it.
    starts = flags.clone()
    starts[..., 1:] &= ~flags[..., :-1]
    starts[:, :, 1:] &= (flags[:, :, 1:] ^ flags[:, :, :-1]).view(torch.uint8).amax(3, True) != 0
    return int(starts.count_nonzero()) <= PLANNED_REGIONS


def checksum(flags: Tensor) -> int:
    return zlib.crc32(freeze(flags).content)


def coarse_cover(flags: Tensor, size: int) -> BlockPattern | None:
    """A coarse cover of a mask on the host, by which to plan. None if it hides nothing."""
    cells = flags.view(torch.uint8).amax((0, 1))
    heights = [math.ceil(blocks / _COVER_SIDE) for blocks in cells.shape]
    for height in heights:  # rows, and then columns
        cells = torch.stack([rows.amax(0) for rows in cells.split(height)], dim=1)
    if cells.all():
        return None
    return _Cover(freeze(cells.bool()[None, None]), heights[0] * size, heights[1] * size)


class _Cover(BlockPattern):
    def check(self, extent: Extent) -> None:
        """The mask that it covers is checked instead."""
