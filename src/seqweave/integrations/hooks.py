"""Change a model from outside, in ways that can be undone."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch
from torch import nn


def models_of(model: Any) -> list[nn.Module]:
    """The module itself, without `torch.compile`'s wrapper, or a pipeline's transformers."""
    if isinstance(model, nn.Module):
        return [model._modules.get("_orig_mod") or model]
    diffusers = sys.modules.get("diffusers")
    if not diffusers or not isinstance(model, diffusers.DiffusionPipeline):
        raise ValueError(
            f"expected an nn.Module or a diffusers pipeline, got {type(model).__name__}"
        )
    found = [
        models_of(part)[0]
        for name, part in model.components.items()
        if "transformer" in name and isinstance(part, nn.Module)
    ]
    if not found:
        raise ValueError(f"{type(model).__name__} has no transformer")
    return list(dict.fromkeys(found))


def undo_stack(model: nn.Module, attribute: str) -> contextlib.ExitStack:
    """A stack that the model holds under `attribute` until it is closed."""
    undo = vars(model)[attribute] = contextlib.ExitStack()
    undo.callback(vars(model).pop, attribute)
    undo.callback(_forget_compiled)
    _forget_compiled()
    return undo


def _forget_compiled() -> None:
    # A compiled graph does not notice hooks that come or go after it was traced.
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
