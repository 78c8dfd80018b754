"""`flex_attention` on shards. Tokens are traded for heads, and the model's own call runs on those.

A `score_mod` may be any function, which no other kernel could take. With whole sequences on each
rank, it and the `BlockMask` see global positions as they are, and only the head is shifted.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask

from seqweave import _torch
from seqweave.ops.all_to_all import channel_share, trade
from seqweave.sharded.rulebook import Function, host_rule
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, gather_first, mark, plain, whole

_LISTS = "kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"
_WRITE_ORDERS = "dq_write_order", "dq_write_order_full", "dq_kv_order", "dq_kv_order_spt"


@host_rule("torch:flex_attention")
def flex_attention(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    tensors = [query, key, value]
    if not _shares_heads(tensors, enable_gqa):
        options = _with_whole_captures(score_mod), _own_mask(block_mask, None), scale, enable_gqa
        return gather_first(function, (*tensors, *options, *args), kwargs, "flex_attention")
    assert isinstance(query, Sharded)
    sharding, heads = query.sharding, query.size(1)
    own = channel_share(heads, sharding.cp.rank, sharding.cp.size)
    tensors = _to_heads(tensors, heads, sharding)
    if own.start == own.stop:  # more ranks than heads: one of zeros keeps every rank in backward
        tensors = [torch.nn.functional.pad(each, (0, 0, 0, 0, 0, 1)) for each in tensors]
    kept = own.stop - own.start
    own = own if kept else slice(0, 1)
    options = _own_scores(score_mod, own.start), _own_mask(block_mask, own), scale, enable_gqa
    result = function(*tensors, *options, *args, **kwargs)

    def to_tokens(tensor: Tensor | None) -> Any:
        return None if tensor is None else _to_tokens(tensor[:, :kept], heads, sharding)

    if isinstance(result, Tensor):
        return to_tokens(result)
    out, extra = result
    if isinstance(extra, Tensor):
        return to_tokens(out), to_tokens(extra)
    return to_tokens(out), AuxOutput(*[to_tokens(each) for each in extra])


@host_rule(f"torch:{_torch.kernels.FLEX_FIRST_CHECK}")
def out_of_reach(function: Function, *args: Any, **kwargs: Any) -> NoReturn:
    """Shards get this far only in a call that the rule above has not caught."""
    raise ValueError(
        "this reference to flex_attention was taken where seqweave cannot see it; keep it in "
        "the file of one of the model's modules, or import it after enable_parallelism"
    )


def _shares_heads(tensors: Sequence[Tensor], enable_gqa: bool) -> bool:
    """Whether the queries are sharded, only tokens are, and torch would accept the head counts."""
    query, key, value = tensors
    for each in tensors:
        if each.dim() != 4 or (isinstance(each, Sharded) and each.sharding.dim != 2):
            return False
    heads, kv_heads = query.size(1), key.size(1)
    grouped = heads == kv_heads or (enable_gqa and heads % kv_heads == 0)
    return isinstance(query, Sharded) and grouped and value.size(1) == kv_heads


def _to_heads(tensors: list[Tensor], heads: int, queries: Sharding) -> list[Tensor]:
    """All tokens of this rank's heads, in one round if the three have the same tokens."""
    cp, results = queries.cp, list(tensors)
    together = []
    for place, each in enumerate(tensors):
        local = plain(each) if isinstance(each, Sharded) else each
        if local.size(1) % cp.size and local.size(1) < heads:  # a share would split a group
            local = local.repeat_interleave(heads // local.size(1), dim=1)
        if not isinstance(each, Sharded):
            results[place] = local[:, channel_share(local.size(1), cp.rank, cp.size)]
        elif each.sharding == queries:
            together.append((place, local))
        else:
            (results[place],) = _trade([local], [local.size(1)], each.sharding, True)
    shards = [local for _, local in together]
    traded = _trade(shards, [each.size(1) for each in shards], queries, True)
    for (place, _), each in zip(together, traded, strict=True):
        results[place] = each
    return results


def _to_tokens(tensor: Tensor, heads: int, sharding: Sharding) -> Tensor:
    (shard,) = _trade(
        [tensor if tensor.dim() == 4 else tensor[..., None]], [heads], sharding, False
    )
    return mark(shard if tensor.dim() == 4 else shard[..., 0], sharding)


def _trade(
    tensors: list[Tensor], heads: list[int], sharding: Sharding, to_heads: bool
) -> list[Tensor]:
    """Of `[batch, heads, tokens, size]` tensors."""
    cp, flat = sharding.cp, [each.movedim(3, 1).flatten(0, 1) for each in tensors]
    traded = trade(flat, heads, cp._handle, cp.rank, sharding.layout, to_heads)
    return [
        new.unflatten(0, (old.size(0), old.size(3))).movedim(1, 3).contiguous()
        for new, old in zip(traded, tensors, strict=True)
    ]


def _own_scores(score_mod: Function | None, first_head: int) -> Function | None:
    if score_mod is None:
        return None
    modify = _with_whole_captures(score_mod)
    return lambda score, b, h, i, j: modify(score, b, h + first_head, i, j)


def _own_mask(mask: BlockMask | None, heads: slice | None) -> BlockMask | None:
    """For some heads, or all, with nothing sharded in it."""
    if mask is None:
        return None
    visible, first_head = _with_whole_captures(mask.mask_mod), 0 if heads is None else heads.start

    def cut(value: Any) -> Any:
        value = whole(value)
        per_head = isinstance(value, Tensor) and value.dim() > 2 and value.size(1) > 1
        return value[:, heads].contiguous() if per_head and heads is not None else value

    names = [*_LISTS, *[f"full_{name}" for name in _LISTS]]
    names += [name for name in _WRITE_ORDERS if hasattr(mask, name)]  # from torch 2.13
    return BlockMask(
        seq_lengths=mask.seq_lengths,
        BLOCK_SIZE=mask.BLOCK_SIZE,
        mask_mod=lambda b, h, i, j: visible(b, h + first_head, i, j),
        **{name: cut(getattr(mask, name)) for name in names},
    )


def _with_whole_captures(function: Any, depth: int = 8) -> Any:
    """A closure that indexes a sharded tensor by position needs all of it."""
    if isinstance(function, Sharded):
        return whole(function)
    if torch.compiler.is_compiling() or not depth:
        return function
    if type(function) is tuple:  # as `and_masks` keeps its parts
        parts = tuple(_with_whole_captures(each, depth - 1) for each in function)
        return function if all(map(operator.is_, parts, function)) else parts
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    before = tuple(cell.cell_contents for cell in function.__closure__)
    if (after := _with_whole_captures(before, depth)) is before:
        return function
    cells = tuple(map(CellType, after))
    return FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
