"""The host collective by which all ranks go on, or all raise.

It compares the call at hand, and those that the ranks have made without asking since the last one.
A rank that has made fewer of those pads the rest with zeros, so that no peer is left waiting.

Each rank's message also holds an epoch, which counts models' forward passes. A rank that raised
and went on to its next batch is then not mistaken for one that is in step: the ranks that are
behind raise, and those that are ahead ask again.
"""

from __future__ import annotations

import contextlib
import json
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from seqweave.comm import lookout
from seqweave.comm.host_channel import HostChannel
from seqweave.comm.script import Entry
from seqweave.comm.terms import Terms, digest
from seqweave.errors import CommunicationError, RankMismatchError

NUMBERS = 16  # the most integers of its own that a rank may pass to the others
_SHOWN = 200  # characters of a value or of an error
_MESSAGE = struct.Struct(f"<16s16s?q8sq{8 * NUMBERS}s{_SHOWN}s")

Pad = Callable[[Entry], None]


class _Message(NamedTuple):
    fingerprint: bytes
    history: bytes  # a fingerprint of the unasked calls
    valid: bool
    epoch: int
    thread: bytes
    unasked: int
    numbers: bytes
    failure: bytes  # the error that ended this rank's forward, if one did


class Handshake:
    """It is under way once made, so a rank can plan and pack before it waits."""

    def __init__(
        self,
        channel: HostChannel,
        terms: Terms,
        error: Exception | None,
        numbers: Sequence[int],
        pad: Pad,
    ) -> None:
        if len(numbers) > NUMBERS:
            raise ValueError(f"a handshake carries at most {NUMBERS} integers, got {len(numbers)}")
        self.refused = False  # by all ranks together, so their channel is still good
        self._channel, self._terms, self._error, self._pad = channel, terms, error, pad
        self._doing = f"{terms.operation}, comparing the ranks' arguments"
        self._format, self._own_numbers = struct.Struct(f"<{len(numbers)}q"), numbers
        self._numbers: list[tuple[int, ...]] | None = None
        await_notice(channel, self._doing)
        self._ask()

    def _ask(self) -> None:
        channel, unasked = self._channel, len(self._channel.script.unasked)
        self._own = _Message(
            digest(repr(self._terms.identity)),
            channel.script.history(),
            self._error is None,
            channel.epoch,
            _stream_of(threading.current_thread()),
            unasked,
            self._format.pack(*self._own_numbers),
            b"",
        )
        self._pending = _post(channel, self._own)

    def wait(self) -> list[tuple[int, ...]]:
        """Every rank's numbers, if all ranks have made the same calls and none has an error."""
        channel = self._channel
        while self._numbers is None:
            replies = _replies(channel, self._doing, *self._pending, self._pad)
            if len(unasked := channel.script.end_stretch()) != self._own.unasked:
                raise two_threads(channel)
            if {reply[:5] for reply in replies} != {self._own[:5]} or self._error:
                self.refused = True
                try:
                    settled = self._reconcile(replies, unasked)
                except BaseException:
                    channel.script.leave()
                    channel.script.forget_step()
                    channel.asking = channel.step = None
                    raise
                if not settled:
                    channel.script.forget_step()
                    self._ask()
                    continue
            self.refused, channel.asking = False, None
            self._numbers = [self._format.unpack_from(reply.numbers) for reply in replies]
        return self._numbers

    def _reconcile(self, replies: list[_Message], unasked: list[Terms]) -> bool:
        """Raise, or say whether the call may go on. If not, some ranks have yet to catch up."""
        channel, own = self._channel, self._own
        for rank, reply in enumerate(replies):
            failure = reply.failure.rstrip(b"\0").decode(errors="ignore")
            if reply.epoch > own.epoch or (failure and reply.epoch == own.epoch):
                channel.epoch |= 1  # all ranks know, so this one need not announce it
                raise RankMismatchError(
                    f"rank {rank} raised {failure} in its call of the model"
                    if failure
                    else f"{self._terms.operation}: rank {rank} has left this step, as after "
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
        if any(reply[:3] != (*own[:2], True) for reply in replies):
            terms, error = self._terms, self._error
            if any(reply.history != own.history for reply in replies):
                at = _first_difference(channel, self._doing, [*unasked, terms])
                terms, error = (unasked[at], None) if at < len(unasked) else (terms, error)
            raise _refusal(channel, self._doing, terms, error) from self._error
        return True


def announce_failure(channel: HostChannel, error: BaseException, pad: Pad) -> None:
    """Stand in for this rank at the peers' next handshake, without waiting for them."""
    if channel.epoch % 2 or channel.failure:
        return
    doing, text = "reporting an error", repr(error).encode(errors="replace")
    await_notice(channel, doing)
    message = _Message(b"", b"", False, channel.epoch, b"", len(channel.script.unasked), b"", text)
    channel.notice, inbox = _post(channel, message)
    channel.asking = None
    channel.epoch += 1

    def serve(work: Any) -> None:
        with contextlib.suppress(CommunicationError):  # the channel keeps it for the next call
            _replies(channel, doing, work, inbox, pad)

    if channel.script.expected():
        channel.padding = threading.Thread(target=serve, args=[channel.notice], daemon=True)
        channel.padding.start()


def await_notice(channel: HostChannel, doing: str) -> None:
    """Let the peers catch up with this rank's last failure."""
    if channel.notice is not None:
        if channel.padding:
            channel.padding.join()
        notice, channel.notice, channel.padding = channel.notice, None, None
        channel.check_alive()
        channel.wait(doing, [(notice, None)])
        channel.script.end_stretch()
        channel.script.forget_step()


def two_threads(channel: HostChannel) -> CommunicationError:
    """Their calls may pair up differently on each rank, and no later call could tell."""
    reason = (
        "two threads are making calls on one process group; give each thread a "
        "ContextParallel(group=torch.distributed.new_group()) of its own"
    )
    channel.abandon(reason)
    return CommunicationError(reason)


def _post(channel: HostChannel, message: _Message) -> tuple[Any, bytearray]:
    if not channel.lock.acquire(blocking=False):
        raise two_threads(channel)
    try:
        # gloo aborts the process if this meets the follow-up to another handshake, of another size.
        if channel.asking not in (None, thread := threading.get_ident()):
            raise two_threads(channel)
        channel.asking = thread
        channel.calls += 1
        return channel.start_all_gather(_MESSAGE.pack(*message))
    finally:
        channel.lock.release()


def _replies(
    channel: HostChannel, doing: str, work: Any, inbox: bytearray, pad: Pad
) -> list[_Message]:
    """Wait for all ranks, and meanwhile pad the calls that some have begun without this one."""
    script, watch = channel.script, channel.lookout

    def catch_up(calls: int) -> None:
        try:
            while script.passed < calls:
                pad(script.advance())
        except BaseException as error:
            channel.abandon(f"{doing} raised {error!r}")
            raise

    if watch and script.expected():
        watch.asking = True
        while not work.is_completed():
            catch_up(watch.furthest)
            with contextlib.suppress(RuntimeError):  # on a collective, this timeout ends nothing
                work.wait(timedelta(seconds=lookout.TICK))
        watch.asking = False
    channel.wait(doing, [(work, None)])
    replies = list(map(_Message._make, _MESSAGE.iter_unpack(inbox)))
    catch_up(max(reply.unasked for reply in replies))
    return replies


_NO_STREAM = bytes(8)


def _stream_of(thread: threading.Thread) -> bytes:
    """Threads that Python did not start, such as autograd's, have names that mean nothing."""
    name = thread.name
    return _NO_STREAM if name.startswith(("MainThread", "Dummy-")) else digest(name, 8)


def _first_difference(channel: HostChannel, doing: str, calls: list[Terms]) -> int:
    own = " ".join(digest(repr(each.identity), 8).hex() for each in calls)
    rows = list(zip(*map(str.split, channel.all_gather_text(doing, own)), strict=False))
    return next((at for at, row in enumerate(rows) if len(set(row)) > 1), len(rows) - 1)


def _refusal(channel: HostChannel, doing: str, terms: Terms, error: Exception | None) -> ValueError:
    """Every rank has seen the same replies, so all of them are here to say what they know."""
    shown = {name: _shortened(str(value)) for name, value in terms.fields.items()}
    report = json.dumps([shown, error and str(error)])
    reports, errors = zip(*map(json.loads, channel.all_gather_text(doing, report)), strict=True)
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
    lines = lines or [f"{terms.operation} is part of a model's step on some ranks only"]
    channel.mismatch = "the ranks' calls disagree\n  " + "\n  ".join(lines)
    return RankMismatchError(channel.mismatch)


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
    return f"{text[:_SHOWN]}... (#{digest(text, 4).hex()})"
