"""In training with labels, the head is deferred: its loss runs in tiles, and its logits wait."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from seqweave import _torch, hooks
from seqweave.integrations.transformers import call_tokens
from seqweave.models import tiling
from seqweave.sharded import entrances


def install(part: Any, saves_memory: bool, undo: ExitStack) -> None:
    """Again at each call, since resizing the embeddings makes a new head."""
    head = part.get_output_embeddings()
    wrappers = [each.wrapper for each in getattr(head, hooks.OVERRIDES, ())]
    if head is not None and _forward not in wrappers:
        hooks.override(head, "forward", _forward, saves_memory, undo=undo)


@partial(_torch.compiler.never_compiled, callees=False)
def _forward(
    head: nn.Module, forward: Callable[..., Any], saves_memory: bool, /, *args: Any, **kwargs: Any
) -> Any:
    tokens = call_tokens.running()
    if tokens is not None and tokens.is_scored and args and tiling.is_unhooked(head, True):
        args = entrances.defer(args[0], True, saves_memory), *args[1:]
    return forward(*args, **kwargs)


@_torch.compiler.never_compiled
def with_sharded_logits(output: Any) -> Any:
    """Also where the head could not be deferred, they leave the model as they are."""
    if isinstance(getattr(output, "logits", None), Tensor):
        output.logits = entrances.defer(output.logits, True, False)
    elif type(output) is tuple and len(output) > 1 and isinstance(output[1], Tensor):
        return output[0], entrances.defer(output[1], True, False), *output[2:]
    return output
