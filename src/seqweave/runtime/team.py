"""The state behind a `ContextParallel`, as the custom ops see it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from seqweave.planning import cost
from seqweave.planning.config import ContextParallelConfig
from seqweave.planning.plans import Problem
from seqweave.runtime.agreement import agree
from seqweave.runtime.transport import Transport


@dataclass(frozen=True, eq=False)
class Team:
    transport: Transport
    config: ContextParallelConfig | None
    check: bool

    @property
    def rank(self) -> int:
        return self.transport.rank

    @property
    def size(self) -> int:
        return self.transport.size

    @property
    def calls(self) -> int:
        """The number of the latest call, which is the same on all ranks."""
        return self.transport.link.calls if self.transport.link else 0

    def agree(
        self, fields: Mapping[str, object], error: Exception | None, lengths: Sequence[int] = (0, 0)
    ) -> list[tuple[int, ...]]:
        """Raise on all ranks or on none. Gives each rank's lengths, or without `check` its own."""
        link = self.transport.link
        if link:
            link.check_alive()
        if link and self.check:
            return agree(link, {**fields, "config": self.config}, error, lengths)
        if error:
            raise error
        return [tuple(lengths)]

    def strategy(
        self, problem: Problem, backward: bool, device: torch.device
    ) -> ContextParallelConfig:
        if self.config or not self.transport.link:
            return self.config or ContextParallelConfig()
        rates = cost.CPU if device.type == "cpu" else cost.ACCELERATOR
        return cost.cheapest(problem, backward, rates, self.transport.link.hosts)

    @contextlib.contextmanager
    def communicating(self, operation: str, device: torch.device) -> Iterator[None]:
        """Past the agreement the peers count on this rank, so they must learn if it fails."""
        try:
            self.transport.warm_up(device)
            yield
        except BaseException as error:
            if self.transport.link:
                self.transport.link.abandon(f"{operation} raised {error!r}")
            raise


ALONE = Team(Transport(None, (0,), 0), None, check=True)
