"""Choose the backend for all the attention of a model."""

from __future__ import annotations

from typing import Any

from torch import nn

from seqweave import hooks, scope
from seqweave.backends.registry import check_name
from seqweave.integrations.diffusers import cp_plans, pipelines
from seqweave.models.frames import CallArguments, Frame, may_attend
from seqweave.scope import Scope

_UNDO = "_seqweave_backend"


def set_attention_backend(model: Any, name: str) -> None:
    """Choose the backend of a model's attention, whether the model is parallel or not.

    This wins over `attention_backend()`, and a call's `backend=` wins over it.

    Args:
        model: An `nn.Module`, or a diffusers pipeline, whose denoisers are meant.
        name: A backend's name. "auto" undoes the choice.

    Raises:
        ValueError: No backend has that name, or `model` is neither of these.
    """
    check_name(name)
    for each in pipelines.models_of(model):
        for module in each.modules():
            if earlier := vars(module).get(_UNDO):
                earlier.close()
        if cp_plans.is_model(each):
            each.reset_attention_backend()  # type: ignore[operator]
        if name != "auto":
            undo = hooks.undo_stack(each, _UNDO)
            for path, module in may_attend(each).items():
                _ChoiceFrame(path, name).attach(module, undo)
            cp_plans.follow_backends(each, undo)


class _ChoiceFrame(Frame):
    def __init__(self, path: str, backend: str) -> None:
        super().__init__(path)
        self.backend = backend

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        outer = scope.state.scope
        layer = outer.layer if outer.router else self.layer  # a route has its own frames
        return outer._replace(backend=self.backend, layer=layer), None
