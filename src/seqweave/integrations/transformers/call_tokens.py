"""Where a model's tokens are sharded, and in which layout."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from seqweave import call
from seqweave.integrations.transformers import static_cache
from seqweave.integrations.transformers.mask_copies import on_host
from seqweave.integrations.transformers.mask_functions import both, documents
from seqweave.layouts.layout import Layout
from seqweave.layouts.whole_samples import samples_balance
from seqweave.masks.mask import Causal, KeyPadding, Mask, SlidingWindow
from seqweave.models.route import ShardedRoute
from seqweave.sharded import entrances
from seqweave.sharded.rules.kv_buffers import FEW_TOKENS
from seqweave.sharded.tensor import Sharded


class CallTokens(NamedTuple):
    """Those of the innermost call of a transformers model. A vision tower's has none."""

    ranks: str  # as a marker takes them
    length: int = 0
    layout: Layout | None = None  # `None`: they are not split
    batch: int = 0
    by_samples: bool = False  # each rank has whole samples instead
    is_scored: bool = False  # in training, with labels

    def layout_of(self, length: int) -> Any:
        """As a marker takes it, if the length is these tokens'."""
        fits = self.layout is not None and length == self.length
        return entrances.encoded(self.layout) if fits else None  # type: ignore[arg-type]

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """If it is whole, and has these tokens along `dim`."""
        if self.by_samples and dim == 1 and tensor.shape[:2] == (self.batch, self.length):
            return entrances.enter(tensor, self.ranks, self.batch, 0)
        layout = self.layout_of(tensor.size(dim))
        return tensor if layout is None else entrances.enter(tensor, self.ranks, layout, dim)


def running() -> CallTokens | None:
    """`None` outside a parallel call of a transformers model."""
    return call.current.cell.value.hints


def choose(
    route: ShardedRoute, habits: Habits, config: Any, arguments: dict[str, Any]
) -> CallTokens:
    """From a call's arguments. This also shards a cache that every rank has whole."""
    given, ranks, size = arguments.get("input_ids"), route.ranks_name, route.cp.size
    given = arguments.get("inputs_embeds") if given is None else given
    if not isinstance(given, Tensor) or given.dim() < 2:
        return CallTokens(ranks)
    (batch, length), outer = given.shape[:2], running()
    is_eager = not torch.compiler.is_dynamo_compiling()
    if is_eager and isinstance(given, Sharded) and given.sharding.cp is route.cp:
        if given.sharding.dim == 1:
            return CallTokens(ranks, length, given.sharding.layout, batch)
        return CallTokens(ranks, length, None, batch, given.sharding.dim == 0)
    if outer is not None and outer.length == length:
        return outer
    cache = arguments.get("cache", arguments.get("past_key_values"))
    past = _shard_cache(route, cache)
    if is_eager and past and _is_by_samples(cache):
        return CallTokens(ranks, length, None, batch, True)
    if length < (FEW_TOKENS if past else size):
        return CallTokens(ranks, length, None, batch)
    if route.layout is not None and route.layout.length == length:
        return CallTokens(ranks, length, route.layout, batch)
    mask = None if past else _expected_mask(habits.mask, config, arguments, length)
    may_split = is_eager and habits.width and outer is None and cache is None
    may_split = may_split and call.current.cell.value.splits_samples
    if may_split and samples_balance(batch, length, size, mask, habits.width):
        return CallTokens(ranks, length, None, batch, True)
    layout = Layout.balanced(length, size, None if habits.mask is None else mask)
    return CallTokens(ranks, length, layout, batch)


def _is_by_samples(cache: Any) -> bool:
    keys = getattr(cache.layers[0], "keys", None)
    return isinstance(keys, Sharded) and keys.sharding.dim == 0


def _shard_cache(route: ShardedRoute, cache: Any) -> bool:
    """Whether it holds anything."""
    past = False
    for layer in getattr(cache, "layers", ()):
        keys: Any = getattr(layer, "keys", None)
        past |= keys is not None
        if (
            type(keys) is Tensor
            and static_cache.is_static(layer)
            and not torch.compiler.is_compiling()
        ):
            static_cache.shard(layer, route.ranks_name)
        whole = type(keys) is Tensor and isinstance(layer, DynamicLayer) and keys.dim() == 4
        if whole and keys.size(2) >= route.cp.size:
            layer.keys, layer.values = route.shard(keys, 2), route.shard(layer.values, 2)
    return past


class Habits(NamedTuple):
    """What a model's structure says about its work."""

    mask: Mask | None
    width: int  # 0 unless its tokens mix by self-attention alone
    has_head: bool

    @classmethod
    def of(cls, model: Any) -> Habits:
        config, modules = model.config.get_text_config(), list(model.modules())
        kinds = set(getattr(config, "layer_types", None) or ())
        is_plain = kinds <= {"full_attention", "sliding_attention", "chunked_attention"}
        is_plain &= any(hasattr(each, "is_causal") for each in modules)
        is_plain &= not any(isinstance(each, nn.Conv1d) for each in modules)
        is_plain &= not getattr(model.config, "is_encoder_decoder", False)
        width = getattr(config, "hidden_size", 0) if is_plain else 0
        return cls(_usual_mask(model), width, model.get_output_embeddings() is not None)


def _usual_mask(model: Any) -> Mask | None:
    """The one whose work is to be even. If any layer sees all earlier keys, it is that layer's."""
    if not any(getattr(each, "is_causal", False) for each in model.modules()):
        return None
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    window = None if "full_attention" in kinds else getattr(config, "sliding_window", None)
    return SlidingWindow(window - 1) if window else Causal()


def _expected_mask(
    mask: Mask | None, config: Any, arguments: dict[str, Any], length: int
) -> Mask | None:
    valid, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    packs = valid is None or "flash" in str(config._attn_implementation)
    if mask is not None and packs and _is_per_token(positions, length):
        positions = on_host(positions)
        return mask & documents(positions.diff(prepend=positions[:, :1]) != 1)
    return both(mask, KeyPadding(on_host(valid).bool())) if _is_per_token(valid, length) else mask


def _is_per_token(value: Any, length: int) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.dim() == 2 and value.size(1) == length


def block_layout(ranks: int, arguments: dict[str, Any], length: int) -> Layout | None:
    """For hidden states that reach a block whole, as in a vision tower or a decoding step."""
    # The cache first, or a graph for training would be tied to lengths below or above the limit.
    few = True in [isinstance(each, Cache) for each in arguments.values()] and length < FEW_TOKENS
    return None if few or length < ranks else Layout.contiguous(length, ranks)


def with_sharded_indices(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Shard the token ids of an embedding, or the positions of a rotary table."""
    tokens = running()
    if tokens is None or (tokens.layout is None and not tokens.by_samples):
        return forward(*args, **kwargs)

    def own(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype == torch.int64 and value.dim() > 1):
            return value
        if value.dim() == 2 and value.size(0) == tokens.length != tokens.batch:
            return tokens.shard(value, 0)  # the distances of a relative bias, by rows
        return tokens.shard(value, value.dim() - 1)

    return forward(*[own(each) for each in args], **{k: own(each) for k, each in kwargs.items()})
