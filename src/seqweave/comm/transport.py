"""Move bytes between ranks: one round, one buffer each way, at most one message to a peer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from seqweave import _torch
from seqweave.backends import hardware
from seqweave.comm import shutdown
from seqweave.comm.buffers import BufferPool
from seqweave.comm.device_channel import DeviceChannel, backends_of, open_device_channel
from seqweave.comm.handshake import Handshake
from seqweave.comm.host_channel import HostChannel, Work, channel_for
from seqweave.comm.record import Record, Transfer
from seqweave.comm.script import Entry

ALIGNMENT = 16  # bytes; kernels read received tensors where they lie


class Messages(NamedTuple):
    """Where each peer's bytes lie in a round's two buffers. None is empty: NCCL would hang.

    All ranks start their rounds in one order, and all take part unless the method is "p2p".
    "alltoall" needs both buffers in order of rank, with no gaps. "allgather" sends the whole
    outbox to every rank. A message from the rank to itself is copied.
    """

    method: str
    sends: dict[int, slice]
    receives: dict[int, slice]
    sent: int  # bytes of tensors that leave the rank, without padding
    received: int
    splits: tuple[list[int], list[int]] = ([], [])  # for "alltoall": from and to each rank


class _Round(NamedTuple):
    messages: Messages
    outbox: int  # bytes
    inbox: int
    device: torch.device


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Transport:
    """Peers are context-parallel ranks; `members` gives each one's rank in the group."""

    def __init__(
        self, group: dist.ProcessGroup | None, members: tuple[int, ...], timeout: float
    ) -> None:
        self.group, self.members, self.size = group, members, len(members)
        self.rank = 0 if group is None else members.index(group.rank())
        self.records: list[Record] = []
        self.buffers = BufferPool()
        self.channel: HostChannel | None = None
        self.handshake: Handshake | None = None  # the latest call's, until it has passed
        self.rounds: list[_Round] = []  # those that the latest call has started
        self.promised: list[_Round] | None = None  # those that the peers expect, if it did not ask
        self.fake = False  # the group only pretends to have other ranks
        self.graphed = False  # calls belong to a CUDA graph, whose owner answers to the peers
        self.staged: set[str] = set()  # the types of device whose tensors have gone over gloo
        self._unopened: set[str] = set()
        self._direct: dict[str, DeviceChannel] = {}
        self._recorded_streams = False
        if group is not None and self.size > 1:
            self.fake = set(backends_of(group).values()) == {"fake"}
            self.channel = None if self.fake else channel_for(group, members, timeout)
            self._unopened = carried_devices(group)
        shutdown.holders.add(self)

    def release(self) -> None:
        self.group, self._direct = None, {}  # the channel refuses any later call

    def begin_call(
        self, device: torch.device, handshake: Handshake | None, promised: list[Any] | None = None
    ) -> None:
        self.handshake, self._recorded_streams = handshake, False
        self.rounds, self.promised = [], promised
        if device.type in self._unopened and self.group is not None:
            self.await_handshake()
            opened = open_device_channel(self.group, self.members, self.channel, device)
            self._direct[device.type] = opened
            self._unopened.remove(device.type)
        if device.type in self._direct and (used := self._direct[device.type].device) != device:
            raise ValueError(f"this ContextParallel works on {used}, but got a tensor on {device}")
        if device.type in self._direct and hardware.is_capturing(device):
            self._direct[device.type].captured = True

    def end_call(self) -> None:
        self.buffers.end_call(keep=self._recorded_streams and not self.graphed)

    def pad(self, call: Entry) -> None:
        """Make a call's rounds with zeros, for peers that have begun it."""
        for messages, outbox, inbox, device in call.rounds or ():
            self.begin_call(device, None)
            zeros = partial(torch.zeros, dtype=torch.uint8, device=device)
            self.start("padding", "zeros", messages, zeros(outbox), zeros(inbox))()

    def await_handshake(self) -> None:
        if handshake := self.handshake:
            self.handshake = None
            handshake.wait()

    def start(
        self,
        operation: str,
        contents: str,
        messages: Messages,
        outbox: Tensor,
        inbox: Tensor,
        held: int = 0,
    ) -> Callable[[], None]:
        """Start a round between two byte buffers. Always call the result, which waits for it.

        `held` is for the record: the bytes of earlier rounds' inboxes that are still in use.
        """
        method, _, _, sent, received, splits = messages
        self.await_handshake()  # as late as can be, so that packing hides it
        if self.channel:
            at = len(self.rounds)
            self.rounds.append(_Round(messages, outbox.numel(), inbox.numel(), inbox.device))
            if self.promised is not None and self.promised[at : at + 1] != self.rounds[at:]:
                raise RuntimeError(f"{operation} has other messages than the same call had before")
        for record in self.records if sent or received else ():
            transfer = Transfer(operation, contents, method, sent, received, held + inbox.numel())
            record.transfers.append(transfer)
        channel, direct = self.channel, self._direct.get(inbox.device.type)
        # gloo sends only host memory.
        staged = self.size > 1 and not direct and inbox.device.type != "cpu"
        source, target = outbox, inbox
        if staged:
            self.staged.add(inbox.device.type)
            source, target = outbox.cpu(), torch.empty_like(inbox, device="cpu")
        doing, works = f"{operation}, exchanging {contents}", list[Work]()
        try:
            if method == "p2p" or (direct and not direct.in_order):
                works = self._post(doing, direct, messages, source, target)
            else:
                group: Any = direct.group if direct else channel and channel.gloo
                if method == "allgather":
                    works = [(_torch.distributed.all_gather_into(group, target, source), None)]
                else:
                    options = dist.AllToAllOptions()
                    works = [(group.alltoall_base(target, source, *splits, options), None)]
        except RuntimeError as error:
            if channel is None or self.graphed:
                raise
            raise channel.lost(doing) from error

        def wait() -> None:
            nonlocal source  # held until now, as the wire reads it, and no longer
            if channel:
                channel.wait(doing, works)
            if staged:
                inbox.copy_(target)
            del source, works[:]

        return wait

    def _post(
        self,
        doing: str,
        direct: DeviceChannel | None,
        messages: Messages,
        outbox: Tensor,
        inbox: Tensor,
    ) -> list[Work]:
        sends = {peer: outbox[part] for peer, part in messages.sends.items()}
        receives = {peer: inbox[part] for peer, part in messages.receives.items()}
        own, place = sends.pop(self.rank, None), receives.pop(self.rank, None)
        if own is not None and place is not None:
            place.copy_(own)
        if not sends and not receives:
            return []
        if direct:
            self._recorded_streams = True
            return direct.post(sends, receives)
        assert self.channel is not None
        return self.channel.post(doing, sends, receives)

    def exchange(
        self,
        operation: str,
        contents: str,
        sends: Mapping[int, Sequence[Tensor]],
        receives: Mapping[int, Sequence[TensorSpec]],
        device: torch.device,
    ) -> Callable[[], dict[int, list[Tensor]]]:
        """Start a round of any tensors. Always call the result, which gives each peer's tensors."""
        sends, receives = dict(sends), dict(receives)
        kept = {self.rank: list(sends.pop(self.rank))} if self.rank in sends else {}
        receives.pop(self.rank, None)
        # Peers that get the very same tensors share one copy.
        names = {peer: tuple(map(id, tensors)) for peer, tensors in sends.items()}
        distinct = {names[peer]: tensors for peer, tensors in sends.items()}
        outbox, leaving, slots = _packet(distinct, device)
        for name, tensors in distinct.items():
            for slot, tensor in zip(slots[name], tensors, strict=True):
                slot.copy_(tensor)
        inbox, arriving, arrived = _packet(receives, device)
        messages = Messages(
            "p2p",
            {peer: leaving[name] for peer, name in names.items() if name in leaving},
            arriving,
            sum(tensor.nbytes for each in sends.values() for tensor in each),
            sum(spec.nbytes for each in receives.values() for spec in each),
        )
        wait = self.start(operation, contents, messages, outbox, inbox)

        def arrival() -> dict[int, list[Tensor]]:
            wait()
            return arrived | kept

        return arrival


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def carried_devices(group: dist.ProcessGroup) -> set[str]:
    """The device types whose tensors the group moves itself; the host's go over our own gloo."""
    backends = backends_of(group).items()
    return {d for d, backend in backends if backend == "fake" or (d != "cpu" and backend != "gloo")}


def _packet(
    messages: Mapping[Any, Sequence[Tensor | TensorSpec]], device: torch.device
) -> tuple[Tensor, dict[Any, slice], dict[Any, list[Tensor]]]:
    """One buffer for the messages, the bytes of each that is not empty, and their tensors."""
    size = sum(aligned(tensor.nbytes) for each in messages.values() for tensor in each)
    buffer = torch.empty(size, dtype=torch.uint8, device=device)
    views: dict[Any, list[Tensor]] = {}
    parts, end = {}, 0
    for name, tensors in messages.items():
        start, views[name] = end, []
        for tensor in tensors:
            typed = buffer[end : end + tensor.nbytes].view(tensor.dtype)
            views[name].append(typed.view(tensor.shape))
            end += aligned(tensor.nbytes)
        if end > start:
            parts[name] = slice(start, end)
    return buffer, parts, views
