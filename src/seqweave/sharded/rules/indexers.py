"""Indexers, as DeepSeek V3.2's: each query scores all keys, and attends to its best ones.

A rank scores its own queries against all the indexer's keys, which are narrow. The scores, the
chosen indices and the mask made of them stay sharded by rows, so nothing is length by length.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from seqweave import _torch
from seqweave.attention import attention
from seqweave.masks.mask import Mask
from seqweave.models import hooks
from seqweave.sdpa_call import sharded_sdpa
from seqweave.sharded import guards
from seqweave.sharded.rulebook import Function, host_rule, rule, spellings
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import (
    Sharded,
    align,
    as_shards,
    dispatch,
    mark,
    on_plain_shards,
    take,
    whole,
)

_COMPARISONS = "lt le gt ge sub __lt__ __le__ __gt__ __ge__ __sub__"
_OUTER = frozenset(function for name in _COMPARISONS.split() for function in spellings(name))


def install(model: nn.Module, undo: ExitStack) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):
            hooks.override(module, "forward", _on_own_queries, undo=undo)


def _on_own_queries(module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    # The compiler cannot trace rules under a mode. It fuses a comparison with the cut of its rows.
    for each in () if is_dynamo_compiling() else (*args, *kwargs.values()):
        if isinstance(each, Sharded):
            with _OwnRows(each.sharding):
                return forward(*args, **kwargs)
    return forward(*args, **kwargs)


class _OwnRows(TorchFunctionMode):
    """Shards a whole column of positions as it meets a row of them, to make a causal mask."""

    def __init__(self, sharding: Sharding) -> None:
        super().__init__()
        self.sharding = sharding

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _OUTER and len(args) == 2 and type(args[0]) is type(args[1]) is Tensor:
            args = self._own(args[0], args[1]), self._own(args[1], args[0])
        return function(*args, **(kwargs or {}))

    def _own(self, column: Tensor, row: Tensor) -> Tensor:
        is_column = column.dim() > 1 and column.shape[-2:] == (self.sharding.length, 1)
        if not (is_column and row.dim() > 0 and row.size(-1) > 1):
            return column
        rows = self.sharding.at(column.dim() - 2)
        with as_shards():
            return mark(take(column, rows).clone(), rows)


@host_rule("transformers:prepare_indexer_keys", "transformers:prepare_compression_groups")
@host_rule(*[f"torch:{name}" for name in _torch.kernels.FLEX_LIST_FUNCTIONS])
def on_wholes(function: Function, *args: Any, **kwargs: Any) -> Any:
    """An indexer's keys are narrow and a `BlockMask`'s lists are short, so all ranks get them."""
    return function(*whole(args), **whole(kwargs))


@host_rule("transformers:build_selection_mask")
def selection_mask(function: Function, topk_indices: Tensor, kv_length: int) -> Any:
    if not _by_rows(topk_indices):
        return NotImplemented
    return _same_rows(function(topk_indices, kv_length), topk_indices)


@host_rule("transformers:build_attention_mask_from_topk")
def attention_mask(
    function: Function, config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not _by_rows(topk_indices):
        return NotImplemented
    mask = function(config, topk_indices, *args, **kwargs)
    return None if mask is None else _same_rows(mask, topk_indices)


@rule("cumsum_")
def cumsum_in_place(function: Function, tensor: Sharded, dim: int, **options: Any) -> Any:
    """Along each query's sorted scores, to choose its best share of the keys."""
    if dim % tensor.dim() == tensor.sharding.dim:
        return NotImplemented
    guards.check_write(tensor)
    function(tensor, dim, **options)
    return tensor


@rule("scaled_dot_product_attention")
def sdpa_with_own_rows(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """The keys come to the mask's rows, which together would be length by length."""
    if isinstance(attn_mask, Mask) and _holds_shards(attn_mask):
        arguments = query, key, value, _gathered(attn_mask), dropout_p, is_causal
        return dispatch(function, *arguments, **options)
    if not (_by_rows(query) and _by_rows(attn_mask)) or dropout_p or is_causal:
        return NotImplemented
    assert isinstance(query, Sharded)
    if attn_mask.requires_grad or attn_mask.sharding.length != query.sharding.length:
        return NotImplemented
    rows = align(attn_mask, query.sharding.at(attn_mask.dim() - 2), function)
    attend = on_plain_shards(sharded_sdpa)
    out = attend(None, None, None, query, whole(key), whole(value), rows, 0.0, False, **options)
    return _same_rows(out, query)


@rule(attention)
def attention_with_sharded_blocks(function: Function, *tensors: Tensor, **options: Any) -> Any:
    """A `BlockSparse` that the model made from pooled queries. Its flags are few."""
    mask = options.get("mask")
    if not isinstance(mask, Mask) or not _holds_shards(mask):
        return NotImplemented
    return dispatch(function, *tensors, **{**options, "mask": _gathered(mask)})


def _holds_shards(mask: Mask) -> bool:
    return Sharded in [type(each) for each in mask.data]


def _gathered(mask: Mask) -> Mask:
    return Mask(mask.spec, whole(mask.data), mask.traced)


def _by_rows(tensor: Any) -> bool:
    return isinstance(tensor, Sharded) and tensor.sharding.dim == tensor.dim() - 2


def _same_rows(result: Tensor, like: Any) -> Tensor:
    return mark(result, like.sharding.at(result.dim() - 2))
