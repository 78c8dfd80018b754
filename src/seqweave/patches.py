"""Changes to other libraries' code, which last for as long as any model is parallel."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from seqweave import _torch

_ABSENT: Any = object()
_undo = ExitStack()
_applied: set[Callable[[], None]] = set()
_leases: set[int] = set()


class Lease:
    """Each parallel model holds one. When the last is released, every patch is undone."""

    def __init__(self) -> None:
        _leases.add(id(self))
        self._end = weakref.finalize(self, _release, id(self))
        self._end.atexit = False

    def __deepcopy__(self, memo: object) -> Lease:
        return Lease()

    def release(self) -> None:
        self._end()


def _release(lease: int) -> None:
    _leases.remove(lease)
    # The collector may end a lease while the compiler reads patched code. The next one undoes it.
    if not _leases and not _torch.compiler.is_inspecting():
        _applied.clear()
        _undo.close()


def once(apply: Callable[[], None]) -> None:
    """Call a function that makes patches, unless they are in place."""
    if apply not in _applied:
        apply()
        _applied.add(apply)


def on_release(callback: Callable[..., object], *args: Any) -> None:
    _undo.callback(callback, *args)


def patch(owner: Any, name: str, value: Any = _ABSENT) -> None:
    """Set an attribute, or with no value delete it. A later patch by someone else is kept."""
    on_release(_restore, weakref.ref(owner), name, vars(owner).get(name, _ABSENT), value)
    _assign(owner, name, value)


def _restore(reference: weakref.ref[Any], name: str, original: Any, ours: Any) -> None:
    if (owner := reference()) is not None and vars(owner).get(name, _ABSENT) is ours:
        _assign(owner, name, original)


def _assign(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
