"""Callbacks and streamers run on the first rank alone. The others take over what they did."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from seqweave.models.serving.stand_in import Path
from seqweave.sharded import aliases

Use = Callable[[int, str, Any, Any], Any]  # a callback's number, a name, and a call's arguments


class Outline(NamedTuple):
    """What the other ranks know of a callback."""

    number: int
    kind: type
    methods: list[str]

    @classmethod
    def of(cls, callback: Any, number: int) -> Outline:
        kind = next(filter(_can_be_named, type(callback).__mro__))
        found = inspect.getmembers(type(callback), inspect.isfunction)
        return cls(number, kind, [name for name, _ in found])


def _can_be_named(kind: type) -> bool:
    try:
        return bool(pickle.dumps(kind))
    except (pickle.PicklingError, AttributeError):
        return False


class Callback:
    """Every rank's call has this in the callback's place, so all take the same path."""

    __slots__ = "_outline", "_use"

    def __init__(self, outline: Outline, use: Use) -> None:
        self._outline, self._use = outline, use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._outline.kind

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._use(self._outline.number, "__call__", args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        use = partial(self._use, self._outline.number, name)
        return (
            (lambda *args, **kwargs: use(args, kwargs))
            if name in self._outline.methods
            else use(None, None)
        )


class CallbackEffects:
    """What a callback may change: its arguments, and the pipeline and its scheduler."""

    def __init__(self, target: Any, args: Any, kwargs: Any) -> None:
        parts = getattr(target, "components", {})
        schedulers = {name: vars(part) for name, part in parts.items() if hasattr(part, "step")}
        # The tensors, lists and dicts that every rank has, by where they lie.
        self.known: dict[Path, Any] = {}
        self._names: dict[int, Path] = {}
        given = {"args": args, "kwargs": kwargs, "target": vars(target), "schedulers": schedulers}
        self._add((), given)
        self._before: dict[Path, Any] = {}

    def _add(self, path: Path, value: Any) -> None:
        is_container = type(value) in (dict, list, tuple)
        if id(value) in self._names or not (is_container or type(value) is Tensor):
            return
        self.known[path], self._names[id(value)] = value, path
        for key, each in _items(value) if is_container else ():
            if isinstance(key, (int, str)):
                self._add((*path, key), each)

    def name_of(self, value: Any) -> Path | None:
        return self._names.get(id(value))

    def mark(self) -> None:
        """On the first rank, before the callback."""
        for path, each in self.known.items():
            self._before[path] = (
                each.detach().clone() if type(each) is Tensor else dict(_items(each))
            )

    def changes(self) -> dict[Path, Any]:
        """A tensor's or a list's new contents, or a dict's new entries and those that have gone."""
        found: dict[Path, Any] = {}
        for path, old in self._before.items():
            if type(now := self.known[path]) is Tensor:
                found |= {} if now.equal(old) else {path: now.detach().clone()}
                continue
            items = dict(_items(now))
            new = {key: each for key, each in items.items() if old.get(key, old) is not each}
            if new or len(items) != len(old):
                found[path] = list(now) if type(now) is list else (new, old.keys() - items.keys())
        return found

    def apply(self, changes: dict[Path, Any]) -> None:
        """On the others."""
        for path, change in changes.items():
            if type(own := self.known.get(path)) is Tensor:
                aliases.write(own, change, raw=True)
            elif type(own) is list:
                own[:] = change
            elif type(own) is dict:
                own.update(change[0])
                for key in change[1]:
                    own.pop(key, None)


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if type(container) is dict else enumerate(container)
