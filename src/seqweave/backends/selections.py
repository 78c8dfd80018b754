"""The rows of a [batch, tokens, heads, size] buffer that one kernel call reads or adds to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Sliced(NamedTuple):
    """A view."""

    samples: range
    tokens: range
    heads: range

    def take(self, buffer: Tensor) -> Tensor:
        shape = buffer.shape
        for dim, part in enumerate(self):
            if len(part) != shape[dim]:
                buffer = buffer.narrow(dim, part.start, len(part))
        return buffer

    def add_to(self, buffer: Tensor, values: Tensor) -> None:
        self.take(buffer).add_(values)

    def indices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Sample and token numbers, which broadcast to the first two dimensions of `take`."""
        samples = torch.arange(self.samples.start, self.samples.stop, device=device)
        tokens = torch.arange(self.tokens.start, self.tokens.stop, device=device)
        return samples[:, None], tokens[None]


@dataclass(frozen=True, eq=False)
class Picked:
    """A copy, gathered by 2-D indices."""

    samples: Tensor
    tokens: Tensor
    heads: range
    distinct: bool = False  # known to pick no row twice, padding aside
    real: Tensor | None = None  # the flattened picks that are not padding, if some are

    def take(self, buffer: Tensor) -> Tensor:
        # Selecting rows of a flat view is several times faster than indexing, so look for one.
        batch, tokens, heads, _ = buffer.shape
        if batch == 1 or buffer.stride(0) == tokens * buffer.stride(1):
            rows, index = self._flattened(buffer)
            return rows.index_select(0, index).unflatten(0, self.tokens.shape)
        if (by_head := buffer.transpose(1, 2)).is_contiguous():
            head = torch.arange(self.heads.start, self.heads.stop, device=buffer.device)
            index = (self.samples[..., None] * heads + head) * tokens + self.tokens[..., None]
            return by_head.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape)
        return buffer[self.samples, self.tokens, self.heads.start : self.heads.stop]

    def put(self, buffer: Tensor, values: Tensor) -> None:
        """The buffer must be contiguous."""
        rows, index = self._flattened(buffer)
        rows.index_copy_(0, index, values.flatten(0, 1))

    def add_to(self, buffer: Tensor, values: Tensor) -> None:
        """The buffer must be contiguous."""
        rows, index = self._flattened(buffer)
        rows.index_add_(0, index, values.flatten(0, 1).to(buffer.dtype))

    def _flattened(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        rows = buffer.flatten(0, 1)[:, self.heads.start : self.heads.stop]
        return rows, (self.samples * buffer.size(1) + self.tokens).flatten()

    def without_padding(self, tensor: Tensor) -> Tensor:
        """The real picks of a tensor that has a row for every pick, as a batch of one."""
        return (
            tensor if self.real is None else tensor.flatten(0, 1).index_select(0, self.real)[None]
        )

    @cached_property
    def unpadded(self) -> Picked:
        samples, tokens = map(
            self.without_padding, torch.broadcast_tensors(self.samples, self.tokens)
        )
        return Picked(samples, tokens, self.heads, self.distinct)

    def indices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.samples, self.tokens

    @cached_property
    def slots(self) -> Tensor:
        """For each picked row, flattened, the first pick of the same row."""
        ordered, order = ((self.samples << 40) + self.tokens).flatten().sort(stable=True)
        return torch.empty_like(order).scatter_(
            0, order, order[torch.searchsorted(ordered, ordered)]
        )


Selection = Sliced | Picked
