"""The caller's kernel with its options, and how it crosses the custom op: as a key."""

from __future__ import annotations

import contextvars
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch

_keys = itertools.count()
_recurrences: weakref.WeakValueDictionary[int, Recurrence] = weakref.WeakValueDictionary()
_in_graphs: list[Recurrence] = []


@dataclass(frozen=True, eq=False)
class Recurrence:
    kernel: Callable[..., Any]
    parameter_names: tuple[str, ...]
    autocast: torch.dtype | None  # the caller's, which backward and a compiled graph would not see
    options: Mapping[str, Any]
    # A kernel from the Hugging Face Hub is chosen by a context variable that its layer sets.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)

    def register(self) -> int:
        """A key for `recurrence_of`, good for as long as this object lives."""
        key = next(_keys)
        _recurrences[key] = self
        return key

    def describe(self) -> dict[str, object]:
        """What the ranks compare."""
        options = {name: _named(value) for name, value in sorted(self.options.items())}
        return {"kernel": _named(self.kernel), "options": options, "autocast": self.autocast}

    def __call__(
        self,
        tokens: Sequence[Tensor],
        parameters: Sequence[Tensor],
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        keywords = dict(zip(self.parameter_names, parameters, strict=True))
        if cu_seqlens is not None:
            keywords["cu_seqlens"] = cu_seqlens
        device = tokens[0].device.type
        with torch.autocast(device, self.autocast, enabled=self.autocast is not None):
            result = self.context.copy().run(
                self.kernel,
                *tokens,
                initial_state=initial_state,
                output_final_state=output_final_state,
                **keywords,
                **self.options,
            )
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ValueError("the kernel must return a pair: its output and its final state")
        out, state = result
        _, key, value, *_ = tokens
        count = value.size(0) if cu_seqlens is None else len(cu_seqlens) - 1
        _check_result("output", out, value.shape)
        if output_final_state:
            _check_result("final state", state, (count, value.size(2), key.size(3), value.size(3)))
        return out, state


def _named(value: object) -> object:
    """A function's repr has its address, which differs between ranks."""
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else value


def _check_result(name: str, result: object, shape: Sequence[int]) -> None:
    found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
    if found != list(shape):
        raise ValueError(f"the kernel's {name} must have shape {list(shape)}, got {found}")


def recurrence_of(key: int) -> Recurrence:
    return _recurrences[key]


def register_while_compiling(
    kernel: Callable[..., Any],
    names: tuple[str, ...],
    autocast: torch.dtype | None,
    options: Mapping[str, Any],
) -> int:
    """`Recurrence(...).register()`, as a constant of the graph."""
    constants = {name: _constant(value) for name, value in options.items()}
    return _register_for_good(_constant(kernel), names, autocast, **constants)


def _constant(value: Any) -> Any:
    """Make the compiler build another graph for another value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    if isinstance(value, (tuple, list)):
        return type(value)([_constant(each) for each in value])
    if callable(value):
        _torch.compiler.guard_identity(
            value
        )  # or closures that share their code would count as one
    return guard_scalar(value) if isinstance(value, (int, float)) else value


@_torch.compiler.assume_constant_result
def _register_for_good(
    kernel: Callable[..., Any], names: tuple[str, ...], autocast: torch.dtype | None, **options: Any
) -> int:
    """A graph has no way to hold the object, so this module does."""
    _in_graphs.append(Recurrence(kernel, names, autocast, options))
    return _in_graphs[-1].register()
