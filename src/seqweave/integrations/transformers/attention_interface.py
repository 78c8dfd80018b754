"""transformers' attention functions on sharded tokens, each as one call of `seqweave.attention`.

That spares the copies of grouped K/V heads and the scores that they would build. Any other
function, and any call that is not understood here, runs as it is on the sharded tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations import flash_attention
from transformers.integrations.flash_attention import flash_attention_forward, get_target_dtype
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import AttentionInterface

from seqweave._torch.kernels import BUILTIN_SDPA
from seqweave.integrations.transformers import heads_first
from seqweave.integrations.transformers.eager_probe import eager_options
from seqweave.integrations.transformers.host_copies import on_host
from seqweave.integrations.transformers.lazy_mask import LazyMask, MaskContents, lazy_mask
from seqweave.integrations.transformers.mask_functions import both, documents, holds
from seqweave.integrations.transformers.stock import if_stock, is_stock
from seqweave.masks.mask import Causal, Documents, KeyPadding, Mask, SlidingWindow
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
_get_interface = AttentionInterface.get_interface


def get_interface(self: Any, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
    """In place of `AttentionInterface.get_interface`. It changes nothing for whole tensors."""
    return partial(_attention_forward, _get_interface(self, name, default), name)


def _attention_forward(function: Any, name: str, /, *args: Any, **options: Any) -> Any:
    if len(args) >= 4 and Sharded in (type(args[1]), type(args[2])):
        if len(args) == 4 and "attention_mask" in options:
            args = (*args, options.pop("attention_mask"))
        if len(args) == 5 and heads_first.tokens_are_sharded(*args[1:4]):
            out = _fused(function, name, *args, options)
            if out is not None:
                is_eager = not (function is _SDPA or function is _FLASH or function is _FLEX)
                return out, _lazy_weights(function, args, options) if is_eager else None
    if function is flex_attention_forward:
        args = tuple(each.contents.built() if isinstance(each, LazyMask) else each for each in args)
    return function(*args, **options)


def _lazy_weights(function: Any, args: Any, options: dict[str, Any]) -> Tensor:
    """An eager function also gives its weights, which a hook or a changed layer may read."""
    query, key = args[1:3]
    contents = MaskContents(None, False, partial(_weights, function, args, options))
    return lazy_mask((*query.shape[:3], key.size(2)), query.dtype, query.device, contents)


def _weights(function: Any, args: Any, options: dict[str, Any]) -> Tensor:
    return function(*args, **options)[1]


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
    if options.get("position_bias") is not None or options.get("block_table") is not None:
        return None
    attend = partial(
        heads_first.attend, query, key, value, options.get("scaling"), options.get("dropout", 0)
    )
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if function is _FLASH:
        return _flash(name, module, query, key, value, mask, causal, options)
    intact = isinstance(mask, LazyMask) and mask.contents.is_intact()
    structure = mask.contents.structure if intact else mask
    if not (intact or mask is None or _is_constant_bias(mask, function)):
        return None
    if function is _SDPA:
        # transformers refuses a softcap, and calls whatever the user has put in SDPA's place.
        if softcap is not None or functional.scaled_dot_product_attention is not BUILTIN_SDPA:
            return None
        if mask is None and causal and (queries := query.size(2)) > 1:
            return attend(_CAUSAL) if queries == key.size(2) else None
        return attend(structure)
    if function is _FLEX:
        if not isinstance(structure, Mask) or options.get("dropout"):
            return None
        return attend(structure, "flex", softcap=softcap, sinks=sinks)
    return _eager(function, attend, module, value, mask, structure, options)


def _is_constant_bias(mask: Any, function: Any) -> bool:
    if type(mask) is not Tensor or mask.requires_grad:
        return False
    return mask.is_floating_point() or function is _SDPA


def _eager(
    function: Any,
    attend: Callable[..., Any],
    module: Any,
    value: Tensor,
    mask: Any,
    structure: Any,
    options: dict[str, Any],
) -> Tensor | None:
    read = eager_options(function)
    config = getattr(module, "config", None)
    if read is None or options.get("output_attentions", getattr(config, "output_attentions", 0)):
        return None
    known = "scaling", "dropout", "softcap"
    if any(options.get(name) is not None for name in read if name not in known):
        return None
    softcap = options.get("softcap") if "softcap" in read else None
    sinks = module.sinks if "module.sinks" in read else None
    if sinks is not None or not (isinstance(mask, LazyMask) and mask.contents.has_blind_rows):
        return attend(structure, softcap=softcap, sinks=sinks)
    # A padded row that sees no key has equal scores there, and gets the mean of all values.
    out, lse = attend(structure, softcap=softcap, return_lse=True)
    mean = value.mean(2).repeat_interleave(out.size(2) // value.size(1), dim=1)
    return torch.where(lse.transpose(1, 2)[..., None] == -torch.inf, mean[:, None].to(out), out)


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
    if isinstance(window, tuple) or not is_stock(flash_attention._flash_attention_forward):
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
    out = heads_first.attend(
        *(query, key, value, options.get("scaling"), options.get("dropout", 0), mask),
        _FLASH_BACKENDS.get(name, "auto"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    if valid is not None and (queries == keys or (causal and queries > 1)):
        out = out * valid[:, -queries:, None, None]  # it leaves padded rows zero
    return out
