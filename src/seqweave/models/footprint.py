"""Whether a call has changed a model's Python state, which a later call may read.

It follows attributes, containers and the closures of replaced methods. It does not see a global
variable, or the closure of a hook.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from seqweave.models.generators import Generators, is_generator
from seqweave.sharded import aliases
from seqweave.sharded.tensor import Sharded, Wrapper

_SCALARS = bool, int, float, str, bytes, type(None)
_CLOSED = type, types.ModuleType, types.MethodType, *_SCALARS
# A module's weights and hooks, and what moves weights between devices.
_SKIPPED = (frozenset(vars(nn.Module())) - {"_modules", "_buffers"}) | {"_hf_hook"}


class Footprint:
    """The state of some objects at one moment."""

    def __init__(self, *roots: Any) -> None:
        self.views: list[Iterable[Any]] = []
        self.cells: list[types.CellType] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        # diffusers' step caches keep a state for each named context, such as "cond".
        self.managers: list[Any] = []
        seen, pending = set(), list(roots)
        while pending:
            if not isinstance(each := pending.pop(), _CLOSED) and id(each) not in seen:
                seen.add(id(each))
                pending += self._add(each)
        self.mark()

    def _add(self, value: Any) -> Iterable[Any]:
        """Gives what it holds."""
        if isinstance(value, Tensor):
            is_plain = not isinstance(value, Wrapper) or type(value) is Sharded
            self.tensors += [value] if is_plain and not value.is_sparse else []
            return ()
        if _is_manager(value) or is_generator(value):
            (self.generators if is_generator(value) else self.managers).append(value)
            return ()
        if str(type(value).__module__).startswith(("seqweave.", "torch.distributed.", "logging")):
            return ()
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, types.FunctionType):
            is_ours = value.__globals__.get("__name__", "").startswith("seqweave.")
            self.cells += (cells := () if is_ours else value.__closure__ or ())
            return list(map(_contents, cells))
        if isinstance(value, (list, tuple, set, collections.deque)):
            self.views.append(value)
            return value
        own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        self.views.append(own.values())
        skipped = _SKIPPED if isinstance(value, nn.Module) else ()
        return [x for key, x in own.items() if key not in skipped and "_seqweave" not in str(key)]

    def _read(self) -> tuple[list[Any], list[Any]]:
        values = [*chain.from_iterable(self.views), *map(_contents, self.cells)]
        return values, [*map(aliases.stamp, self.tensors), *Generators(self.generators).digests]

    def mark(self) -> None:
        self._values, self._stamps = self._read()

    def has_changed(self) -> bool:
        """Since `mark`."""
        values, stamps = self._read()
        if stamps != self._stamps or len(values) != len(self._values):
            return True
        if all(map(operator.is_, values, self._values)):
            return False
        pairs = zip(values, self._values, strict=True)
        return not all(a is b or (type(a) is type(b) in _SCALARS and a == b) for a, b in pairs)

    def context(self) -> str | None:
        """The name under which a step cache keeps the state of the coming call."""
        return next((each._context.name for each in self.managers if each._context), None)


def _is_manager(value: Any) -> bool:
    kind = getattr(sys.modules.get("diffusers.hooks.hooks"), "StateManager", None)
    return type(value) is kind and hasattr(value, "_context")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None
