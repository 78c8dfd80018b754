"""Where a model's tokens are sharded, and in which layout."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from seqweave.integrations.transformers.mask_copies import on_host
from seqweave.integrations.transformers.mask_functions import documents
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Causal, KeyPadding, Mask, SlidingWindow
from seqweave.models.route import ShardedRoute
from seqweave.sharded import call, entrances
from seqweave.sharded.rules.kv_buffers import FEW_TOKENS
from seqweave.sharded.tensor import Sharded


class CallTokens(NamedTuple):
    """Those of the innermost call of a transformers model. A vision tower's has none."""

    ranks: str  # as a marker takes them
    length: int = 0
    layout: Layout | None = None  # `None`: every rank computes all of them

    def layout_of(self, length: int) -> Any:
        """As a marker takes it, if the length is these tokens'."""
        fits = self.layout is not None and length == self.length
        return entrances.encoded(self.layout) if fits else None  # type: ignore[arg-type]

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """If it is whole, and has these tokens along `dim`."""
        layout = self.layout_of(tensor.size(dim))
        return tensor if layout is None else entrances.enter(tensor, self.ranks, layout, dim)


def running() -> CallTokens | None:
    """`None` outside a parallel call of a transformers model."""
    return call.current.cell.value.hints


def choose(
    route: ShardedRoute, usual: Mask | None, config: Any, arguments: dict[str, Any]
) -> CallTokens:
    """From a call's arguments. This also shards a cache that every rank has whole."""
    given, ranks = arguments.get("input_ids"), route.ranks_name
    given = arguments.get("inputs_embeds") if given is None else given
    if not isinstance(given, Tensor) or given.dim() < 2:
        return CallTokens(ranks)
    length, outer = given.size(1), running()
    is_sharded = not torch.compiler.is_dynamo_compiling() and isinstance(given, Sharded)
    if is_sharded and given.sharding.dim == 1 and given.sharding.cp is route.cp:  # type: ignore[attr-defined]
        return CallTokens(ranks, length, given.sharding.layout)  # type: ignore[attr-defined]
    if outer is not None and outer.length == length:
        return outer
    cache = arguments.get("cache", arguments.get("past_key_values"))
    past = _shard_cache(route, cache)
    if length < (FEW_TOKENS if past else route.cp.size):
        return CallTokens(ranks, length)
    mask = None if usual is None or past else _expected_mask(usual, config, arguments, length)
    return CallTokens(ranks, length, Layout.balanced(length, route.cp.size, mask))


def _shard_cache(route: ShardedRoute, cache: Any) -> bool:
    """Whether it holds anything."""
    past = False
    for layer in getattr(cache, "layers", ()):
        keys: Any = getattr(layer, "keys", None)
        past |= keys is not None
        whole = type(keys) is Tensor and isinstance(layer, DynamicLayer) and keys.dim() == 4
        if whole and keys.size(2) >= route.cp.size:
            layer.keys, layer.values = route.shard(keys, 2), route.shard(layer.values, 2)
    return past


def usual_mask(model: Any) -> Mask | None:
    """The one whose work is to be even. If any layer sees all earlier keys, it is that layer's."""
    if not any(getattr(each, "is_causal", False) for each in model.modules()):
        return None
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    window = None if "full_attention" in kinds else getattr(config, "sliding_window", None)
    return SlidingWindow(window - 1) if window else Causal()


def _expected_mask(mask: Mask, config: Any, arguments: dict[str, Any], length: int) -> Mask:
    valid, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if _is_per_token(positions, length) and (
        valid is None or "flash" in str(config._attn_implementation)
    ):
        positions = on_host(positions)
        return mask & documents(positions.diff(prepend=positions[:, :1]) != 1)
    return mask & KeyPadding(on_host(valid).bool()) if _is_per_token(valid, length) else mask


def _is_per_token(value: Any, length: int) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.dim() == 2 and value.size(1) == length


def block_layout(ranks: int, arguments: dict[str, Any], length: int) -> Layout | None:
    """For hidden states that reach a block whole, as in a vision tower or a decoding step."""
    few = length < FEW_TOKENS and True in [isinstance(each, Cache) for each in arguments.values()]
    return None if few or length < ranks else Layout.contiguous(length, ranks)


def with_sharded_indices(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Shard the token ids of an embedding, or the positions of a rotary table."""
    tokens = running()
    if tokens is None or tokens.layout is None:
        return forward(*args, **kwargs)

    def own(value: Any) -> Any:
        indices = isinstance(value, Tensor) and value.dtype == torch.int64 and value.dim() > 1
        return tokens.shard(value, value.dim() - 1) if indices else value

    return forward(*[own(each) for each in args], **{k: own(each) for k, each in kwargs.items()})
