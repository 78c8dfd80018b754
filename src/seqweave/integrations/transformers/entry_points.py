"""Put the hints on each transformers model inside the target, and on `generate`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from transformers import Cache, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from seqweave import _torch, scope
from seqweave.integrations.transformers import (
    attention_interface,
    call_tokens,
    mask_interface,
    released_logits,
)
from seqweave.masks.mask import Mask
from seqweave.models import hooks, inputs
from seqweave.models.route import ShardedRoute
from seqweave.sharded.functions import running


def install(model: nn.Module, route: ShardedRoute, undo: contextlib.ExitStack) -> None:
    hosts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if not route.sharded_outputs and released_logits.were_dropped(hosts[0]):
        names = inputs.positional_names(hosts[0])
        hooks.override(hosts[0], "forward", released_logits.drop, names, undo=undo)
    if route.cp.size == 1:
        return
    # On the classes, where the compiled code of other models does not notice.
    AttentionInterface.get_interface = attention_interface.get_interface
    AttentionMaskInterface.__getitem__ = mask_interface.get_builder
    Cache.keeps_shards = True  # outputs are gathered, but not a cache among them

    route.shard_at_blocks(model, undo, partial(call_tokens.block_layout, route.cp.size))
    for module in model.modules():
        if isinstance(module, nn.Embedding) or "RotaryEmbedding" in type(module).__name__:
            hooks.override(module, "forward", call_tokens.with_sharded_indices, undo=undo)
    for host in hosts:
        mask, names = call_tokens.usual_mask(host), inputs.positional_names(host)
        hooks.override(host, "forward", _forward, route, mask, names, undo=undo)
        if host is not model:
            route.wrap(host, "forward", undo)
        if host.can_generate():
            hooks.override(host, "generate", _generate, undo=undo)
            route.wrap(host, "generate", undo)


def _forward(
    host: Any,
    forward: Callable[..., Any],
    route: ShardedRoute,
    mask: Mask | None,
    names: tuple[str, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A graph starts here, so that the layout is built inside it from a symbolic length."""
    outer = running.cell.value
    try:
        _enter(route, mask, host.config, names, args, kwargs)
        return forward(*args, **kwargs)
    finally:
        _leave(outer)


@_torch.compiler.never_compiled
def _enter(
    route: ShardedRoute,
    mask: Mask | None,
    config: Any,
    names: Any,
    args: Any,
    kwargs: dict[str, Any],
) -> None:
    if running.cell.value is None:
        mask_interface.share_padding_copies(True)
    tokens = call_tokens.choose(route, mask, config, inputs.by_name(names, args, kwargs))
    if kwargs.get("inputs_embeds") is not None:
        kwargs["inputs_embeds"] = tokens.shard(kwargs["inputs_embeds"], 1)
    scope.assign(running.cell, "value", tokens)


@_torch.compiler.never_compiled
def _leave(outer: call_tokens.CallTokens | None) -> None:
    scope.assign(running.cell, "value", outer)
    if outer is None:
        mask_interface.share_padding_copies(False)


def _generate(host: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    configs = *args[1:2], kwargs.get("generation_config"), host.generation_config
    if kwargs.get("max_time") or any(getattr(each, "max_time", None) for each in configs):
        raise ValueError("by max_time the ranks would stop at different tokens; use max_new_tokens")
    return generate(*args, **kwargs)
