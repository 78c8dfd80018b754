"""Swap the tensors inside arguments and results, whatever holds them."""

from __future__ import annotations

import copy
import types
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_SCALARS = (type(None), bool, int, float, str)


def replace(value: Any, kind: type, change: Callable[[Any], Any], objects: bool = False) -> Any:
    """`value` with each `kind` in it changed, once. What holds none stays the same object.

    With `objects`, other objects' attributes are searched too, unless they set `keeps_shards`.
    They, and then also mappings other than `dict`, are changed in place.
    """
    return _Replacement(kind, change, objects).visit(value)[0]


def find(value: Any, kind: type, objects: bool = False) -> list[Any]:
    """Each `kind` that `replace` would change, in that order."""
    search = _Replacement(kind, _itself, objects)
    search.visit(value)
    return [each for each, _ in search.changed]


def _itself(value: Any) -> Any:
    return value


class _Replacement:
    """Written so that the compiler can trace it: it asks for no container's identity."""

    def __init__(self, kind: type, change: Callable[[Any], Any], objects: bool) -> None:
        self.kind, self.change, self.searches_objects = kind, change, objects
        self.changed: list[tuple[Any, Any]] = []
        self.objects: list[Any] = []

    def visit(self, value: Any) -> tuple[Any, bool]:
        """The new value, and whether it is another object."""
        if isinstance(value, self.kind):
            for old, new in self.changed:
                if old is value:
                    return new, True
                if isinstance(new, Tensor) and new is value:  # an item that is an attribute too
                    return value, False
            self.changed.append((value, self.change(value)))
            return self.changed[-1][1], True
        if isinstance(value, _SCALARS + _OPAQUE):
            return value, False
        if isinstance(value, slice):
            ends, changed = self.visit((value.start, value.stop, value.step))
            return slice(*ends), changed
        if isinstance(value, (list, tuple)):
            items, entries = list(value), self.entries(enumerate(value))
            if not entries:
                return value, False
            for index, item in entries.items():
                items[index] = item
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items), True
        if type(value) is dict:
            entries = self.entries(value.items())
            return ({**value, **entries}, True) if entries else (value, False)
        if isinstance(value, (dict, UserDict)) and (entries := self.entries(value.items())):
            value = value if self.searches_objects else copy.copy(value)
            for key, item in entries.items():
                value[key] = item
            if not self.searches_objects:
                return value, True
        if self.searches_objects and self.enters(value):
            if hasattr(value, "__dict__"):
                for name, item in self.entries(value.__dict__.items()).items():
                    value.__dict__[name] = item
            else:  # a dataclass with slots, perhaps frozen
                fields = [(name, getattr(value, name, None)) for name in value.__dataclass_fields__]
                for name, item in self.entries(fields).items():
                    object.__setattr__(value, name, item)
        return value, False

    def entries(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        """Those that change."""
        found = {}
        for key, each in list(items):
            if not isinstance(each, _SCALARS):
                new, changed = self.visit(each)
                if changed:
                    found[key] = new
        return found

    def enters(self, value: Any) -> bool:
        if not hasattr(value, "__dict__") and not hasattr(value, "__dataclass_fields__"):
            return False
        if getattr(value, "keeps_shards", False) or any(value is each for each in self.objects):
            return False
        self.objects.append(value)
        return True
