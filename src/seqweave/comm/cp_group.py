"""The state behind a `ContextParallel`, as the custom ops see it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from seqweave.comm import steps
from seqweave.comm.handshake import Handshake, two_threads
from seqweave.comm.host_channel import HostChannel
from seqweave.comm.terms import Terms
from seqweave.comm.transport import Transport
from seqweave.config import ContextParallelConfig
from seqweave.schedule.clusters import CLUSTERS, Cluster, detected_cluster


@dataclass(eq=False)
class CPGroup:
    transport: Transport
    config: ContextParallelConfig | None
    check: bool
    cluster: Cluster | None = None
    plans: dict[Hashable, Any] = field(default_factory=dict, repr=False)  # of attention calls
    repeats: dict[Hashable, Any] = field(default_factory=dict, repr=False)  # eager calls' plans
    saving_memory: int = 0  # the models that have asked for that

    @property
    def rank(self) -> int:
        return self.transport.rank

    @property
    def size(self) -> int:
        return self.transport.size

    @property
    def calls(self) -> int:
        """The number of the latest call, which is the same on all ranks."""
        channel = self.transport.channel
        return channel.calls + channel.script.total if channel else 0

    @property
    def peers(self) -> HostChannel | None:
        """The channel, if calls are compared."""
        return self.transport.channel if self.check and not self.transport.graphed else None

    @property
    def step(self) -> int | None:
        """A number for the model's call that is under way, if calls are compared."""
        channel = self.peers
        return channel.epoch if channel and channel.step else None

    def terms(self, fields: Mapping[str, object], traffic: object = None) -> Terms:
        """The `fields` must decide the sizes of the call's messages, or else `traffic` must."""
        own: dict[str, object] = {"config": self.config, "cluster": self.cluster or "detected"}
        own |= {"save_memory": True} if self.saving_memory else {}
        return Terms.of({**fields, **own}, None if traffic is None else (traffic, own))

    def propose(
        self,
        fields: Mapping[str, object] | Terms,
        error: Exception | None,
        numbers: Sequence[int] = (),
    ) -> Handshake | None:
        """Begin a call. There is no handshake if none is needed, or there is no one to ask."""
        if channel := self.transport.channel:
            channel.check_alive()
            channel.caller = threading.get_ident()
        if (channel := self.peers) is None:
            if error:
                raise error
            return None
        terms = fields if isinstance(fields, Terms) else self.terms(fields)
        return steps.propose(channel, terms, error, numbers, self.transport.pad)

    def agree(
        self,
        fields: Mapping[str, object] | Terms,
        error: Exception | None,
        numbers: Sequence[int] = (),
    ) -> list[tuple[int, ...]]:
        """Raise on all ranks or on none; inside a step, by its end at the latest.

        Gives each rank's `numbers`, which may differ, or without `check` its own. A call that has
        numbers, or that is not followed by `communicating`, always waits for the other ranks.
        """
        handshake = self.propose(fields, error, numbers)
        return handshake.wait() if handshake else [tuple(numbers)]

    def open_forward(self) -> None:
        if channel := self.peers:
            steps.open_forward(channel)

    def close_forward(self) -> None:
        if channel := self.peers:
            steps.close_forward(channel, self.transport.pad)

    def fail_forward(self, error: BaseException) -> None:
        if channel := self.peers:
            steps.fail_forward(channel, error, self.transport.pad)

    @cached_property
    def hosts(self) -> tuple[int, ...]:
        """For each rank, the first rank on its host: as found, and cut further by `cluster`."""
        channel = self.transport.channel
        found = channel.hosts if channel else (0,) * self.size
        each = self.cluster.ranks_per_host if self.cluster else self.size
        firsts: dict[tuple[int, int], int] = {}
        return tuple(firsts.setdefault((host, r // each), r) for r, host in enumerate(found))

    def cluster_for(self, device: torch.device) -> Cluster:
        if self.cluster or device.type == "cpu":
            return self.cluster or CLUSTERS["cpu"]
        channel = self.transport.channel
        return channel.cluster if channel else CLUSTERS[detected_cluster()]

    @contextlib.contextmanager
    def communicating(
        self, operation: str, device: torch.device, handshake: Handshake | None = None
    ) -> Iterator[None]:
        """The peers count on this rank now, so they must learn if it fails.

        No tensor leaves before the `handshake` has passed.
        """
        transport, channel = self.transport, self.transport.channel
        if channel and not channel.lock.acquire(blocking=False):
            raise two_threads(channel)
        try:
            if channel and channel.caller != threading.get_ident():
                raise two_threads(channel)
            call = steps.begin_call(channel) if channel and self.peers else None
            transport.begin_call(device, handshake, call.rounds if call else None)
            yield
            if call and call.rounds is None:
                call.rounds = transport.rounds
            elif call and len(call.rounds or ()) != len(transport.rounds):
                raise RuntimeError(f"{operation} has fewer rounds than the same call had before")
        except BaseException as error:
            if channel and not (transport.graphed or (handshake and handshake.refused)):
                channel.abandon(f"{operation} raised {error!r}")
            raise
        finally:
            transport.end_call()
            if channel:
                channel.lock.release()
        if channel and call:
            steps.stop_if_deserted(channel, transport.pad)

    def expects(self, calls: Sequence[Terms]) -> bool:
        """Whether all of these calls may go ahead now with no handshake."""
        channel = self.peers
        return channel is None or steps.expects(channel, calls)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Calls inside go into a CUDA graph. They ask no one, and no peer counts on them."""
        if self.size > 1 and "cuda" in self.transport.staged:
            raise ValueError("transfers over gloo go through the host")
        self.transport.graphed = True
        try:
            yield
        finally:
            self.transport.graphed = False

    @contextlib.contextmanager
    def replaying(self, calls: Sequence[Terms]) -> Iterator[None]:
        """The block makes these calls, which the ranks expect, even if it runs no Python."""
        if channel := self.transport.channel:
            channel.check_alive()
        if peers := self.peers:
            steps.go_ahead(peers, calls)
        try:
            with self.capturing():
                yield
        except BaseException as error:
            if channel:
                channel.abandon(f"a CUDA graph raised {error!r}")
            raise


ALONE = CPGroup(Transport(None, (0,), 0), None, check=True)
