"""Callbacks and streamers run on the first rank alone. The others take over what they did."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from seqweave.models.serving.stand_in import Path, resolve
from seqweave.nested import find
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


class Effects:
    """What a callback may change: its arguments, and the pipeline and its scheduler."""

    def __init__(self, target: Any, args: Any, kwargs: Any) -> None:
        given = [*(args or ()), *(kwargs or {}).values()]
        self.target, self.tensors = target, find(given, Tensor)
        self.dicts = [each for each in given if type(each) is dict]
        self.known = [*self.tensors, *self.dicts]  # which the others need not be sent
        self._stamps, self._attributes = list(map(_stamp, self.tensors)), self._read()

    def _read(self) -> dict[tuple[Path, str], tuple[Any, Any]]:
        parts = getattr(self.target, "components", {})
        paths = [(), *[(name,) for name, part in parts.items() if hasattr(part, "step")]]
        return {
            (path, name): (value, _stamp(value) if type(value) is Tensor else 0)
            for path in paths
            for name, value in vars(resolve(self.target, path)).items()
            if not isinstance(value, nn.Module) and not name.startswith("_seqweave")
        }

    def changes(self) -> Any:
        """On the first rank, after the callback."""
        stamps = zip(self._stamps, map(_stamp, self.tensors), strict=True)
        written = [at for at, (old, new) in enumerate(stamps) if old != new]
        attributes = {
            key: value
            for key, (value, stamp) in self._read().items()
            if (old := self._attributes.get(key)) is None or old[0] is not value or old[1] != stamp
        }
        tensors = {at: self.tensors[at].clone() for at in written}
        return tensors, [dict(each) for each in self.dicts], attributes

    def apply(self, changes: Any) -> None:
        """On the others."""
        tensors, dicts, attributes = changes
        for at, values in tensors.items():
            aliases.write(self.tensors[at], values, raw=True)
        for own, items in zip(self.dicts, dicts, strict=True):
            own.clear()
            own.update(items)
        for (path, name), value in attributes.items():
            vars(resolve(self.target, path))[name] = value


def _stamp(tensor: Tensor) -> Any:
    """An inference tensor has no version, so it always counts as changed."""
    return object() if tensor.is_inference() else aliases.stamp(tensor)
