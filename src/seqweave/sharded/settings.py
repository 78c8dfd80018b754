"""Describe what, beside its tensors, may decide how opaque code behaves.

A probe's verdict holds for one description. A number counts only as zero, one, positive or
negative, so that a schedule or a counter does not call for a probe at every step.
"""

from __future__ import annotations

import contextlib
import enum
import types
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.models import hooks

_DEPTH = 4  # of objects within objects, from an argument or a module's attribute
_ITEMS = 256  # of one container
_BOOKKEEPING = {*vars(nn.Module()), hooks.OVERRIDES} - {"training"}


class Settings:
    def __init__(self, owner: Any, arguments: Iterable[Any]) -> None:
        self.modules: dict[nn.Module, None] = {}  # all that the code can reach
        self.parameters: list[nn.Parameter] = []  # likewise, beside those of the modules
        self.key = tuple([self._describe(each, _DEPTH) for each in (owner, *arguments)])

    def _describe(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, (str, torch.dtype, enum.Enum)):
            return value
        if isinstance(value, (int, float)):
            return value == 0, value == 1, value > 0
        if isinstance(value, Tensor):
            if isinstance(value, nn.Parameter):
                self.parameters.append(value)
            return Tensor
        if isinstance(value, (type, types.ModuleType)):
            return weakref.ref(value)
        if isinstance(value, nn.Module):
            return self._of_module(value)
        parts = (self._describe(each, depth - 1) for each in _parts(value)) if depth else ()
        if isinstance(value, (list, set, dict)):  # which may grow, as a log does
            return frozenset(islice(parts, _ITEMS))
        name = value.__name__ if isinstance(value, types.BuiltinFunctionType) else type(value)
        return value.__code__ if isinstance(value, types.FunctionType) else name, *parts

    def _of_module(self, module: nn.Module) -> Any:
        """Each has its own verdict, as layers may differ by their index alone."""
        if module in self.modules:
            return None
        self.modules[module] = None
        own = [each for name, each in vars(module).items() if name not in _BOOKKEEPING]
        parts = [self._describe(each, _DEPTH) for each in (*own, *module.children())]
        return weakref.ref(module), type(module), *parts


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, (list, set, tuple)):
        yield from value
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.FunctionType):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                yield cell.cell_contents
    else:
        yield from getattr(value, "__dict__", {}).values()
