"""Whether a call has changed a model's Python state, which a later call may read.

It follows attributes, classes, containers, methods and closures. It does not see a global variable,
or the closure of a hook.
"""

from __future__ import annotations

import collections
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from seqweave import _torch
from seqweave.hooks import OVERRIDES
from seqweave.models.generators import Generators, is_generator
from seqweave.sharded import aliases
from seqweave.sharded.tensor import Sharded, Wrapper

_SCALARS = bool, int, float, str, bytes, type(None)
# A module's weights and hooks, and what moves weights between devices.
_SKIPPED = (frozenset(vars(nn.Module())) - {*_torch.modules.REGISTRIES}) | {"_hf_hook"}
_STATELESS = "seqweave.", "torch.distributed.", "torch._", "logging."
_FEW = 64  # elements of a tensor on the CPU, whose values are compared too


class Footprint:
    """The state of some objects at one moment."""

    def __init__(self, *roots: Any) -> None:
        self.views: list[Iterable[Any]] = []
        self.readers: list[Callable[[], Any]] = []  # each gives an object, or a scalar
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        # diffusers' step caches keep a state for each named context, such as "cond".
        self.managers: list[Any] = []
        seen, pending = {}, list(roots)
        while pending:
            if not isinstance(each := pending.pop(), _SCALARS) and id(each) not in seen:
                seen[id(each)] = each
                pending += self._add(each)
        self.mark()

    def _add(self, value: Any) -> Iterable[Any]:
        """Gives what it holds."""
        if isinstance(value, Tensor):
            return self._add_tensor(value)
        if _is_manager(value) or is_generator(value):
            (self.generators if is_generator(value) else self.managers).append(value)
            return ()
        home = value.__module__ if isinstance(value, type) else type(value).__module__
        if isinstance(value, types.ModuleType) or f"{home}.".startswith(_STATELESS):
            return ()
        if isinstance(value, type):
            if f"{home}.".startswith(("builtins.", "torch.")):
                return ()
            self.views.append(vars(value).values())
            return *value.__bases__, *[x for k, x in vars(value).items() if not k.startswith("__")]
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, types.FunctionType):
            if f"{value.__globals__.get('__name__')}.".startswith(_STATELESS):
                return ()
            return self._read_by([functools.partial(_contents, x) for x in value.__closure__ or ()])
        if isinstance(value, (list, tuple, set, collections.deque)):
            self.views.append(value)
            return value
        if hasattr(type(value), "tobytes"):  # an array
            return self._read_by([value.tobytes])
        if isinstance(value, Iterator):  # which cannot be looked into, so it counts as changed
            return self._read_by([object])
        return self._add_object(value)

    def _add_tensor(self, tensor: Tensor) -> Iterable[Any]:
        if type(tensor) is Sharded or not (isinstance(tensor, Wrapper) or tensor.is_sparse):
            self.tensors.append(tensor)
        if type(tensor) is Tensor and tensor.is_cpu and tensor.numel() <= _FEW:
            self.readers.append(lambda: repr(tensor.tolist()))
        return ()

    def _add_object(self, value: Any) -> Iterable[Any]:
        own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        self.views.append(own.values())
        held = [type(value), *self._read_by(_slots_of(value))]
        if isinstance(value, nn.Module):
            before, _, after, _ = _torch.modules.module_hooks(value)
            held += [x for x in (*before.values(), *after.values()) if not inspect.isfunction(x)]
            # What our own wrappers have covered.
            held += [each.method for each in own.get(OVERRIDES, ())]
        skipped = _SKIPPED if isinstance(value, nn.Module) else ()
        return held + [x for k, x in own.items() if k not in skipped and "_seqweave" not in str(k)]

    def _read_by(self, readers: list[Callable[[], Any]]) -> list[Any]:
        self.readers += readers
        return [each() for each in readers]

    def _read(self) -> tuple[list[Any], list[Any]]:
        values = [*chain.from_iterable(self.views), *[each() for each in self.readers]]
        return values, [*map(aliases.stamp, self.tensors), *Generators(self.generators).digests]

    def mark(self) -> None:
        self._values, self._stamps = self._read()

    def has_changed(self) -> bool:
        """Since `mark`."""
        values, stamps = self._read()
        if stamps != self._stamps or len(values) != len(self._values):
            return True
        return not all(map(operator.is_, values, self._values)) and not all(
            map(_are_equal, values, self._values)
        )

    def context(self) -> str | None:
        """The name under which a step cache keeps the state of the coming call."""
        return next((each._context.name for each in self.managers if each._context), None)


def _are_equal(one: Any, other: Any) -> bool:
    """Offloading makes a new tensor of a buffer, which is no change."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is Tensor and not (one.is_meta or other.is_meta):
        return one.dtype == other.dtype and one.equal(other.to(one.device))
    return type(one) in _SCALARS and one == other


def _is_manager(value: Any) -> bool:
    kind = getattr(sys.modules.get("diffusers.hooks.hooks"), "StateManager", None)
    return type(value) is kind and hasattr(value, "_context")


def _slots_of(value: Any) -> list[Callable[[], Any]]:
    classes = [each for each in type(value).__mro__ if "__slots__" in vars(each)]
    members = [x for each in classes for x in vars(each).values() if inspect.ismemberdescriptor(x)]
    return [functools.partial(getattr, value, each.__name__, None) for each in members]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None
