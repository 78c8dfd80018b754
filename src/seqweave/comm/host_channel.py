"""A group's private connections on the host, and what becomes of them when a rank fails."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqweave import _torch
from seqweave.comm import shutdown
from seqweave.comm.lookout import Lookout
from seqweave.comm.script import Script
from seqweave.errors import CommunicationError
from seqweave.schedule.clusters import CLUSTERS, detected_cluster

_DATA, _NEVER_SENT = range(2)  # gloo tags
_ROLL_CALL = 1.0  # seconds for which a rank that has lost a peer listens to the others

# A transfer under way, and the one peer that it waits for, if known.
Work = tuple[Any, int | None]


class HostChannel:
    """A private gloo group for host traffic, whose own timeout bounds every wait.

    A wait with a timeout on the caller's group would raise too, but the process would then hang
    when it exits.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.store: Any = store
        self.rank, self.size, self.timeout = rank, size, timeout
        self.calls = 0  # handshakes so far, the same on all ranks
        self.epoch = 0  # even inside a model's forward and after it, odd once that has failed
        self.requests = 0  # that are open; all the forwards inside one share an epoch
        self.is_unattended = False  # the peers wait for a request, and would hear no call
        self.has_devices = False  # each rank has selected its own
        self.notice: Any = None  # the handshake that tells of that failure, until it is awaited
        self.padding: threading.Thread | None = None  # it serves the peers until they get there
        self.script = Script()
        self.lookout: Lookout | None = None
        self.step: Any = None  # who runs the open step: a thread, or a backward's weak reference
        self.agreed: Any = None  # the call that may now communicate, and its terms if unasked
        self.after_model = False  # a backward that begins now belongs to a model's call
        self.lock = threading.RLock()  # held by the thread whose transfers are under way
        self.caller = 0  # the thread that began the latest call
        self.asking: int | None = None  # the thread whose handshake is not yet settled
        self.failure: str | None = None
        self.mismatch = ""  # the latest since a model was called
        self.gloo: Any = None  # for tensors
        self.control: Any = None  # for handshakes; the same, until the first step
        self.device_channels: dict[tuple[str, ...], Any] = {}  # by all the ranks' devices
        self.gloo = self.control = self._connect(store)
        shutdown.holders.add(self)
        greetings = self.all_gather_text(
            "connecting", f"{detected_cluster()} {socket.gethostname()}"
        )
        clusters, names = zip(*(each.split(" ", 1) for each in greetings), strict=True)
        self.cluster = CLUSTERS[clusters[0]]  # one for all, or their schedules would differ
        self.hosts = tuple(names.index(name) for name in names)  # each host's first rank

    def _connect(self, store: dist.Store) -> Any:
        timeout = timedelta(seconds=self.timeout)
        try:
            with _patient_threads():
                return dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        except RuntimeError as error:
            raise self.lost("connecting") from error

    def prepare_for_steps(self) -> None:
        """All ranks call this together. In a step, one may ask while another sends tensors, and
        gloo pairs a group's collectives by their order alone.
        """
        if self.lookout is None:
            self.control = self._connect(dist.PrefixStore("control", self.store))
            probe = partial(HostChannel._probe, weakref.proxy(self))
            self.lookout = Lookout(self.store, self.rank, self.size, self.script, probe)
            weakref.finalize(self, self.lookout.stopped.set)

    def _probe(self) -> None:
        """gloo refuses a receive from a peer whose connection has closed."""
        control = self.control
        for peer in set(range(self.size)) - {self.rank} if control and self.device_channels else ():
            try:
                control.recv([_bytes(1)], peer, _NEVER_SENT)
            except RuntimeError:
                self.lost("waiting for the device", peer)
                return

    def release(self) -> None:
        if error := shutdown.uncaught_error():
            self.abandon(f"it exited with {error!r}")
        elif self.notice is not None and not self.notice.is_completed():
            self.abandon("it exited after an error")  # or gloo would wait for the peers
        self.failure = self.failure or "the process is exiting"
        if self.lookout:
            self.lookout.stopped.set()
            self.lookout.thread.join(_ROLL_CALL)
        if self.padding:
            self.padding.join(_ROLL_CALL)
        self.gloo = self.control = self.notice = None
        self._close_devices(failed=False)

    def check_alive(self) -> None:
        if self.failure:
            raise CommunicationError(
                f"this ContextParallel failed earlier and takes no more calls: {self.failure}"
            )

    def lost(self, operation: str, peer: int | None = None) -> CommunicationError:
        """Give the channel up after an error of its transport."""
        if self.failure is None:
            self.failure = f"{operation}: rank {self.rank} lost a peer"
            self._close()
            self.failure = f"{operation}: rank {self.rank} lost {self._whom(peer)}"
        return CommunicationError(self.failure)

    def abandon(self, reason: str) -> None:
        """Close the connections, so that the peers fail now and not at their timeout."""
        if self.failure is None:
            self.failure = reason
            _within(_ROLL_CALL, lambda: self._sign(reason))
            self._close()

    def _close(self) -> None:
        # gloo closes every connection when one wait times out, and has no other way to do so.
        for gloo in {self.gloo, self.control} - {None}:
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    gloo.recv([_bytes(1)], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))
        if self.lookout:
            self.lookout.stopped.set()
        self._close_devices(failed=True)

    def _close_devices(self, failed: bool) -> None:
        while self.device_channels:
            self.device_channels.popitem()[1].close(failed)

    def _sign(self, reason: str | None) -> None:
        self.store.append("gone", json.dumps([self.rank, reason]) + "\n")

    def _whom(self, peer: int | None) -> str:
        """A failed collective names no rank, so those that are left sign in at the store."""
        signed: dict[int, str | None] = {}

        def roll_call() -> None:
            self._sign(None)
            deadline = time.monotonic() + _ROLL_CALL
            while not any(signed.values()) and time.monotonic() < deadline:
                time.sleep(_ROLL_CALL / 20)
                signed.update(map(json.loads, self.store.get("gone").splitlines()))

        _within(2 * _ROLL_CALL, roll_call)
        for rank, reason in list(signed.items()):
            if reason:
                return f"rank {rank}, which gave up: {reason}"
        silent = [rank for rank in range(self.size) if signed and rank not in signed]
        if peer is not None and (peer in silent or not silent):
            silent = [peer]
        return (
            f"{' and '.join(f'rank {rank}' for rank in silent[:8]) or 'another rank'}, which died, "
            f"failed, skipped this call, or did not answer within the timeout of {self.timeout:g} s"
        )

    def post(
        self, operation: str, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> list[Work]:
        works: list[Work] = []
        try:
            # gloo announces a receive on the socket that carries the sends, so receives go first.
            for peer, buffer in receives.items():
                works.append((self.gloo.recv([buffer], peer, _DATA), peer))
            for peer, buffer in sends.items():
                works.append((self.gloo.send([buffer], peer, _DATA), peer))
        except RuntimeError as error:
            raise self.lost(operation, peer) from error
        if sys.platform == "linux":
            os.sched_yield()  # the socket thread does not preempt, and may have a send to start
        return works

    def wait(self, operation: str, works: Sequence[Work]) -> None:
        for work, peer in works:
            try:
                work.wait()
            except RuntimeError as error:
                raise self.lost(operation, peer) from error

    def start_all_gather(self, message: bytes) -> tuple[Any, bytearray]:
        """The collective, and where it puts the ranks' messages, which have one length."""
        inbox = bytearray(self.size * len(message))
        boxes = (torch.frombuffer(box, dtype=torch.uint8) for box in (inbox, bytearray(message)))
        return _torch.distributed.all_gather_into(self.control, *boxes), inbox

    def all_gather(self, operation: str, message: bytes) -> list[bytes]:
        work, inbox = self.start_all_gather(message)
        self.wait(operation, [(work, None)])
        return [bytes(inbox[at : at + len(message)]) for at in range(0, len(inbox), len(message))]

    def all_gather_text(self, operation: str, text: str) -> list[str]:
        message = json.dumps(text).encode()  # which a reader may find padded with spaces
        longest = max(map(int, self.all_gather(operation, b"%20d" % len(message))))
        return list(map(json.loads, self.all_gather(operation, message.ljust(longest))))


def _within(seconds: float, errand: Callable[[], None]) -> None:
    """The store may have died with a rank, or lie behind a link that is cut."""

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            errand()

    thread = threading.Thread(target=attempt, daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is exiting
        thread.start()
        thread.join(seconds)


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads started inside inherit Linux's batch policy: on waking, they preempt no one.

    gloo's socket thread would otherwise take the core from a caller in the middle of a send, and
    then spin on the lock that this caller holds, for a whole time slice.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


_Key = tuple[tuple[int, ...], float]
_channels: weakref.WeakKeyDictionary[
    dist.ProcessGroup, tuple[dict[_Key, HostChannel], Counter[_Key]]
]
_channels = weakref.WeakKeyDictionary()


def channel_for(group: dist.ProcessGroup, members: tuple[int, ...], timeout: float) -> HostChannel:
    """The channel among `members`, which are ranks of the group. A failed one is built anew."""
    channels, generations = _channels.setdefault(group, ({}, Counter()))
    key = members, timeout
    if key not in channels or channels[key].failure:
        generations[key] += 1
        prefix = f"seqweave/{hash(members)}/{timeout}/{generations[key]}"
        store = dist.PrefixStore(prefix, group.get_group_store())
        channels[key] = HostChannel(store, members.index(group.rank()), len(members), timeout)
    return channels[key]
