"""Find and swap the tensors inside arguments and results, whatever holds them."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

# Objects that are never entered, even with `objects`. An integration may add its own.
CLOSED: list[type] = [
    Tensor,
    nn.Module,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
]
_SCALARS = frozenset((type(None), bool, int, float, str))


def replace(value: Any, kind: type, change: Callable[[Any], Any], objects: bool = False) -> Any:
    """`value` with each `kind` in it changed, once. What holds none stays the same object.

    With `objects`, other objects' attributes are searched too. They, and then also mappings other
    than `dict`, are changed in place.
    """
    return _Replacement(kind, change, objects).visit(value)[0]


def map_leaves(value: Any, change: Callable[[Any], Any], fields: bool = False) -> Any:
    """`value` with everything changed that is no list, tuple or mapping, as often as it occurs.

    With `fields`, a dataclass's fields that hold tensors are searched too. Its others may be
    settings of one rank, such as its number.
    """
    return _EveryLeaf(change, fields).visit(value)[0]


def leaves(value: Any, fields: bool = False) -> list[Any]:
    """What `map_leaves` would change, in that order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(value, note, fields)
    return found


def find(value: Any, kind: type, objects: bool = False) -> list[Any]:
    """Each `kind` that `replace` would change, once and in that order."""
    if objects:
        search = _Replacement(kind, _itself, objects)
        search.visit(value)
        return [each for each, _ in search.changed]
    found: dict[int, Any] = {}
    _collect((value,), kind, found)
    return list(found.values())


def _collect(values: Iterable[Any], kind: type, found: dict[int, Any]) -> None:
    """`find` runs at every operation that has no recipe, so it does not rebuild."""
    for each in values:
        if isinstance(each, kind):
            found[id(each)] = each
        elif type(each) in _SCALARS:
            continue
        elif isinstance(each, (tuple, list)):
            _collect(each, kind, found)
        elif isinstance(each, (dict, UserDict)):
            _collect(each.values(), kind, found)
        elif type(each) is slice:
            _collect((each.start, each.stop, each.step), kind, found)


def _itself(value: Any) -> Any:
    return value


class _Replacement:
    """Written so that the compiler can trace it: it asks for no container's identity."""

    skipped: frozenset[type] = _SCALARS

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
        if type(value) in _SCALARS or isinstance(value, Tensor):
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
            if type(each) not in self.skipped:
                new, changed = self.visit(each)
                if changed:
                    found[key] = new
        return found

    def enters(self, value: Any) -> bool:
        if not hasattr(value, "__dict__") and not dataclasses.is_dataclass(value):
            return False
        if isinstance(value, tuple(CLOSED)) or any(value is each for each in self.objects):
            return False
        self.objects.append(value)
        return True


class _EveryLeaf(_Replacement):
    skipped = frozenset()

    def __init__(self, change: Callable[[Any], Any], fields: bool) -> None:
        super().__init__(_Replacement, change, objects=False)  # a kind that no value has
        self.fields = fields

    def visit(self, value: Any) -> tuple[Any, bool]:
        if isinstance(value, (list, tuple, dict, UserDict)):
            return super().visit(value)
        if not (self.fields and hasattr(value, "__dataclass_fields__")):
            new = self.change(value)
            return new, new is not value
        own = [(name, getattr(value, name, None)) for name in value.__dataclass_fields__]
        own = [each for each in own if any(isinstance(x, Tensor) for x in leaves(each[1], True))]
        if entries := self.entries(own):
            value = copy.copy(value)
        for name, item in entries.items():
            object.__setattr__(value, name, item)
        return value, bool(entries)
