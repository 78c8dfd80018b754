"""Run a model on plain shards, by its plan."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch, hooks, patches, scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models import generators
from seqweave.models.frames import CallArguments
from seqweave.models.manual.averaged_gradients import AveragedGradients
from seqweave.models.manual.forward_pass import ForwardPass
from seqweave.models.manual.plans import Gather, PlanStep, Split, steps_of
from seqweave.models.manual.sequences import PlannedCall
from seqweave.models.manual.wiring import Wiring
from seqweave.models.opening import Opening
from seqweave.nested import replace


class Planned(Wiring):
    """Runs a model that is called with whole inputs, by its plan."""

    def __init__(
        self, model: nn.Module, cp: ContextParallel, layout: Layout | None, plan: Mapping[str, Any]
    ) -> None:
        super().__init__(cp, layout)
        steps_of(plan, model, self.apply)
        self.plan, self.call = dict(plan), None
        self.opening, self.gradients = Opening(model, cp, False), AveragedGradients(model, cp)
        self._own_states: generators.States = []
        self._steps = hooks.Undo()
        self._places: list[tuple[nn.Module, str, nn.Module | None]] = []

    def install(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        undo.callback(self._steps.close)
        undo.callback(patches.Lease().release)
        at_root = self._attach_steps(model)
        super().install(model, undo)
        if at_root:  # inside the model's frame, which begins the call
            at_root.attach(model, undo)

    def _attach_steps(self, model: nn.Module) -> PlanStep | None:
        modules, steps = hooks.modules_of(model), steps_of(self.plan, model, self.apply)
        places = [each.path.rpartition(".") for each in steps.values()]
        self._places = [
            (modules[parent], name, _torch.modules.child(modules[parent], name))
            for parent, _, name in places
        ]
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
        if self.cp.size > 1:
            scope.assign(self, "_own_states", self.opening.begin(arguments))
        return PlannedCall(self.cp, self.layout, arguments)

    def entering(self, arguments: CallArguments) -> CallArguments | None:
        if self.cp.size == 1 or not torch.is_grad_enabled():
            return None
        return replace(arguments, Tensor, self.gradients.input)

    def leaving(self, output: Any) -> Any:
        generators.give_back(self._own_states)
        self.opening.end()
        if self.cp.size == 1 or not torch.is_grad_enabled():
            return output
        return replace(output, Tensor, self.gradients.output, objects=True)

    def apply(self, entry: Split | Gather, tensor: Tensor, path: str) -> Tensor:
        if not self.in_call():
            raise ValueError(
                f"the plan has an entry for {path!r}, which ran outside a call of the model; "
                "call the parallel model itself, not its forward method or one of its parts"
            )
        if not isinstance(call := self.current(), PlannedCall):
            return tensor
        if isinstance(entry, Split):
            return call.split(tensor, entry.dim)
        return call.gather(tensor, entry.dim, path)

    def current(self) -> ForwardPass | None:
        return self.call if self.in_call() else None

    def finish(self, model: nn.Module, call: ForwardPass) -> None:
        assert isinstance(call, PlannedCall)
        scope.assign(call, "finished", True)
        if self.layout is not None and self.layout.length not in call.lengths:
            raise ValueError(f"{self.layout} fits none of the split lengths, {list(call.lengths)}")
        if call.lengths:
            super().finish(model, call)
