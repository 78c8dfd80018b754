"""Rules for attention, the one operation that the ranks compute together."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave import learned_bias, scope
from seqweave.attention import Joint, attention
from seqweave.call import note_causal
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Mask
from seqweave.masks.samples import of_samples
from seqweave.multi_head import opened
from seqweave.ops.attention.op import TRACED, arguments_of
from seqweave.ops.refusal import refuse
from seqweave.sdpa_call import sharded_sdpa
from seqweave.sharded import gradients, runs
from seqweave.sharded.recipes import Recipe
from seqweave.sharded.redistribute import align, all_gather
from seqweave.sharded.rulebook import Function, collective, decomposition, recipe
from seqweave.sharded.rules.elementwise import broadcast_part, broadcasts
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, to_local

_SDPA = "scaled_dot_product_attention"
_multi_head = opened()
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
    attend = partial(sharded_sdpa, cp, layout, kv_layout)
    is_causal = args[1] if len(args) > 1 else options.get("is_causal")
    return _attending(attend, query, cp, bool(is_causal))


@recipe(attention)
def usual_attention(
    function: Function, query: Tensor, key: Tensor, value: Tensor, *, mask: Any, **options: Any
) -> Any:
    unusual = "cp", "layout", "kv_layout", "joint", "sinks"
    if options["return_lse"] or any(options[name] is not None for name in unusual):
        return NotImplemented
    if not (placed := _placed(function, query, key, value, mask, -3)):
        return NotImplemented

    def attend(*args: Any, **named: Any) -> Any:
        if named["is_causal"] or "causal" in getattr(named["mask"], "spec", ""):
            note_causal()
        return function(*args, **named | placed)

    return _attending(attend, query, placed["cp"])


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


def _attending(
    attend: Function, query: Tensor, cp: ContextParallel, is_causal: bool = False
) -> Recipe:
    def causally(*args: Any, **named: Any) -> Any:
        note_causal()
        return attend(*args, **named)

    if isinstance(query, Sharded):
        return Recipe(query.sharding, instead=causally if is_causal else attend)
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

    structured, learned = isinstance(attn_mask, Mask), _is_learned(attn_mask)
    alone: Function = partial(sharded_sdpa, None, None, None)
    if back < -2:  # the samples or heads are shared out, so each rank has whole sequences
        if not broadcasts(tensors, sharding, back):
            return NotImplemented
        if structured and (back != -4 or (attn_mask := _own_samples(attn_mask, sharding)) is None):
            return NotImplemented
        shards, mask = list(map(part, tensors)), attn_mask if structured else part(attn_mask)
        if not sharding.owned:
            out = _for_no_sample(shards, None if structured else mask, dropout_p, options)
        else:
            with _alone(sharding):
                out = alone(*shards, mask, dropout_p, is_causal, **options)
        return from_local(out, sharding.at(out.ndim + back))
    own_rows = lead is query and back == -2 and not is_causal
    if own_rows and (learned or _is_by_rows(attn_mask)):
        # All-gather K/V, so that the mask stays sharded by rows.
        with _alone(sharding):
            out = alone(
                lead.local,
                all_gather(key),
                all_gather(value),
                part(attn_mask),
                dropout_p,
                **options,
            )
        return from_local(out, sharding.at(out.ndim + back))
    if learned or not (sides := _sides(function, query, key, value, -2)):
        return NotImplemented
    mask = _whole_mask(attn_mask, function)
    placed: tuple[Any, Any, Any] = sharding.cp, sides[0], sides[1]
    rows_alike = mask is None or (not structured and (mask.ndim < 2 or mask.size(-2) == 1))
    if own_rows and rows_alike and not dropout_p and _lead(key, value) is None:
        placed = None, None, None  # no row depends on its position, so the ranks need not meet
    out = sharded_sdpa(*placed, *sides[2:], mask, dropout_p, is_causal, **options)
    return from_local(out, sharding.at(out.ndim - 2)) if lead is query else out


def _is_learned(mask: Any) -> bool:
    return getattr(mask, "requires_grad", False) and torch.is_grad_enabled()


def _is_by_rows(mask: Any) -> bool:
    return isinstance(mask, Sharded) and mask.sharding.dim == mask.ndim - 2


def _alone(sharding: Sharding) -> AbstractContextManager[None]:
    """For a call in which each rank attends by itself."""
    return scope.entered(scope.state.scope._replace(stream=sharding.cp.rank))


def _own_samples(mask: Mask, sharding: Sharding) -> Mask | None:
    whole = Mask(mask.spec, tuple(map(all_gather, mask.data)))
    return of_samples(whole, sharding.owners.positions(torch.device("cpu")))


def _for_no_sample(shards: Any, mask: Any, dropout_p: float, options: Any) -> Tensor:
    if dropout_p:
        torch.randint(2**62, (), device="cpu")  # the others' seed, so the generators stay alike
    return learned_bias.on_any_shard(*shards, mask, **options)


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
    if own.dim == 0:
        return _by_samples(function, (query, key, value), own, mask, all_gather(sinks), options)
    by_rows = lead is query and own.dim == 1 and not options["is_causal"]
    if by_rows and (_is_learned(mask) or _is_by_rows(mask)):
        rows = align(mask, broadcast_part(mask, own, -2), function)
        given = map(all_gather, (key, value))
        with _alone(own):
            result = function(lead.local, *given, mask=rows, sinks=all_gather(sinks), **options)
        return _placed_results(result, own, 2)
    if _is_learned(mask) or not (sides := _sides(function, query, key, value, -3)):
        return NotImplemented
    layout, kv_layout, *shards = sides
    options.update(mask=_whole_mask(mask, function), sinks=all_gather(sinks))
    result = function(*shards, cp=own.cp, layout=layout, kv_layout=kv_layout, **options)
    return _placed_results(result, own, 2) if lead is query else result


def _by_samples(
    function: Function, tensors: Any, own: Sharding, mask: Any, sinks: Any, options: Any
) -> Any:
    """Each rank has whole samples, so nothing travels."""
    if 0 in own.owners.counts or any(each.size(0) != own.length for each in tensors):
        return NotImplemented
    if isinstance(mask, Mask):
        if (mask := _own_samples(mask, own)) is None:
            return NotImplemented
    elif mask is not None:
        mask = align(mask, broadcast_part(mask, own, -4), function)
    shards = [align(each, own, function) for each in tensors]
    with _alone(own):
        return _placed_results(function(*shards, mask=mask, sinks=sinks, **options), own, 0)


def _placed_results(result: Any, own: Sharding, lse_dim: int) -> Any:
    if isinstance(result, Tensor):
        return from_local(result, own)
    return from_local(result[0], own), from_local(result[1], own.at(lse_dim))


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
    return _multi_head(*args, **kwargs)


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
