"""The one host collective that opens every call, so that all ranks go on, or all raise.

Each rank's message also holds an epoch, which counts models' forward passes. A rank that raised
and went on to its next batch is then not mistaken for one that is in step: the ranks that are
behind raise, and those that are ahead ask again.
"""

from __future__ import annotations

import hashlib
import json
import struct
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from seqweave.comm.host_channel import HostChannel
from seqweave.errors import CommunicationError, RankMismatchError

_SHOWN = 200  # characters of a value or of an error
_MESSAGE = struct.Struct(f"<16s?q8sqq{_SHOWN}s")


class _Message(NamedTuple):
    fingerprint: bytes
    valid: bool
    epoch: int
    thread: bytes
    query_length: int
    key_length: int
    failure: bytes  # the error that ended this rank's forward, if one did


class Handshake:
    """It is under way once made, so a rank can plan and pack before it waits.

    With no channel there is no one to ask.
    """

    def __init__(
        self,
        channel: HostChannel | None,
        fields: Mapping[str, object],
        error: Exception | None,
        lengths: Sequence[int],
    ) -> None:
        self.refused = False  # by all ranks together, so their channel is still good
        self._channel, self._fields, self._error = channel, fields, error
        self._lengths = [tuple(lengths)]
        if channel:
            self._doing = f"{fields['operation']}, comparing the ranks' arguments"
            fingerprint = _digest(repr(fields), 16)
            thread = _stream_of(threading.current_thread())
            self._own = fingerprint, error is None, channel.epoch, thread
            self._message = _MESSAGE.pack(*self._own, *lengths, b"")
            self._pending = _post(channel, self._doing, self._message)
        elif error:
            raise error

    def wait(self) -> list[tuple[int, ...]]:
        """Every rank's two lengths, if all ranks have the same fields and none has an error."""
        channel, self._channel = self._channel, None
        while channel:
            work, inbox = self._pending
            channel.wait(self._doing, [(work, None)])
            replies = list(_MESSAGE.iter_unpack(inbox))
            if {reply[:4] for reply in replies} != {self._own} or self._error:
                self.refused = True
                try:
                    settled = self._reconcile(channel, [_Message(*reply) for reply in replies])
                except BaseException:
                    channel.asking = None
                    raise
                if not settled:
                    self._pending = _post(channel, self._doing, self._message)
                    continue
            self.refused, self._lengths = False, [reply[4:6] for reply in replies]
            channel.asking = None
            break
        return self._lengths

    def _reconcile(self, channel: HostChannel, replies: list[_Message]) -> bool:
        """Raise, or say whether the call may go on. If not, some ranks have yet to catch up."""
        own = replies[channel.rank]
        for rank, reply in enumerate(replies):
            failure = reply.failure.rstrip(b"\0").decode(errors="ignore")
            if reply.epoch > own.epoch or (failure and reply.epoch == own.epoch):
                channel.epoch |= 1  # all ranks know, so this one need not announce it
                raise RankMismatchError(
                    f"rank {rank} raised {failure} in the model's forward"
                    if failure
                    else f"{self._fields['operation']}: rank {rank} has left this step, as after "
                    "an error of its own, and has begun a later call of a model"
                )
        if any(reply.epoch < own.epoch for reply in replies):
            return False
        if len({reply.thread for reply in replies}) > 1:
            # Harmless if each rank has one caller, as when only the first runs a web server.
            idle = set(map(_stream_of, threading.enumerate())) - {own.thread, _NO_STREAM}
            crossed = any(reply.thread in idle for reply in replies)
            if b"y" in channel.all_gather(self._doing, b"y" if crossed else b"n"):
                raise two_threads(channel)
        if any(reply[:2] != (own.fingerprint, True) for reply in replies):
            raise _refusal(channel, self._doing, self._fields, self._error) from self._error
        return True


def announce_failure(channel: HostChannel, error: BaseException) -> None:
    """Stand in for this rank at the peers' next handshake, without waiting for them."""
    if channel.epoch % 2 == 0 and not channel.failure:
        text = repr(error).encode(errors="replace")
        message = _MESSAGE.pack(b"", False, channel.epoch, b"", 0, 0, text)
        channel.notice, _ = _post(channel, "reporting an error", message)
        channel.asking = None
        channel.epoch += 1


def two_threads(channel: HostChannel) -> CommunicationError:
    """Their calls may pair up differently on each rank, and no later call could tell."""
    reason = (
        "two threads are making calls on one process group; give each thread a "
        "ContextParallel(group=torch.distributed.new_group()) of its own"
    )
    channel.abandon(reason)
    return CommunicationError(reason)


def _post(channel: HostChannel, doing: str, message: bytes) -> tuple[object, bytearray]:
    if not channel.lock.acquire(blocking=False):
        raise two_threads(channel)
    try:
        # gloo aborts the process if this meets the follow-up to another handshake, of another size.
        if channel.asking not in (None, thread := threading.get_ident()):
            raise two_threads(channel)
        channel.asking = thread
        if channel.notice is not None:
            notice, channel.notice = channel.notice, None
            channel.wait(doing, [(notice, None)])
        channel.calls += 1
        return channel.start_all_gather(message)
    finally:
        channel.lock.release()


def _digest(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=size).digest()


_NO_STREAM = bytes(8)


def _stream_of(thread: threading.Thread) -> bytes:
    """Threads that Python did not start, such as autograd's, have names that mean nothing."""
    name = thread.name
    return _NO_STREAM if name.startswith(("MainThread", "Dummy-")) else _digest(name, 8)


def _refusal(
    channel: HostChannel, doing: str, fields: Mapping[str, object], error: Exception | None
) -> ValueError:
    """Every rank has seen the same replies, so all of them are here to say what they know."""
    report = {name: _shortened(str(value)) for name, value in fields.items()}, error and str(error)
    reports, errors = zip(
        *map(json.loads, channel.all_gather_text(doing, json.dumps(report))), strict=True
    )
    names = dict.fromkeys(name for each in reports for name in each)
    if len({each["operation"] for each in reports}) > 1:
        names = {"operation": None}  # the ranks are out of step, so nothing else compares
    lines = []
    for name in names:
        values = _by_value(each.get(name) for each in reports)
        if len(values) > 1:
            lines.append(f"{name}: " + "; ".join(f"{v} on {who}" for v, who in values.items()))
    agreed = not lines and None not in errors
    if agreed and len(set(errors)) == 1:
        return ValueError(errors[0])
    lines += [f"invalid on {who}: {text}" for text, who in _by_value(errors).items()]
    if agreed:
        return ValueError("\n".join(lines))
    return RankMismatchError("the ranks' calls disagree\n  " + "\n  ".join(lines))


def _by_value(values: Iterable[str | None]) -> dict[str, str]:
    """Each value, and which ranks have it."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        if value is not None:
            ranks[value].append(str(rank))
    return {v: f"rank{'s' * (len(who) > 1)} {', '.join(who)}" for v, who in ranks.items()}


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN:
        return text
    return f"{text[:_SHOWN]}... (#{_digest(text, 4).hex()})"
