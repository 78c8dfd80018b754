"""One handshake for a step, which is a model's forward or the backward that follows it.

A step's first call asks, and so does its end. In between, a call that the script expects goes
ahead unasked. Any other sends nothing until the ranks have agreed on it.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Sequence

from seqweave import _torch
from seqweave.backends import hardware
from seqweave.comm.handshake import Handshake, Pad, announce_failure, two_threads
from seqweave.comm.host_channel import HostChannel
from seqweave.comm.script import Entry
from seqweave.comm.terms import Terms
from seqweave.errors import CommunicationError

_END_OF_FORWARD = Terms.of({"operation": "the end of a model's forward"})
_END_OF_BACKWARD = Terms.of({"operation": "the end of a model's backward"})
_DESERTED = Terms.of({"operation": "a call that another rank has not made"})


def open_forward(channel: HostChannel) -> None:
    if _torch.autograd.in_backward():  # a checkpoint's replay is part of that backward
        return
    _notice_failed_backward(channel)
    thread, other = threading.current_thread(), channel.step
    if isinstance(other, threading.Thread) and not other.is_alive():
        other = None
    if other not in (None, thread):
        raise two_threads(channel)
    begin_epoch(channel)
    channel.step, channel.after_model = thread, True
    channel.script.open()


def begin_epoch(channel: HostChannel) -> None:
    """Inside a request, only after a failure. So an error between two forwards is heard."""
    _check_attended(channel)
    if channel.epoch % 2 or not channel.requests:
        channel.epoch = (channel.epoch | 1) + 1


def _check_attended(channel: HostChannel) -> None:
    if channel.is_unattended:
        raise ValueError(
            "the other ranks are waiting inside seqweave.serve, and make no backward; call the "
            "model through the stand-in that it gave, or in a callback the pipeline that it gets"
        )


def close_forward(channel: HostChannel, pad: Pad) -> None:
    if not _torch.autograd.in_backward():
        _close(channel, _END_OF_FORWARD, pad)


def fail_forward(channel: HostChannel, error: BaseException, pad: Pad) -> None:
    channel.step = None
    channel.script.leave()
    with contextlib.suppress(CommunicationError):  # the caller raises its own error
        announce_failure(channel, error, pad)


def propose(
    channel: HostChannel, terms: Terms, error: Exception | None, numbers: Sequence[int], pad: Pad
) -> Handshake | None:
    """The call's handshake, or None if it may go ahead without one."""
    _check_attended(channel)
    _notice_failed_backward(channel)
    call = None if error or numbers or not _runs_step(channel) else channel.script.match(terms)
    # A call that is being captured sends nothing yet, so no peer may pad it.
    if call and not (call.rounds and hardware.is_capturing(call.rounds[0].device)):
        channel.agreed = call, terms
        return None
    channel.agreed = None
    handshake = Handshake(channel, terms, error, numbers, pad)
    if channel.step is None:
        if channel.after_model and _torch.autograd.in_backward():
            channel.step = weakref.ref(end := _EndOfBackward(channel, pad))
            channel.script.open()
            _torch.autograd.after_backward(end)
        else:
            channel.after_model &= terms.operation != "forward"  # attention with no model
            if not channel.script.unasked and not channel.script.expected():
                return handshake  # which the call's planning and packing may hide
    handshake.wait()
    if call := channel.script.hear(terms):
        channel.prepare_for_steps()
        channel.agreed = None if numbers else (call, None)
    return handshake


def expects(channel: HostChannel, calls: Sequence[Terms]) -> bool:
    return _runs_step(channel) and all(map(channel.script.match, calls, range(len(calls))))


def go_ahead(channel: HostChannel, calls: Sequence[Terms]) -> None:
    for terms in calls:
        channel.script.advance(terms)


def _runs_step(channel: HostChannel) -> bool:
    """Whether the caller is the one who runs the open step."""
    if channel.step is None or channel.asking is not None:
        return False
    return channel.step is threading.current_thread() or _torch.autograd.in_backward()


def begin_call(channel: HostChannel) -> Entry | None:
    """The script's entry for the call that was just proposed. The peers may now count on it."""
    (call, terms), channel.agreed = channel.agreed or (None, None), None
    if terms:
        channel.script.advance(terms)
    elif call is None and channel.script.unasked and channel.asking is None:
        raise RuntimeError("inside a step, each use of `communicating` needs its own `agree`")
    return call


def stop_if_deserted(channel: HostChannel, pad: Pad) -> None:
    """Raise now, and not at the end of the step, if the call may have received padding."""
    if channel.lookout and channel.lookout.deserted:
        Handshake(channel, _DESERTED, None, (), pad).wait()


def _close(channel: HostChannel, terms: Terms, pad: Pad) -> None:
    channel.check_alive()
    Handshake(channel, terms, None, (), pad).wait()
    channel.script.close()
    channel.step = None


class _EndOfBackward:
    """Only autograd's engine holds it, so it goes when that backward raises."""

    def __init__(self, channel: HostChannel, pad: Pad) -> None:
        self.channel, self.pad, self.is_last = channel, pad, False

    def __call__(self) -> None:
        step = self.channel.step
        if not self.is_last:  # callbacks that were queued later may communicate too
            self.is_last = True
            _torch.autograd.after_backward(self)
        elif isinstance(step, weakref.ref) and step() is self:
            _close(self.channel, _END_OF_BACKWARD, self.pad)


def _notice_failed_backward(channel: HostChannel) -> None:
    if isinstance(channel.step, weakref.ref) and channel.step() is None:
        channel.step = None
        channel.script.leave()
