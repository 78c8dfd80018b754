"""Move tensors between ranks: one round, one buffer each way, at most one message to a peer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from seqweave.runtime.groups import carried_devices
from seqweave.runtime.links import DATA, Link, Work, link_for
from seqweave.runtime.record import Record, Transfer

_ALIGNMENT = 16  # bytes; kernels read received tensors where they lie


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Arrival = Callable[[], dict[int, list[Tensor]]]


class _Buffer:
    """Lists of tensors, laid end to end in one allocation."""

    def __init__(self, specs: Mapping[int, Sequence[Spec]], device: torch.device) -> None:
        self.specs = specs
        self.sizes = {peer: sum(map(_aligned, each)) for peer, each in specs.items()}
        self.bytes = torch.empty(sum(self.sizes.values()), dtype=torch.uint8, device=device)

    def messages(self) -> dict[int, Tensor]:
        parts = self.bytes.split_with_sizes(list(self.sizes.values())) if self.sizes else ()
        return dict(zip(self.sizes, parts, strict=True))

    def tensors(self) -> dict[int, list[Tensor]]:
        found: dict[int, list[Tensor]] = {peer: [] for peer in self.specs}
        offset = 0
        for peer, specs in self.specs.items():
            for spec in specs:
                raw = self.bytes.narrow(0, offset, spec.nbytes)
                found[peer].append(raw.view(spec.dtype).view(spec.shape))
                offset += _aligned(spec)
        return found


def _aligned(spec: Spec) -> int:
    return -(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT


class Transport:
    """Peers are context-parallel ranks; `members` gives each one's rank in the group."""

    def __init__(
        self, group: dist.ProcessGroup | None, members: tuple[int, ...], timeout: float
    ) -> None:
        self.group, self.members, self.size = group, members, len(members)
        self.rank = 0 if group is None else members.index(group.rank())
        self.records: list[Record] = []
        self.link: Link | None = None
        self._carried: set[str] = set()
        self._received: list[tuple[StorageWeakRef, int]] = []
        if group is not None and self.size > 1:
            self.link = link_for(group, members, timeout)
            self._carried = carried_devices(group)
        self._cold = set(self._carried)

    def warm_up(self, device: torch.device) -> None:
        """NCCL needs every rank in a group's first operation, but a round may leave some out."""
        if device.type in self._cold:
            self._cold.remove(device.type)
            dist.all_reduce(torch.zeros(1, dtype=torch.float32, device=device), group=self.group)

    def exchange(
        self,
        operation: str,
        contents: str,
        sends: Mapping[int, Sequence[Tensor]],
        receives: Mapping[int, Sequence[Spec]],
        device: torch.device,
        method: str = "p2p",
    ) -> Arrival:
        """Start a round. Call the result, always, to wait for it and get each peer's tensors.

        All ranks start their rounds in one order, and all take part unless the method is "p2p".
        "allgather" needs every rank to send one message, of one size, to all the others.
        """
        kept = {self.rank: list(sends[self.rank])} if self.rank in sends else {}
        sends = {peer: each for peer, each in sends.items() if peer != self.rank}
        receives = {peer: each for peer, each in receives.items() if peer != self.rank}
        link = self.link
        if link is None or (method == "p2p" and not sends and not receives):
            return lambda: kept
        direct = device.type in self._carried
        wire = device if direct else torch.device("cpu")
        # Collectives lay messages out by the rank that they know a peer by.
        order = (
            sorted(range(self.size), key=self.members.__getitem__) if direct else range(self.size)
        )

        # Peers that get the very same tensors share one copy, unless a collective forbids it.
        firsts: dict[object, int] = {}
        source = {
            peer: firsts.setdefault(peer if method == "alltoall" else tuple(map(id, each)), peer)
            for peer, each in sends.items()
        }
        packed = set(source.values())
        outbox = _Buffer({p: list(map(_spec, sends[p])) for p in order if p in packed}, wire)
        for peer, slots in outbox.tensors().items():
            for slot, tensor in zip(slots, sends[peer], strict=True):
                slot.copy_(tensor)
        arriving = dict(receives)
        if method == "allgather":
            arriving[self.rank] = next(iter(receives.values()))
        inbox = _Buffer({peer: arriving[peer] for peer in order if peer in arriving}, wire)

        if self.records:
            sent = sum(tensor.nbytes for each in sends.values() for tensor in each)
            received = sum(spec.nbytes for each in receives.values() for spec in each)
            self._note(Transfer(operation, contents, method, sent, received, self._held(inbox)))
        doing = f"{operation}, exchanging {contents}"
        if method == "p2p":
            messages = outbox.messages()
            outgoing = {peer: messages[first] for peer, first in source.items()}
            works = self._post(link, doing, direct, outgoing, inbox.messages())
        else:
            carrier = self.group if direct else link.gloo
            with link.waiting(doing, None):
                works = [(_collective(carrier, method, order, outbox, inbox), None)]

        def arrival() -> dict[int, list[Tensor]]:
            nonlocal outbox, inbox  # held until now, as the wire uses them, and no longer
            link.wait(doing, works)
            inbox.bytes = inbox.bytes.to(device)
            arrived = inbox.tensors() | kept
            works.clear()
            del outbox, inbox
            return arrived

        return arrival

    def _post(
        self,
        link: Link,
        doing: str,
        direct: bool,
        sends: dict[int, Tensor],
        receives: dict[int, Tensor],
    ) -> list[Work]:
        # A peer whose message is empty knows that too, and NCCL would hang on one side alone.
        sends, receives = (
            {p: m for p, m in each.items() if m.numel()} for each in (sends, receives)
        )
        if not direct:
            return link.post(doing, sends, receives, DATA)
        # One batch: on NCCL a lone send blocks the stream on which its receive would be posted.
        operations = [
            dist.P2POp(start, message, group=self.group, group_peer=self.members[peer])
            for start, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, message in messages.items()
        ]
        with link.waiting(doing, None):
            return (
                [(work, None) for work in dist.batch_isend_irecv(operations)] if operations else []
            )

    def _held(self, inbox: _Buffer) -> int:
        self._received = [(ref, size) for ref, size in self._received if not ref.expired()]
        self._received.append((StorageWeakRef(inbox.bytes.untyped_storage()), inbox.bytes.numel()))
        return sum(size for _, size in self._received)

    def _note(self, transfer: Transfer) -> None:
        for record in self.records if transfer.sent or transfer.received else ():
            record.transfers.append(transfer)


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype)


def _collective(
    carrier: Any, method: str, order: Sequence[int], outbox: _Buffer, inbox: _Buffer
) -> dist.Work:
    if method == "allgather":
        return carrier._allgather_base(inbox.bytes, outbox.bytes)
    incoming, outgoing = ([box.sizes.get(peer, 0) for peer in order] for box in (inbox, outbox))
    return carrier.alltoall_base(
        inbox.bytes, outbox.bytes, incoming, outgoing, dist.AllToAllOptions()
    )
