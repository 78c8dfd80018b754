"""Record what would stall a GPU's host: waits for the device, and copies to it.

with events.recording() as seen:              # or events.between(first_block, last_block)
    model(inputs)
assert not seen.waits and not seen.pageable_copies, seen
"""

import contextlib
import ctypes
import sys
import threading
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

WAIT, PAGEABLE_COPY, PINNED_COPY = "wait", "copy from pageable memory", "copy from pinned memory"
_PLUMBING = str(Path(torch.__file__).parent), contextlib.__file__
_SIMULATOR = tuple(str(Path(__file__).with_name(f"{n}.py")) for n in ("events", "operators"))
_recordings = []
_thread = threading.local()


class Event(NamedTuple):
    kind: str
    cause: str
    line: str


class Recording(list):
    @property
    def waits(self):
        return [each for each in self if each.kind == WAIT]

    @property
    def pageable_copies(self):
        return [each for each in self if each.kind == PAGEABLE_COPY]

    @property
    def copies(self):
        """To the device, from any memory."""
        return [each for each in self if each.kind != WAIT]

    def __repr__(self):
        counts = Counter(self).most_common()
        return (
            "".join(f"\n{n:4} x {e.kind} ({e.cause}) at {e.line}" for e, n in counts) or "nothing"
        )


@contextlib.contextmanager
def recording():
    """Yields the events of all threads, so those of backward too."""
    seen, listener = Recording(), ctypes.c_void_p.in_dll(ctypes.CDLL(None), "sim_on_wait")
    outer, listener.value = listener.value, ctypes.cast(_synchronized, ctypes.c_void_p).value
    _recordings.append(seen)
    try:
        yield seen
    finally:
        _recordings.pop()
        listener.value = outer


@contextlib.contextmanager
def between(first, last):
    """Yields, filled at the end, the events from each start of one module to the end of another."""
    seen, starts, stops = Recording(), [], []
    with (
        recording() as everything,
        first.register_forward_pre_hook(lambda *_: starts.append(len(everything))),
        last.register_forward_hook(lambda *_: stops.append(len(everything))),
    ):
        yield seen
    assert starts, "the first module was not called"
    for start, stop in zip(starts, stops, strict=True):
        seen += everything[start:stop]


@contextlib.contextmanager
def unrecorded():
    """For what the simulator does itself, in a kernel's place."""
    outer, _thread.muted = getattr(_thread, "muted", False), True
    try:
        yield
    finally:
        _thread.muted = outer


def wait(cause):
    """Also does what `torch.cuda.set_sync_debug_mode` asks, as the real operation would."""
    if getattr(_thread, "muted", False):
        return
    note(WAIT, cause)
    message, mode = "called a synchronizing CUDA operation", torch.cuda.get_sync_debug_mode()
    if mode == 2:
        raise RuntimeError(message)
    if mode == 1:
        warnings.warn(f"{message} at {_caller()}", stacklevel=1)


def note(kind, cause):
    if _recordings and not getattr(_thread, "muted", False):
        event = Event(kind, cause, _caller())
        for each in _recordings:
            each.append(event)


@ctypes.CFUNCTYPE(None)
def _synchronized():
    note(WAIT, "synchronize")


def _caller():
    """The innermost two lines outside torch and the simulator."""
    frame, lines = sys._getframe(), []
    while frame and len(lines) < 2:
        if not frame.f_code.co_filename.startswith(_PLUMBING + _SIMULATOR):
            lines.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines) or "torch"
