"""Plans: where a model's sequences are split, and where they are gathered."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch, hooks, scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models import inputs
from seqweave.models.frames import CallArguments
from seqweave.models.manual.forward_pass import ForwardPass
from seqweave.models.manual.sequences import PlannedCall
from seqweave.models.manual.wiring import Wiring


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


class Planned(Wiring):
    """Runs a model that is called with whole inputs, by its plan."""

    def __init__(self, cp: ContextParallel, layout: Layout | None, plan: Mapping[str, Any]) -> None:
        super().__init__(cp, layout)
        if not isinstance(plan, Mapping) or not plan:
            raise ValueError(f"a plan maps module paths to Split and Gather entries, got {plan!r}")
        self.plan, self.call = dict(plan), None
        self._steps = hooks.Undo()
        self._places: list[tuple[nn.Module, str, nn.Module | None]] = []

    def install(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        undo.callback(self._steps.close)
        at_root = self._attach_steps(model)
        super().install(model, undo)
        if at_root:  # inside the model's frame, which begins the call
            at_root.attach(model, undo)

    def _attach_steps(self, model: nn.Module) -> _PlanStep | None:
        modules, steps = hooks.modules_of(model), dict[nn.Module, _PlanStep]()
        self._places = []
        for pattern, entries in self.plan.items():
            paths = matching(pattern, modules)
            if not paths:
                raise ValueError(
                    f"plan path {pattern!r} matches no module of {type(model).__name__}"
                )
            for path in paths:
                module = modules[path]
                steps.setdefault(module, _PlanStep(path, self, module)).add(module, entries)
                parent, _, name = path.rpartition(".")
                self._places.append(
                    (modules[parent], name, _torch.modules.child(modules[parent], name))
                )
        at_root = steps.pop(model, None)
        self._steps.close()
        for module, step in steps.items():
            step.attach(module, self._steps)
        return at_root

    def begin(self, model: nn.Module, arguments: dict[str, Any]) -> PlannedCall:
        if not torch.compiler.is_compiling() and any(
            _torch.modules.child(parent, name) is not module
            for parent, name, module in self._places
        ):
            self._attach_steps(model)  # a module was replaced, as when an adapter is loaded
        inputs.check_same_inputs(self.cp, arguments)
        return PlannedCall(self.cp, self.layout, arguments)

    def current(self) -> ForwardPass | None:
        return self.call if self.in_call() else None

    def finish(self, model: nn.Module, call: ForwardPass) -> None:
        assert isinstance(call, PlannedCall)
        scope.assign(call, "finished", True)
        if self.layout is not None and self.layout.length not in call.lengths:
            raise ValueError(f"{self.layout} fits none of the split lengths, {list(call.lengths)}")
        if call.lengths:
            super().finish(model, call)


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


class _PlanStep:
    """One module's entries, as its hooks."""

    def __init__(self, path: str, route: Planned, module: nn.Module) -> None:
        self.path, self.route = path, route
        self.names = inputs.positional_names(module)
        self.arguments: dict[str, Any] = {}
        self.outputs: dict[str | int | None, Any] = {}  # None is the whole output

    def add(self, module: nn.Module, entries: Any) -> None:
        parameters = inspect.signature(type(module).forward).parameters
        any_name = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        for key, entry in entries.items() if isinstance(entries, Mapping) else [(None, entries)]:
            parts = [each for each in inputs.leaves(entry) if each is not None]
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
        if not self.route.in_call():
            raise ValueError(
                f"the plan has an entry for {self.path!r}, which ran outside a call of the model; "
                "call the parallel model itself, not its forward method or one of its parts"
            )
        call = self.route.current()
        if entry is None or value is None or not isinstance(call, PlannedCall):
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
                if isinstance(entry, Split):
                    return call.split(value, entry.dim)
                return call.gather(value, entry.dim, self.path)
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"plan entry {entry} at {self.path!r} does not fit its value, {found}")
