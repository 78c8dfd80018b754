"""Rules for attention, the one operation that the ranks compute together."""

from __future__ import annotations

from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqweave import scope
from seqweave.attention import Joint, attention
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Mask
from seqweave.ops.attention.op import TRACED, arguments_of
from seqweave.ops.refusal import refuse
from seqweave.sdpa_call import sharded_sdpa
from seqweave.sharded import gradients, runs
from seqweave.sharded.recipes import Recipe
from seqweave.sharded.redistribute import align, all_gather
from seqweave.sharded.rulebook import Function, collective, decomposition, recipe
from seqweave.sharded.rules.elementwise import broadcast_part, broadcasts
from seqweave.sharded.tensor import Sharded, from_local, to_local

_SDPA = "scaled_dot_product_attention"
_OWN_LAYOUT = (
    "the model passes its own cp or layout to attention, but with no plan seqweave chooses both; "
    "drop them, or pass plan="
)


@recipe(_SDPA)
def usual_sdpa(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    """With no tensor as the mask, and all the shards where they are needed."""
    if not (placed := _placed(function, query, key, value, attn_mask, -2)):
        return NotImplemented
    cp, layout, kv_layout = placed.values()
    return _attending(partial(sharded_sdpa, cp, layout, kv_layout), query, cp)


@recipe(attention)
def usual_attention(
    function: Function, query: Tensor, key: Tensor, value: Tensor, *, mask: Any, **options: Any
) -> Any:
    unusual = "cp", "layout", "kv_layout", "joint", "sinks"
    if options["return_lse"] or any(options[name] is not None for name in unusual):
        return NotImplemented
    if not (placed := _placed(function, query, key, value, mask, -3)):
        return NotImplemented
    return _attending(lambda *args, **named: function(*args, **named | placed), query, placed["cp"])


def _placed(
    function: Function, query: Tensor, key: Tensor, value: Tensor, mask: Any, back: int
) -> dict[str, Any]:
    """The context and layouts, if the mask is structured and no operand needs to move first."""
    if mask is not None and not (isinstance(mask, Mask) and Sharded not in map(type, mask.data)):
        return {}
    if not (isinstance(key, Sharded) and isinstance(value, Sharded)):
        return {}
    if not query.ndim == key.ndim == value.ndim == 4 or not key.sharding.same_as(value.sharding):
        return {}
    if not (sides := _sides(function, query, key, value, back)):
        return {}
    return {"cp": key.sharding.cp, "layout": sides[0], "kv_layout": sides[1]}


def _attending(attend: Function, query: Tensor, cp: ContextParallel) -> Recipe:
    if isinstance(query, Sharded):
        return Recipe(query.sharding, instead=attend)
    return Recipe(None, instead=lambda *a, **named: gradients.finished(attend(*a, **named), cp))


@collective(_SDPA)
def sdpa(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    tensors = query, key, value
    if (lead := _lead(*tensors)) is None:
        return NotImplemented
    sharding, back = lead.sharding, lead.sharding.dim - lead.ndim

    def part(each: Any) -> Any:
        return each if each is None else align(each, broadcast_part(each, sharding, back), function)

    # `attention` gives a mask no gradient, so a learned bias needs torch's own kernel.
    structured, alone = isinstance(attn_mask, Mask), partial(sharded_sdpa, None, None, None)
    learned = getattr(attn_mask, "requires_grad", False) and torch.is_grad_enabled()
    by_rows = isinstance(attn_mask, Sharded) and attn_mask.sharding.dim == attn_mask.ndim - 2
    if back < -2:  # the samples or heads are shared out, so each rank has whole sequences
        if dropout_p or structured or not broadcasts(tensors, sharding, back):
            return NotImplemented
        attend = partial(_torch_sdpa, function) if learned or not sharding.owned else alone
        out = attend(*map(part, (*tensors, attn_mask)), 0.0, is_causal, **options)
        return from_local(out, sharding.at(out.ndim + back))
    own_rows = lead is query and back == -2 and not dropout_p and not is_causal
    if own_rows and (learned or by_rows):  # all-gather K/V, so that the mask stays sharded by rows
        keys = [align(each, None, function if learned else None) for each in (key, value)]
        attend = partial(_torch_sdpa, function) if learned else alone
        out = attend(lead.local, *keys, part(attn_mask), **options)
        return from_local(out, sharding.at(out.ndim + back))
    if learned or not (sides := _sides(function, query, key, value, -2)):
        return NotImplemented
    mask = _whole_mask(attn_mask, function)
    placed: tuple[Any, Any, Any] = sharding.cp, sides[0], sides[1]
    rows_alike = mask is None or (not structured and (mask.ndim < 2 or mask.size(-2) == 1))
    if own_rows and rows_alike and _lead(key, value) is None:
        placed = None, None, None  # no row depends on its position, so the ranks need not meet
    out = sharded_sdpa(*placed, *sides[2:], mask, dropout_p, is_causal, **options)
    return from_local(out, sharding.at(out.ndim - 2)) if lead is query else out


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
    # torch leaves the operands out of an empty result's graph, but all ranks need one backward.
    given = [each for each in (query, key, value, mask) if each is not None and each.requires_grad]
    return out if out.numel() else out + sum(each.sum() for each in given)


@decomposition(attention)
def joined(function: Function, *tensors: Tensor, joint: Any, **options: Any) -> Any:
    """Tokens that every rank has whole are shared out as the others are."""
    if not isinstance(joint, Joint):
        return NotImplemented
    order = 1 if joint.strategy == "front" else -1
    pairs = zip((joint.query, joint.key, joint.value), tensors, strict=True)
    return function(*(torch.cat(pair[::order], 1) for pair in pairs), **options)


@collective(attention)
def attend(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cp: Any,
    layout: Layout | None,
    kv_layout: Layout | None,
    mask: Any,
    sinks: Any,
    **options: Any,
) -> Any:
    """`seqweave.attention`, as the model calls it on one device."""
    if (lead := _lead(query, key, value)) is None:
        return NotImplemented
    own = lead.sharding
    if layout is not None or kv_layout is not None or cp not in (None, own.cp):
        raise ValueError(_OWN_LAYOUT)
    if not (sides := _sides(function, query, key, value, -3)):
        return NotImplemented
    layout, kv_layout, *shards = sides
    options.update(mask=_whole_mask(mask, function), sinks=all_gather(sinks))
    result = function(*shards, cp=own.cp, layout=layout, kv_layout=kv_layout, **options)
    if lead is not query:
        return result
    if options["return_lse"]:
        return from_local(result[0], own), from_local(result[1], own.at(2))
    return from_local(result, own)


@decomposition(*TRACED)
def traced_attention(function: Function, *args: Any) -> Any:
    """The tracer has read `seqweave.attention` down to its op."""
    return NotImplemented if _lead(*args[:3]) is None else as_call(attention, *args)


def as_call(attend: Function, *flat: Any) -> Any:
    """The op's results, from a function that is called as `seqweave.attention` is."""
    given = arguments_of(*flat)
    if given.deferred_error or given.layout_spec or given.kv_layout_spec:
        refuse(given.deferred_error or _OWN_LAYOUT)
    mask = Mask(given.mask_spec, tuple(given.mask_data)) if given.mask_spec else None
    with scope.entered(scope.state.scope._replace(layer=given.layer, router=None)):
        result = attend(
            *given.shards,
            mask=given.mask_data[0] if given.mask_spec == "dense" else mask,
            joint=Joint(*given.joint, given.joint_strategy) if given.joint_strategy else None,  # type: ignore[arg-type,call-arg]
            scale=given.scale,
            dropout_p=given.dropout_p,
            softcap=given.softcap,
            sinks=given.sinks,
            backend=given.backend,
            return_lse=given.return_lse,
        )
    if result is NotImplemented:
        return result
    out, lse = result if given.return_lse else (result, None)
    unread = None, [None]  # what the op keeps for its backward
    return out, None if lse is None else lse.transpose(1, 2)[..., None], *unread


@decomposition("multi_head_attention_forward")
def multi_head(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own code past its opening dispatch, so that the rules meet each of its steps."""
    source = functional.multi_head_attention_forward
    names = {**source.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(source.__code__, names, argdefs=source.__defaults__)(*args, **kwargs)


def _lead(*tensors: Tensor) -> Sharded | None:
    return next((each for each in tensors if type(each) is Sharded), None)


def _whole_mask(mask: Any, function: Function) -> Any:
    """A `BlockSparse` that the model made from pooled queries has few flags, so that is quiet."""
    if isinstance(mask, Mask) and Sharded in map(type, mask.data):
        return Mask(mask.spec, tuple(map(all_gather, mask.data)), mask.traced)
    return align(mask, None, function) if isinstance(mask, Sharded) else mask


def _sides(
    function: Function, query: Tensor, key: Tensor, value: Tensor, back: int
) -> tuple[Layout, Layout, Tensor, Tensor, Tensor] | None:
    """Both layouts and the three shards, if only the tokens, at `back`, are sharded."""
    sharded = [each for each in (query, key, value) if type(each) is Sharded]
    cp = sharded[0].sharding.cp
    if any(each.sharding.dim - each.ndim != back or each.sharding.cp is not cp for each in sharded):
        return None
    if key.shape[back] != value.shape[back]:
        return None
    if (lead := _lead(key, value)) is None:
        kv_layout = runs.replicated(key.size(back), cp.size)
    else:
        keys = lead.sharding
        key, value = (align(each, keys.at(each.ndim + back), function) for each in (key, value))
        kv_layout = keys.layout
    is_whole = type(query) is not Sharded
    layout = runs.replicated(query.size(back), cp.size) if is_whole else sharded[0].sharding.layout
    return layout, kv_layout, to_local(query), key, value
