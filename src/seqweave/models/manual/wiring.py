"""Tie a model's modules to the `ForwardPass` that is passing through them."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch, scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models import inputs, model_steps
from seqweave.models.frames import CallArguments, Frame, may_attend
from seqweave.models.manual import checkpoints
from seqweave.models.manual.forward_pass import ForwardPass
from seqweave.nested import find
from seqweave.ops.refusal import refuse_local
from seqweave.scope import Scope


class Wiring:
    """Runs a model that is called with shards of `layout`. Subclasses take whole inputs.

    A checkpoint replays a module long after its call, and maybe after other calls. So the autograd
    graph holds each call, and makes it the current one again when backward reaches its outputs.
    """

    def __init__(self, cp: ContextParallel, layout: Layout | None) -> None:
        self.cp, self.layout = cp, layout
        self.call: ForwardPass | None = ForwardPass(cp, layout)
        self.running = False

    def install(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        for path, module in may_attend(model).items():
            frame = _ModuleFrame(path, self) if path else _ModelFrame(self, model)
            frame.attach(module, undo)
        model_steps.keep_in_step(model, self.cp, undo)

    def begin(self, model: nn.Module, arguments: dict[str, Any]) -> ForwardPass:
        return ForwardPass(self.cp, self.layout)

    def entering(self, arguments: CallArguments) -> CallArguments | None:
        """The model's arguments, if they change."""
        return None

    def leaving(self, output: Any) -> Any:
        return output

    def current(self) -> ForwardPass | None:
        return self.call  # a part of the model that is called on its own gets shards too

    def in_call(self) -> bool:
        """Whether the model is running, or being replayed."""
        if torch.compiler.is_compiling():
            return True
        return self.running or _torch.autograd.in_backward()

    def resume(self, call: ForwardPass | None, gradient: object) -> None:
        self.call = call

    def finish(self, model: nn.Module, call: ForwardPass) -> None:
        if not call.attended and self.cp.size > 1:
            refuse_local(f"all of {type(model).__name__}")


def _must_attend(module: nn.Module) -> bool:
    """Whether it is an error if this module runs on shards and no attention call is heard."""
    return type(module).__name__.endswith("Attention")


class _ModuleFrame(Frame):
    def __init__(self, path: str, route: Wiring) -> None:
        super().__init__(path)
        self.route = route

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        outer, call = scope.state.scope, self.route.current()
        if call is None:
            return outer, None
        if _must_attend(module) and call.is_split:
            scope.assign(call, "attended", False)
        inherits = outer.backend == "auto" and self.route.in_call()
        backend = call.backend if inherits else outer.backend
        return Scope(None, None, None, backend, self.layer, call, checkpoints.at_entry()), None

    def leave(self, module: nn.Module, output: Any, saved: Any) -> Any:
        call = scope.state.scope.router
        watched = _must_attend(module) and self.route.cp.size > 1
        if watched and isinstance(call, ForwardPass) and call.is_split and not call.attended:
            refuse_local(f"layer {self.layer} ({type(module).__name__})")
        return output


class _ModelFrame(_ModuleFrame):
    def __init__(self, route: Wiring, model: nn.Module) -> None:
        super().__init__("", route)
        self.names = inputs.positional_names(model)

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        route = self.route
        scope.assign(route, "call", route.begin(module, inputs.by_name(self.names, *arguments)))
        scope.assign(route, "running", True)
        return super().enter(module, arguments)

    def arguments(self, arguments: CallArguments, saved: Any) -> CallArguments | None:
        return self.route.entering(arguments)

    def leave(self, module: nn.Module, output: Any, saved: Any) -> Any:
        call = self.route.call
        if call is not None:
            self.route.finish(module, call)
        if not torch.compiler.is_compiling():  # a compiled graph replays itself
            for each in find(output, Tensor, objects=True):
                if each.grad_fn is not None:
                    each.register_hook(partial(self.route.resume, call))
        return self.route.leaving(output)

    def exit(self, module: nn.Module, saved: Any) -> None:
        scope.assign(self.route, "running", False)
