"""Find out, through the store, that a rank asks while others have gone ahead without it.

Those others may be blocked on a transfer or on their device, so a thread speaks for each rank.
It is silent while its rank makes progress. It also finds a peer that is lost, which a device
would wait for until the process group's own timeout.
"""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable
from typing import Any

from seqweave.comm.script import Script

TICK = 0.1  # seconds
_PROBE_TICKS = 10


class Lookout:
    def __init__(
        self, store: Any, rank: int, size: int, script: Script, probe: Callable[[], None]
    ) -> None:
        self.asking = False  # this rank has left the script, and waits at a handshake
        self._store, self._script, self._probe = store, script, probe
        self._keys = [f"progress {peer}" for peer in range(size)]
        self._own = self._keys[rank]
        self._furthest, self._left = (-1, 0), -1  # each with the stretch for which it holds
        store.multi_set([self._own, "asking"], ["[-1, 0, false]", "-1"])
        self.stopped = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="seqweave lookout", daemon=True)
        self.thread.start()

    @property
    def furthest(self) -> int:
        """The most calls that a rank is known to have begun in this stretch."""
        stretch, calls = self._furthest
        return calls if stretch == self._script.stretch else 0

    @property
    def deserted(self) -> bool:
        """Whether a peer has not made a call that this rank has begun."""
        return self._left == self._script.stretch

    def _watch(self) -> None:
        before, stalled = None, 0
        while not self.stopped.wait(TICK):
            now = self._script.stretch, len(self._script.unasked), self.asking
            stalled = stalled + 1 if now == before and any(now[1:]) else 0
            if stalled % _PROBE_TICKS == _PROBE_TICKS - 1 and not self.asking:
                with contextlib.suppress(ReferenceError):  # the channel has just gone
                    self._probe()
            if stalled:
                with contextlib.suppress(RuntimeError):  # the store may have died with a rank
                    self._compare(*now)
            before = now

    def _compare(self, stretch: int, calls: int, asking: bool) -> None:
        store, own = self._store, json.dumps([stretch, calls, asking])
        if asking:
            store.multi_set([self._own, "asking"], [own, str(stretch)])
        elif int(store.get("asking")) != stretch:
            return
        ranks = [
            each for each in map(json.loads, store.multi_get(self._keys)) if each[0] == stretch
        ]
        self._furthest = stretch, max((begun for _, begun, _ in ranks), default=0)
        if not asking and any(asks and begun < calls for _, begun, asks in ranks):
            self._left = stretch  # first, so that the call does not outrun it
            store.set(self._own, own)
