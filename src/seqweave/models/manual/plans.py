"""Plans: where a model's sequences are split, and where they are gathered."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from seqweave import _torch, hooks
from seqweave.models import inputs
from seqweave.models.frames import CallArguments
from seqweave.nested import leaves


@dataclass(frozen=True)
class Split:
    """In a plan: keep this rank's part of a module's argument.

    Args:
        dim: The dimension of the tokens.
        expected_dims: If given, a tensor with another number of dimensions stays whole.
        output: Split the module's result instead.

    Raises:
        ValueError: `dim` or `expected_dims` is not an integer.
    """

    dim: int
    expected_dims: int | None = None
    output: bool = False

    def __post_init__(self) -> None:
        if type(self.dim) is not int or type(self.expected_dims) not in (int, type(None)):
            raise ValueError(f"dim and expected_dims must be integers, got {self}")


@dataclass(frozen=True)
class Gather:
    """In a plan: make a module's result, or a named argument, whole again.

    Args:
        dim: The dimension of the tokens.

    Raises:
        ValueError: `dim` is not an integer.
    """

    dim: int

    def __post_init__(self) -> None:
        if type(self.dim) is not int:
            raise ValueError(f"dim must be an integer, got {self}")


Apply = Callable[[Split | Gather, Tensor, str], Tensor]  # an entry, a tensor, and a module's path


def steps_of(plan: Any, model: nn.Module, apply: Apply) -> dict[nn.Module, PlanStep]:
    if not isinstance(plan, Mapping) or not plan:
        raise ValueError(f"a plan maps module paths to Split and Gather entries, got {plan!r}")
    modules, steps = hooks.modules_of(model), dict[nn.Module, PlanStep]()
    for pattern, entries in plan.items():
        if not (paths := matching(pattern, modules)):
            raise ValueError(f"plan path {pattern!r} matches no module of {type(model).__name__}")
        for path in paths:
            module = modules[path]
            steps.setdefault(module, PlanStep(path, apply, module)).add(module, entries)
    return steps


def matching(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """The paths that fit. `""` is the model itself, and `*` stays within one name."""
    if not isinstance(pattern, str):
        raise ValueError(f"a plan's keys are module paths, got {pattern!r}")
    if not pattern:
        return [""]
    wanted = pattern.split(".")
    return [
        path
        for path in modules
        if path
        and path.count(".") == len(wanted) - 1
        and all(map(fnmatchcase, path.split("."), wanted))
    ]


class PlanStep:
    """One module's entries, as its hooks."""

    def __init__(self, path: str, apply: Apply, module: nn.Module) -> None:
        self.path, self.apply = path, apply
        self.names = inputs.positional_names(module)
        self.arguments: dict[str, Any] = {}
        self.outputs: dict[str | int | None, Any] = {}  # None is the whole output

    def add(self, module: nn.Module, entries: Any) -> None:
        parameters = inspect.signature(type(module).forward).parameters
        any_name = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        for key, entry in entries.items() if isinstance(entries, Mapping) else [(None, entries)]:
            parts = [each for each in leaves(entry) if each is not None]
            if not parts or not all(isinstance(each, (Split, Gather)) for each in parts):
                raise ValueError(f"plan entry {entry!r} at {self.path!r} is no Split or Gather")
            if all(
                each.output if isinstance(each, Split) else key not in parameters for each in parts
            ):
                self.outputs[key] = entry
            elif isinstance(key, str) and (key in parameters or any_name):
                self.arguments[key] = entry
            else:
                raise ValueError(
                    f"the plan names {key!r} at {self.path!r}, but the arguments there are "
                    f"{list(parameters)[1:]}; for a result, pass Split(..., output=True)"
                )

    def attach(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        if self.arguments:
            hooks.before(module, self._before, undo)
        if self.outputs:
            hooks.after(module, self._after, undo)

    @_torch.compiler.never_compiled
    def _before(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CallArguments:
        given = inputs.by_name(self.names, args, kwargs)
        for name, entry in self.arguments.items():
            if name in given:
                given[name] = self._apply(entry, given[name])
        return tuple(given.values())[: len(args)], {name: given[name] for name in kwargs}

    @_torch.compiler.never_compiled
    def _after(self, module: nn.Module, args: object, output: Any) -> Any:
        for key, entry in self.outputs.items():
            if key is None or (key == 0 and isinstance(output, Tensor)):
                output = self._apply(entry, output)
            elif isinstance(output, Mapping) and key in output:
                output[key] = self._apply(entry, output[key])  # type: ignore[index]
            elif isinstance(output, (list, tuple)) and isinstance(key, int) and key < len(output):
                output = self._apply(
                    [entry if i == key else None for i in range(len(output))], output
                )
            else:
                kind = type(output).__name__
                raise ValueError(f"the plan names {key!r} at {self.path!r}, which gave a {kind}")
        return output

    def _apply(self, entry: Any, value: Any) -> Any:
        if entry is None or value is None:
            return value
        if isinstance(entry, (list, tuple)) and len(entry) == 1 and isinstance(value, Tensor):
            return self._apply(entry[0], value)
        if isinstance(value, (list, tuple)):
            entries = entry if isinstance(entry, (list, tuple)) else [entry] * len(value)
            if len(entries) == len(value):
                parts = [self._apply(*each) for each in zip(entries, value, strict=True)]
                return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
        elif isinstance(value, Tensor) and isinstance(entry, (Split, Gather)):
            if isinstance(entry, Split) and entry.expected_dims not in (None, value.dim()):
                return value
            if -value.dim() <= entry.dim < value.dim():
                return self.apply(entry, value, self.path)
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"plan entry {entry} at {self.path!r} does not fit its value, {found}")
