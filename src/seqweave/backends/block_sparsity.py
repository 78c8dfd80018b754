"""A block mask as a block-sparse kernel takes it, made on the device with no wait."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.backends.graphs import kept
from seqweave.host_copies import upload


class _KernelBlocks(NamedTuple):
    """How a kernel's own blocks of queries and keys lie over the mask's."""

    rows: Tensor  # [query blocks, most]: the mask's rows that each one meets
    columns: Tensor  # [key blocks, most]
    touched: Tensor  # bool [query blocks, key blocks]: it may have pairs in the launch
    inside: Tensor  # likewise: all its pairs are in the launch
    aligned: bool  # each is wholly visible or wholly hidden, whatever the mask's values


class BlockGeometry:
    """Where a launch lies in a block mask. It does not depend on the mask's values.

    Query `i` of the launch sees key `j` where `first_key[i] <= j < stop_key[i]` and
    `flags[b, h, rows[i], columns[j]]`.
    """

    def __init__(
        self,
        rows: Tensor,  # [queries]; all four are on the host
        columns: Tensor,  # [keys]
        first_key: Tensor,  # [queries]
        stop_key: Tensor,  # [queries]
        block_size: int,
        device: torch.device,
    ) -> None:
        self.block_size, self.device = block_size, device
        self._on_host = rows, columns, first_key, stop_key
        self.indices = [upload(each.int(), device) for each in self._on_host]

    def kernel_blocks(self, size: tuple[int, int]) -> _KernelBlocks:
        return kept(self, size, self.device, lambda: self._kernel_blocks(*size))

    def _kernel_blocks(self, height: int, width: int) -> _KernelBlocks:
        rows, columns, first_key, stop_key = self._on_host
        lefts = torch.arange(0, len(columns), width, device="cpu")
        rights = (lefts + width).clamp(max=len(columns))
        first, stop = _in_blocks(first_key, height), _in_blocks(stop_key, height)
        touched = (first.amin(1, True) < rights) & (lefts < stop.amax(1, True))
        inside = (first.amax(1, True) <= lefts) & (rights <= stop.amin(1, True))
        rows, columns = _distinct(_in_blocks(rows, height)), _distinct(_in_blocks(columns, width))
        aligned = rows.size(1) == columns.size(1) == 1 and torch.equal(touched, inside)
        rows, columns, touched, inside = (
            upload(each, self.device) for each in (rows, columns, touched, inside)
        )
        return _KernelBlocks(rows, columns, touched, inside, aligned)


class BlockSparsity(NamedTuple):
    flags: Tensor  # bool [batch or 1, heads or 1, the mask's rows, its columns]
    geometry: BlockGeometry

    def classify(self, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Which of a kernel's blocks are partly visible, and which wholly.

        Both are bool `[batch or 1, heads or 1, query blocks, key blocks]`.
        """
        rows, columns, touched, inside, aligned = self.geometry.kernel_blocks(size)
        if aligned:
            full = self.flags[:, :, rows, columns.T] & inside
            return torch.zeros_like(full), full
        met = self.flags[:, :, rows]
        full = met.all(3)[..., columns].all(4) & inside
        return met.any(3)[..., columns].any(4) & touched & ~full, full


def block_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their indices in ascending order, both int32."""
    order = blocks.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    counts = blocks.sum(-1, dtype=torch.int32).contiguous()
    return counts, order.to(torch.int32, memory_format=torch.contiguous_format)


def _in_blocks(values: Tensor, size: int) -> Tensor:
    """As [blocks, size], with the last value repeated to fill the last block."""
    return torch.cat([values, values[-1:].expand(-len(values) % size)]).view(-1, size)


def _distinct(values: Tensor) -> Tensor:
    """Each row without its repeats, and filled up with its first value."""
    slots = (values.diff(dim=1, prepend=values[:, :1]) != 0).cumsum(1)
    return values[:, :1].repeat(1, int(slots.max()) + 1).scatter_(1, slots, values)
