"""`nn.MultiheadAttention` on plain shards."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqweave import scope
from seqweave.models.manual.forward_pass import ForwardPass
from seqweave.multi_head import opened

_POSITIONAL = (
    *("query", "key", "value", "embed_dim_to_check", "num_heads", "in_proj_weight"),
    *("in_proj_bias", "bias_k", "bias_v", "add_zero_attn", "dropout_p"),
    *("out_proj_weight", "out_proj_bias"),
)


def multi_head_attention(call: ForwardPass, *args: Any, **kwargs: Any) -> Any:
    """Tensors are `[local length, batch, width]`, and masks are in global positions."""
    given = {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}
    tokens = [given["query"], given["key"], given["value"]]
    if given["need_weights"] or given["bias_k"] is not None or given["add_zero_attn"]:
        cp = call.place(tokens[0], tokens[1], 0, True)[0]
        if cp is not None and cp.size > 1:
            raise ValueError(
                f"nn.MultiheadAttention{scope.state.scope.where} runs on shards only when called "
                "with need_weights=False, and built without add_bias_kv and add_zero_attn"
            )
        scope.assign(call, "attended", True)
        return functional.multi_head_attention_forward(*args, **kwargs)

    # torch would check the masks against the shard, so they go past it. Here is_causal is a
    # promise about attn_mask, which then need not be read.
    mask = None if given["is_causal"] else _additive(given["attn_mask"], tokens[0])
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (-1, given["num_heads"]))
    if (padding := _additive(given["key_padding_mask"], tokens[0])) is not None:
        padding = padding[..., None, None, :]
        mask = padding if mask is None else mask + padding
    scope.assign(_running.cell, "value", (call, mask, bool(given["is_causal"])))
    result = _forward(**{**given, "attn_mask": None, "key_padding_mask": None, "is_causal": False})
    scope.assign(_running.cell, "value", None)
    return result


def _sdpa(query: Tensor, key: Tensor, value: Tensor, _: None, dropout_p: float, __: bool) -> Tensor:
    call, mask, is_causal = _running.cell.value
    return call.sdpa(query, key, value, mask, dropout_p, is_causal)


_running = scope.PerThread(None)
_forward = opened(scaled_dot_product_attention=_sdpa)


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)  # True hides a key
