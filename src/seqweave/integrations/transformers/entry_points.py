"""Put the hints on each transformers model inside the target, and on `generate`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import StaticLayer
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from seqweave import _torch, call, hooks, nested, patches, scope
from seqweave.integrations.transformers import (
    attention_interface,
    call_tokens,
    experts,
    head,
    indexers,
    mask_copies,
    mask_interface,
    static_cache,
)
from seqweave.models import inputs
from seqweave.models.route import UNDO, ShardedRoute

nested.CLOSED.append(Cache)  # outputs are gathered, but not a cache among them


def install(model: nn.Module, route: ShardedRoute, undo: contextlib.ExitStack) -> None:
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if route.cp.size == 1:
        return
    patches.once(_patch_transformers)
    experts.install(model, route.save_memory, undo)
    indexers.install(model, undo)
    route.shard_at_blocks(model, undo, partial(call_tokens.block_layout, route.cp.size))
    for module in model.modules():
        if isinstance(module, nn.Embedding) or "RotaryEmbedding" in type(module).__name__:
            hooks.override(module, "forward", call_tokens.with_sharded_indices, undo=undo)
    for part in parts:
        head.install(part, route.save_memory, undo)
        habits, names = call_tokens.Habits.of(part), inputs.positional_names(part)
        hooks.override(part, "forward", _forward, route, habits, names, undo=undo)
        if part is not model:
            route.wrap(part, "forward", undo)
        if part.can_generate():
            hooks.override(part, "generate", _generate, undo=undo)
            route.wrap(part, "generate", undo)


def _patch_transformers() -> None:
    """On the classes, where the compiled code of other models does not notice."""
    patches.patch(
        AttentionInterface,
        "get_interface",
        attention_interface.in_place_of(AttentionInterface.get_interface),
    )
    patches.patch(
        AttentionMaskInterface,
        "__getitem__",
        mask_interface.in_place_of(AttentionMaskInterface.__getitem__),
    )
    if initialise := getattr(StaticLayer, "lazy_initialization", None):
        patches.patch(StaticLayer, "lazy_initialization", static_cache.in_place_of(initialise))


def _forward(
    part: Any,
    forward: Callable[..., Any],
    route: ShardedRoute,
    habits: call_tokens.Habits,
    names: tuple[str, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A graph starts here, so that the layout is built inside it from a symbolic length."""
    outer = call.current.cell.value
    try:
        is_scored = _enter(route, habits, part, names, args, kwargs)
        output = forward(*args, **kwargs)
        return head.with_sharded_logits(output) if is_scored else output
    finally:
        _leave(outer)


@_torch.compiler.never_compiled
def _enter(
    route: ShardedRoute,
    habits: call_tokens.Habits,
    part: Any,
    names: Any,
    args: Any,
    kwargs: dict[str, Any],
) -> bool:
    """Whether a language model is being trained on labels."""
    if call_tokens.running() is None:
        mask_copies.share(True)
    given = inputs.by_name(names, args, kwargs)
    tokens = call_tokens.choose(route, habits, part.config, given)
    tokens = tokens._replace(
        is_scored=habits.has_head and part.training and given.get("labels") is not None
    )
    if kwargs.get("inputs_embeds") is not None:
        kwargs["inputs_embeds"] = tokens.shard(kwargs["inputs_embeds"], 1)
    scope.assign(call.current.cell, "value", call.current.cell.value._replace(hints=tokens))
    if tokens.is_scored and not torch.compiler.is_dynamo_compiling():
        head.install(part, route.save_memory, vars(route.model)[UNDO])
    return tokens.is_scored


@_torch.compiler.never_compiled
def _leave(outer: call.Call) -> None:
    scope.assign(call.current.cell, "value", outer)
    if outer.hints is None:
        mask_copies.share(False)


def _generate(part: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    configs = *args[1:2], kwargs.get("generation_config"), part.generation_config
    if kwargs.get("max_time") or any(getattr(each, "max_time", None) for each in configs):
        raise ValueError("by max_time the ranks would stop at different tokens; use max_new_tokens")
    return generate(*args, **kwargs)
