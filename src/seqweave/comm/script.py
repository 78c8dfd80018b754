"""The calls of earlier steps, by which a rank knows what its peers expect next.

Only what all ranks have agreed on enters a script. So they all expect the same call, and each
knows the sizes of its own messages in it, whether or not it gets there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from seqweave.comm.terms import Terms, digest

_KNOWN = 32  # steps
_LONGEST = 2**14  # calls; a longer step, such as a whole generation, is kept in parts


@dataclass
class Entry:
    place: tuple[str, str]
    traffic: bytes
    rounds: list[Any] | None = field(default=None, compare=False)  # None: the ranks must ask


class _Step:
    def __init__(self) -> None:
        self.calls: list[Entry] = []
        self.firsts: dict[Hashable, int] = {}  # where each of the `keys` first occurs

    def keys(self, call: Entry) -> tuple[Hashable, Hashable]:
        """By which to find a call like this next one: an equal one, or one in the same place."""
        opens = not self.calls
        return (opens, call.place, call.traffic), (opens, call.place)

    def append(self, call: Entry) -> None:
        for key in self.keys(call):
            self.firsts.setdefault(key, len(self.calls))
        self.calls.append(call)


class Script:
    """A stretch is what lies between two handshakes."""

    def __init__(self) -> None:
        self.stretch = 0
        self.unasked: list[Terms] = []  # this stretch's calls, which the next handshake compares
        self.passed = 0  # calls of this stretch that were made or padded
        self.total = 0  # and those of all stretches
        self._known: deque[_Step] = deque(maxlen=_KNOWN)  # the latest first
        self._open = self._opening = self._void = False
        self._step = _Step()
        self._source: list[Entry] = []  # the step that is being followed, which may be this one
        self._at = 0
        # What has taken the place of an operation's traffic in it.
        self._resized: dict[tuple[str, bytes], Entry] = {}

    def open(self) -> None:
        """Its first call asks. Until then the peers may still be in the last step's stretch."""
        self._open = self._opening = True

    def leave(self) -> None:
        """The step has failed. Its results go nowhere, so its calls need not agree."""
        self._open, self._void = False, bool(self.unasked)

    def history(self) -> bytes:
        return digest(repr([] if self._void else [each.identity for each in self.unasked]))

    def close(self) -> None:
        """Keep the step, which all ranks have completed."""
        if self._open and self._step.calls:
            for step in [each for each in self._known if each.calls == self._step.calls]:
                self._known.remove(step)
            self._known.appendleft(self._step)
        self._open = False
        self.forget_step()

    def forget_step(self) -> None:
        self._step, self._source, self._at, self._resized = _Step(), [], 0, {}

    def expected(self, later: int = 0) -> Entry | None:
        """The call that a peer may make next without asking, or so many calls later."""
        call = self._upcoming(later)
        fits = len(self._step.calls) + later < _LONGEST
        return call if call and fits and call.rounds is not None else None

    def match(self, terms: Terms, later: int = 0) -> Entry | None:
        call = self.expected(later) if self._open and not self._opening else None
        return call if call and (call.place, call.traffic) == (terms.place, terms.traffic) else None

    def advance(self, terms: Terms | None = None) -> Entry:
        """Past the expected call, which this rank makes on these terms, or else pads."""
        call = self.expected()
        assert call is not None, "all ranks have the same script"
        self.unasked += [terms] if terms else []
        self._step.append(call)
        self._at += 1
        self.passed += 1
        self.total += 1
        return call

    def end_stretch(self) -> list[Terms]:
        unasked, self.unasked, self.passed = self.unasked, [], 0
        self.stretch, self._void = self.stretch + 1, False
        return unasked

    def hear(self, terms: Terms) -> Entry | None:
        """Note a call that the ranks have agreed on, and expect what followed it before."""
        if len(self._step.calls) >= _LONGEST and self._open and not self._opening:
            self.close()
            self.open()
        if self._opening or not self._open:
            self._opening = False
            self.forget_step()
        if not self._open:
            return None
        call, upcoming = Entry(terms.place, terms.traffic), self._upcoming()
        equal, placed = self._step.keys(call)
        if call == upcoming:
            self._at += 1
        elif not self._follow(equal) and (
            (upcoming and upcoming.place == call.place) or self._follow(placed)
        ):
            # New lengths, as a rule: the calls that were alike will be alike again.
            self._at += upcoming is not None and upcoming.place == call.place
            self._resized[call.place[0], self._source[self._at - 1].traffic] = call
        self._step.append(call)
        return call

    def _follow(self, key: Hashable) -> bool:
        """Go on after the first such call of the latest step that has one."""
        for step in (*self._known, self._step):
            if key in step.firsts:
                self._source, self._at, self._resized = step.calls, step.firsts[key] + 1, {}
                return True
        return False

    def _upcoming(self, later: int = 0) -> Entry | None:
        if self._at + later >= len(self._source):
            return None
        call = self._source[self._at + later]
        new = self._resized.get((call.place[0], call.traffic))
        return Entry(call.place, new.traffic, new.rounds) if new else call
