"""transformers' mask builders, such that in a parallel call none builds `[length, length]`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import (
    eager_mask,
    flash_attention_mask,
    flex_attention_mask,
    sdpa_mask,
)

from seqweave import _torch, limits
from seqweave.host_copies import remember
from seqweave.integrations.transformers import call_tokens, mask_functions
from seqweave.integrations.transformers.mask_copies import on_host
from seqweave.integrations.transformers.stock import if_stock
from seqweave.markers import marker
from seqweave.masks.mask import (
    Causal,
    KeyPadding,
    Mask,
    MaskFunction,
    SlidingWindow,
    evaluate_traced,
)
from seqweave.sharded.entrances import sharding_of
from seqweave.sharded.lazy import Contents, Lazy
from seqweave.sharded.redistribute import take
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import from_local

_CAUSAL = Causal()
_EVERYTHING = SlidingWindow(limits.TOKENS, limits.TOKENS)
_SDPA, _EAGER, _FLASH, _FLEX = if_stock(
    sdpa_mask, eager_mask, flash_attention_mask, flex_attention_mask
)


def in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `AttentionMaskInterface.__getitem__`. It changes only parallel calls."""

    def get_builder(self: Any, name: str) -> Callable[..., Any]:
        builder = original(self, name)
        if call_tokens.running() is None:
            return builder
        if builder is _FLASH:
            return _valid_keys
        if builder is _SDPA or builder is _EAGER or builder is _FLEX:
            return partial(_lazily, builder)
        return builder

    return get_builder


def _valid_keys(*, attention_mask: Tensor | None = None, kv_length: int, **given: Any) -> Any:
    if attention_mask is None or torch.compiler.is_compiling():
        return flash_attention_mask(attention_mask=attention_mask, kv_length=kv_length, **given)
    copy = on_host(attention_mask)
    valid = flash_attention_mask(attention_mask=copy, kv_length=kv_length, **given)
    return None if valid is None else remember(attention_mask[:, -kv_length:], valid)


def _lazily(builder: Callable[..., Any], **given: Any) -> Any:
    batch, queries, keys = given["batch_size"], given["q_length"], given["kv_length"]
    first_query, first_key = given.get("q_offset", 0), given.get("kv_offset", 0)
    padding, function = given.get("attention_mask"), given.get("mask_function")
    stop = first_key + keys
    regular = padding is None or (padding.dim() == 2 and padding.size(1) >= stop)
    if function is None or isinstance(first_query, Tensor) or not regular:  # as with a static cache
        return builder(**given)
    padding = None if padding is None else on_host(padding)
    if _is_skipped(builder, given, padding):
        return None

    structure, exact = mask_functions.read(function, batch, first_key, stop)
    aligned = first_query + queries == stop  # as seqweave's masks take the rows to be
    if structure is not None and not aligned:
        structure, exact = None, False
    if not exact:
        vmap = bool(given.get("use_vmap")) and mask_functions.tree_of(function) is None
        structure = mask_functions.both(structure, MaskFunction(partial(_evaluated, given, vmap)))
    blind = not exact
    if padding is not None:
        valid = padding[:, first_key:stop].bool().expand(batch, keys)
        if torch.compiler.is_compiling() or not valid.all():
            blind = blind or not aligned or _may_blind(structure, valid, queries)
            structure = mask_functions.both(structure, KeyPadding(valid))
    structure = _EVERYTHING if structure is None else structure
    shape, device = (batch, 1, queries, keys), given.get("device", "cpu")
    if torch.compiler.is_dynamo_compiling():  # the backend drops a tensor that nothing reads
        dense = _build(eager_mask if builder is flex_attention_mask else builder, given, None)
        structure = evaluate_traced(structure, shape, device) if structure.traced else structure
        return _with_structure(dense, structure.spec, structure.data, blind)
    tokens: Any = call_tokens.running()
    layout = None if builder is flex_attention_mask else tokens.layout_of(queries)
    sharding = None if layout is None else sharding_of(tokens.ranks, layout, 2)
    dtype = given.get("dtype", torch.float32) if builder is eager_mask else torch.bool
    contents = Contents(partial(_build, builder, given, sharding), structure, blind, sharding)
    return Lazy(shape, torch.empty((), dtype=dtype, device=device), contents)


def _may_blind(structure: Mask | None, valid: Tensor, queries: int) -> bool:
    """Whether this padding may leave a row with no key. Without it, each row sees its own."""
    if torch.compiler.is_compiling():
        return True
    all_see_the_first = structure is None or structure.spec == _CAUSAL.spec
    return not (valid[:, -queries:].all() or (all_see_the_first and valid[:, 0].all()))


@marker(lambda dense, *_: dense.view_as(dense))
def _with_structure(dense: Tensor, spec: str, data: Any, has_blind_rows: bool) -> Tensor:
    contents = Contents(lambda: dense, Mask(spec, tuple(data)), has_blind_rows)
    return Lazy(dense.shape, torch.empty((), dtype=dense.dtype, device=dense.device), contents)


def _is_skipped(builder: Any, given: dict[str, Any], padding: Tensor | None) -> bool:
    """Whether transformers would build no mask, which leaves the choice to the layer."""
    if builder is flex_attention_mask:
        return False
    # Without a dimension for the rows, this is only a view of the padding.
    cheap = {"mask_function": _every_key, "attention_mask": padding, "use_vmap": False}
    if builder is eager_mask:
        cheap["allow_is_causal_skip"] = False
    return sdpa_mask(**{**given, **cheap, "device": "cpu"}) is None


def _every_key(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
    return key >= 0


def _evaluated(
    given: dict[str, Any], vmap: bool, batch: Tensor, _: Tensor, row: Tensor, key: Tensor
) -> Tensor:
    row, key = row + given.get("q_offset", 0), key + given.get("kv_offset", 0)
    indices = batch, row.new_zeros(1, 1, 1, 1), row, key
    if not vmap:
        return given["mask_function"](*indices)
    indices = torch.broadcast_tensors(*indices)
    with _torch.autograd.vmap_allowed(), masking_utils.TransformGetItemToIndex():
        visible = torch.vmap(given["mask_function"])(*[each.flatten() for each in indices])
    return visible.view(indices[0].shape)


def _build(builder: Any, given: dict[str, Any], sharding: Sharding | None) -> Any:
    """With a sharding of the tokens, each rank builds only its rows."""
    given = {**given, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if sharding is None:
        return builder(**given)
    rows = torch.arange(sharding.length, device=given.get("device")) + given.get("q_offset", 0)
    rows, function = take(rows, sharding.at(0)), given["mask_function"]

    def of_own_rows(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return function(batch, head, rows[row], key)

    own = {"q_length": sharding.owned, "q_offset": 0, "mask_function": of_own_rows}
    return from_local(builder(**{**given, **own}), sharding)
