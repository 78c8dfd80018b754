"""transformers' attention functions on sharded tokens, each as one call of `seqweave.attention`.

That spares the copies of grouped K/V heads and the scores that they would build. Any other
function, and any call that is not understood here, runs as it is on the sharded tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations import flash_attention
from transformers.integrations.flash_attention import flash_attention_forward, get_target_dtype
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from seqweave import scope
from seqweave._torch.compiler import assume_constant_result
from seqweave._torch.kernels import BUILTIN_SDPA
from seqweave.attention import attention
from seqweave.integrations.transformers import call_tokens
from seqweave.integrations.transformers.eager_functions import eager_options
from seqweave.integrations.transformers.mask_copies import on_host
from seqweave.integrations.transformers.mask_functions import both, documents, holds
from seqweave.integrations.transformers.stock import if_stock, is_stock
from seqweave.markers import marker
from seqweave.masks.mask import Causal, Documents, KeyPadding, Mask, SlidingWindow
from seqweave.sharded.lazy import Contents, Lazy
from seqweave.sharded.tensor import Sharded

_FLASH_BACKENDS = {
    "flash_attention_2": "flash",
    "flash_attention_3": "flash_3",
    "flash_attention_4": "flash_4",
    "kernels-community/flash-attn2": "flash_hub",
    "kernels-community/flash-attn3": "flash_3_hub",
    "kernels-community/vllm-flash-attn3": "flash_3_hub",
    "kernels-community/flash-attn4": "flash_4_hub",
}
_SDPA, _FLASH, _FLEX = if_stock(
    sdpa_attention_forward, flash_attention_forward, flex_attention_forward
)
_CAUSAL = Causal()
_READ = "num_key_value_groups", "head_dim", "training", "sinks"  # of a layer, by an eager function
_OPTIONS = "scaling", "dropout", "softcap", "position_bias"
_eager_functions: dict[str, Callable[..., Any]] = {}


def in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `AttentionInterface.get_interface`. It changes nothing for whole tensors."""

    def get_interface(self: Any, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        function = original(self, name, default)
        is_parallel = call_tokens.running() is not None
        return partial(_attention_forward, function, name) if is_parallel else function

    return get_interface


def _attention_forward(function: Any, name: str, /, *args: Any, **options: Any) -> Any:
    if len(args) == 4 and "attention_mask" in options:
        args = (*args, options.pop("attention_mask"))
    if len(args) == 5 and _may_be_sharded(*args[1:4]):
        out = _fused(function, name, *args, options)
        if out is not None:
            return out, _weights(function, *args, options) if _is_eager(function) else None
    if function is flex_attention_forward and not torch.compiler.is_dynamo_compiling():
        args = tuple(each.contents.value if isinstance(each, Lazy) else each for each in args)
    return function(*args, **options)


def _is_eager(function: Any) -> bool:
    return not (function is _SDPA or function is _FLASH or function is _FLEX)


def _may_be_sharded(*tensors: Tensor) -> bool:
    """By tokens or samples. The tracer cannot tell, and on whole tensors our call is right too."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return {each.sharding.dim for each in tensors if type(each) is Sharded} in ({2}, {0})


def _weights(function: Any, module: Any, *operands: Any) -> Tensor:
    """An eager function also gives its weights, which a hook or a changed layer may read."""
    *tensors, options = operands
    layer = {name: getattr(module, name) for name in _READ if hasattr(module, name)}
    options = {k: options[k] for k in _OPTIONS if k in options}
    return _lazy_weights(_name_of(function), layer, tensors, options)


@assume_constant_result
def _name_of(function: Any) -> str:
    _eager_functions[name := str(id(function))] = function
    return name


@marker(lambda name, layer, t, options: t[0].new_empty(*t[0].shape[:3], t[1].size(2)))
def _lazy_weights(
    name: str, layer: dict[str, Any], tensors: Any, options: dict[str, Any]
) -> Tensor:
    query, key = tensors[:2]
    run = partial(_eager_functions[name], SimpleNamespace(**layer), *tensors, **options)
    return Lazy((*query.shape[:3], key.size(2)), query.new_empty(()), Contents(lambda: run()[1]))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    mask: Mask | Tensor | None,
    backend: str = "auto",
    **extras: Any,
) -> Tensor:
    """`backend` yields to one that seqweave was told."""
    return attention(
        *[each.transpose(1, 2) for each in (query, key, value)],
        mask=mask,
        scale=options.get("scaling"),
        dropout_p=options.get("dropout", 0),
        backend=backend if scope.state.scope.backend == "auto" else None,
        **extras,
    )


def _fused(
    function: Any,
    name: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    options: dict[str, Any],
) -> Tensor | None:
    """Takes `[batch, heads, length, head size]`, and gives `[batch, length, heads, head size]`."""
    if options.get("block_table") is not None:
        return None
    if (bias := options.get("position_bias")) is not None:
        return _with_bias(function, module, query, key, value, mask, bias, options)
    attend = partial(_attend, query, key, value, options)
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if function is _FLASH:
        return _flash(name, module, query, key, value, mask, causal, options)
    if mask is not None and not (isinstance(mask, Tensor) and _is_constant_bias(mask, function)):
        return None
    if function is _SDPA:
        # transformers refuses a softcap, and calls whatever the user has put in SDPA's place.
        if softcap is not None or functional.scaled_dot_product_attention is not BUILTIN_SDPA:
            return None
        if mask is None and causal and (queries := query.size(2)) > 1:
            return attend(_CAUSAL) if queries == key.size(2) else None
        return attend(mask)
    if function is _FLEX:
        if mask is None or options.get("dropout"):
            return None
        return attend(mask, "flex", softcap=softcap, sinks=sinks)
    read, config = eager_options(function), getattr(module, "config", None)
    if read is None or options.get("output_attentions", getattr(config, "output_attentions", 0)):
        return None
    sinks = module.sinks if "sinks" in read else None
    return attend(mask, softcap=softcap if "softcap" in read else None, sinks=sinks)


def _with_bias(
    function: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    bias: Tensor,
    options: dict[str, Any],
) -> Tensor | None:
    """T5's eager function. The others reach SDPA, whose rule takes a bias by rows."""
    if not _is_eager(function) or "position_bias" not in (eager_options(function) or ()):
        return None
    if options.get("output_attentions", getattr(module.config, "output_attentions", False)):
        return None
    return _attend(query, key, value, options, bias if mask is None else bias + mask)


def _is_constant_bias(mask: Tensor, function: Any) -> bool:
    if not torch.compiler.is_dynamo_compiling():
        if isinstance(mask, Lazy):
            return mask.structure is not None
        if function is _FLEX:
            return False
    return not mask.requires_grad and (mask.is_floating_point() or function is _SDPA)


def _flash(
    name: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    valid: Tensor | None,
    causal: bool,
    options: dict[str, Any],
) -> Tensor | None:
    """Its mask is `valid`, `[batch, keys]`. Without one, the keywords may part documents."""
    (batch, _, queries, _), keys = query.shape, key.size(2)
    window, positions = options.get("sliding_window"), options.get("position_ids")
    lengths: list[Any] = [options.get(each) for each in ("cu_seq_lens_q", "cu_seq_lens_k")]
    longest = [options.get(each) for each in ("max_length_q", "max_length_k")]
    if isinstance(window, tuple) or not is_stock(
        getattr(flash_attention, "_flash_attention_forward", None)
    ):
        return None
    mask: Mask | None = _CAUSAL if causal else None
    if window is not None and keys > window:
        mask = SlidingWindow(window - 1, 0 if causal else window - 1)
    if valid is not None:
        flags = on_host(valid).bool()
        # Its window counts only the valid tokens, which is the same unless padding lies between.
        runs = flags.diff(prepend=torch.zeros_like(flags[:, :1])).sum(-1)
        if flags.shape != (batch, keys) or (window is not None and not holds(runs <= 2)):
            return None
        mask = both(mask, KeyPadding(flags))
    elif all(each is not None for each in lengths + longest):
        ends, key_ends = map(on_host, lengths)
        if batch > 1 or ends.shape != key_ends.shape or not holds(ends == key_ends):
            return None
        mask = both(mask, Documents(ends.diff()))
    elif positions is not None and batch == 1 and positions.size(-1) > 1:
        places = on_host(positions)
        starts = places == places.min()
        if places.dim() != 2 or (queries != keys and not holds(places.diff() == 1)):
            return None
        mask = both(mask, documents(starts)) if queries == keys else mask
    if dtype := get_target_dtype(query, module):
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    out = _attend(
        *(query, key, value, options, mask),
        _FLASH_BACKENDS.get(name, "auto"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    if valid is not None and (queries == keys or (causal and queries > 1)):
        out = out * valid[:, -queries:, None, None]  # it leaves padded rows zero
    return out
