"""The rows of a [batch, tokens, heads, size] buffer that one kernel call reads or adds to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sliced:
    """A view."""

    samples: range
    tokens: range
    heads: range

    def take(self, buffer: Tensor) -> Tensor:
        for dim, part in enumerate((self.samples, self.tokens, self.heads)):
            if len(part) != buffer.size(dim):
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
    """A copy, gathered by 2-D indices. A row may be picked more than once."""

    samples: Tensor
    tokens: Tensor
    heads: range

    def take(self, buffer: Tensor) -> Tensor:
        return buffer[self.samples, self.tokens, self.heads.start : self.heads.stop]

    def put(self, buffer: Tensor, values: Tensor) -> None:
        buffer[self.samples, self.tokens, self.heads.start : self.heads.stop] = values

    def add_to(self, buffer: Tensor, values: Tensor) -> None:
        """The buffer must be contiguous."""
        rows = buffer.flatten(0, 1)[:, self.heads.start : self.heads.stop]
        index = (self.samples * buffer.size(1) + self.tokens).flatten()
        rows.index_add_(0, index, values.flatten(0, 1).to(buffer.dtype))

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
