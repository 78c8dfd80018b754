"""Rules for attention, the one operation that the ranks compute together."""

from __future__ import annotations

from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqweave.attention import Joint
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Mask
from seqweave.models.manual.forward_pass import Placed
from seqweave.sdpa_call import sharded_sdpa
from seqweave.sharded import runs
from seqweave.sharded.rulebook import Function
from seqweave.sharded.rules.elementwise import broadcast_part, broadcasts
from seqweave.sharded.tensor import (
    Sharded,
    align,
    as_wholes,
    mark,
    on_plain_shards,
    whole_shape,
)


def sdpa(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    tensors = query, key, value
    lead = query if type(query) is Sharded else key if type(key) is Sharded else value
    if type(lead) is not Sharded:
        return NotImplemented
    sharding, back = lead.sharding, lead.sharding.dim - lead.ndim
    attend = on_plain_shards(sharded_sdpa)
    # `attention` gives a mask no gradient, so a learned bias needs torch's own kernel.
    structured = isinstance(attn_mask, Mask)
    learned = getattr(attn_mask, "requires_grad", False) and torch.is_grad_enabled()
    if back < -2:  # the samples or heads are shared out, so each rank has whole sequences
        if dropout_p or structured or not broadcasts(tensors, sharding, back):
            return NotImplemented
        parts = [broadcast_part(each, sharding, back, function) for each in (*tensors, attn_mask)]
        ours = partial(attend, None, None, None)
        local = partial(_torch_sdpa, function) if learned or not sharding.owned else ours
        out = local(*parts, 0.0, is_causal, **options)
        return mark(out, sharding.at(out.dim() + back))
    if learned:  # each rank takes its rows of the bias, and all keys
        if lead is not query or back != -2 or dropout_p or is_causal:
            return NotImplemented
        rows = broadcast_part(attn_mask, sharding, back, function)
        whole = [align(each, None, function) for each in (key, value)]
        out = _torch_sdpa(function, query, *whole, rows, **options)
        return mark(out, sharding.at(out.dim() + back))
    if not (sides := _sides(function, query, key, value, -2)):
        return NotImplemented
    mask: Any = align(attn_mask, None, function) if isinstance(attn_mask, Tensor) else attn_mask
    placed: Placed = sharding.cp, *sides[:2]
    rows_alike = mask is None or (not structured and (mask.dim() < 2 or mask.size(-2) == 1))
    whole_keys = not isinstance(key, Sharded) and not isinstance(value, Sharded)
    if whole_keys and rows_alike and not dropout_p and not is_causal:
        placed = None, None, None  # no row depends on its position, so the ranks need not meet
    out = attend(*placed, *sides[2:], mask, dropout_p, is_causal, **options)
    return mark(out, sharding.at(out.ndim - 2)) if lead is query else out


def _torch_sdpa(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if query.numel() and key.numel() and value.numel():
        return function(query, key, value, mask, *args, **kwargs)
    with sdpa_kernel(SDPBackend.MATH):  # torch 2.11's fused CPU kernel divides by zero
        out = function(query, key, value, mask, *args, **kwargs)
    # torch leaves the mask out of an empty result's graph, but all ranks need the same backward.
    return out if mask is None or out.numel() else out + mask.sum()


def attention(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cp: Any,
    layout: Layout | None,
    kv_layout: Layout | None,
    joint: Joint | None,
    **options: Any,
) -> Any:
    """`seqweave.attention`, as the model calls it on one device."""
    lead: Any = query if isinstance(query, Sharded) else key if isinstance(key, Sharded) else value
    own, ours = lead.sharding, lead.sharding.cp
    if layout is not None or kv_layout is not None or cp not in (None, ours):
        raise ValueError(
            "the model passes its own cp or layout to attention, but with no plan seqweave chooses "
            "both; drop them, or pass plan="
        )
    if isinstance(joint, Joint):
        order = 1 if joint.strategy == "front" else -1
        pairs = (joint.query, query), (joint.key, key), (joint.value, value)
        with as_wholes():
            return function(*(torch.cat(pair[::order], 1) for pair in pairs), **options)
    if joint is not None or not (sides := _sides(function, query, key, value, -3)):
        return NotImplemented
    layout, kv_layout, *shards = sides
    for name in ("mask", "sinks"):
        if isinstance(options[name], Sharded):
            options[name] = align(options[name], None, function)
    result = on_plain_shards(function)(
        *shards, cp=ours, layout=layout, kv_layout=kv_layout, **options
    )
    if lead is not query:
        return result
    # An alias, since the op's own backward must not find its saved output marked.
    if options["return_lse"]:
        return mark(result[0][...], own), mark(result[1][...], own.at(2))
    return mark(result[...], own)


def multi_head(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own code past its opening dispatch, so that the rules meet each of its steps."""
    if torch.compiler.is_compiling():
        return NotImplemented
    source = functional.multi_head_attention_forward
    names = {**source.__globals__, "has_torch_function": lambda _: False}
    with as_wholes():
        return FunctionType(source.__code__, names, argdefs=source.__defaults__)(*args, **kwargs)


def _sides(
    function: Function, query: Tensor, key: Tensor, value: Tensor, back: int
) -> tuple[Layout, Layout, Tensor, Tensor, Tensor] | None:
    """Both layouts and the three shards, if only the tokens, at `back`, are sharded."""
    found: list[Any] = []
    for each in (query, key, value):
        found.append(each.sharding if isinstance(each, Sharded) else None)
        if found[-1] is not None and found[-1].dim - each.ndim != back:
            return None
    queries, keys = found[0], found[2] if found[1] is None else found[1]
    ranks = (keys if queries is None else queries).cp.size
    if found[1] is None or found[2] is None or found[1].owners is not found[2].owners:
        if whole_shape(key)[back] != whole_shape(value)[back]:
            return None
        if keys is not None:
            key = align(key, keys.at(key.dim() + back), function)
            value = align(value, keys.at(value.dim() + back), function)
    layout = runs.replicated(query.size(back), ranks) if queries is None else queries.layout
    kv_layout = runs.replicated(key.size(back), ranks) if keys is None else keys.layout
    return layout, kv_layout, query, key, value
