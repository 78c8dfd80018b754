"""`flex_attention` on shards. Tokens are traded for heads, and torch's own op runs on those.

A `score_mod` may be any function, which no other kernel could take. With whole sequences on each
rank, it and the `BlockMask` see global positions as they are, and only the head is shifted.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.attention import attention
from seqweave.masks.mask import BlockSparse, Mask, MaskFunction
from seqweave.ops.all_to_all import channel_share, trade
from seqweave.sharded.redistribute import align, all_gather, full_tensors
from seqweave.sharded.rulebook import Function, collective, decomposition
from seqweave.sharded.rules.stretches import spans
from seqweave.sharded.runs import is_static
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, to_local


@collective(_torch.kernels.flex_attention_op)
def flex_attention(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: tuple[Any, ...],  # its lists, and last its `mask_mod`
    scale: float,
    kernel_options: dict[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> Any:
    tensors = [query, key, value]
    if isinstance(query, Sharded) and query.sharding.dim == 0:
        rest = scale, kernel_options, score_captures, mask_captures
        return _by_samples(function, tensors, score_mod, block_mask, *rest)
    if not isinstance(query, Sharded) or any(_tokens_dim(each) != 2 for each in tensors):
        return NotImplemented
    sharding, heads = query.sharding, query.size(1)
    own = channel_share(heads, sharding.cp.rank, sharding.cp.size)
    tensors, kept = _to_heads(tensors, heads, sharding), own.stop - own.start
    if not kept:  # more ranks than heads: one of zeros keeps every rank in backward
        tensors, own = (
            [torch.nn.functional.pad(t, (0, 0, 0, 0, 0, 1)) for t in tensors],
            slice(0, 1),
        )
    *lists, mask_mod = block_mask

    def own_lists(value: Any) -> Any:
        per_head = isinstance(value, Tensor) and value.ndim > 2 and value.size(1) > 1
        return all_gather(value)[:, own].contiguous() if per_head else all_gather(value)

    score_mod, scores = _shifted(score_mod, score_captures, 2, own.start)
    mask_mod, masks = _shifted(mask_mod, mask_captures, 1, own.start)
    mask = *map(own_lists, lists), mask_mod
    out, *statistics = function(*tensors, score_mod, mask, scale, kernel_options, scores, masks)
    results = [_to_tokens(out[:, :kept], heads, sharding)]
    for each, option in zip(statistics, ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX"), strict=False):
        if kernel_options.get(option, True):
            results.append(_to_tokens(each[:, :kept], heads, sharding))
        else:  # the kernel has not written it, and nothing reads it
            unread = query.local.new_empty(query.local.shape[:-1], dtype=each.dtype)
            results.append(from_local(unread, sharding))
    return tuple(results)


def _by_samples(
    function: Function, tensors: Any, score_mod: Function, block_mask: Any, *rest: Any
) -> Any:
    """Each rank has whole samples, so only the sample's number is shifted."""
    sharding, (*lists, mask_mod), (*options, scores, masks) = tensors[0].sharding, block_mask, rest
    own = [start for rank, start, _ in spans(sharding) if rank == sharding.cp.rank]
    if len(sharding.runs) != sharding.cp.size or 0 in sharding.owners.counts:
        return NotImplemented

    def part(value: Any) -> Any:
        has_samples = isinstance(value, Tensor) and value.ndim > 2 and len(value) == sharding.length
        return align(value, sharding, function) if has_samples else all_gather(value)

    score_mod, scores = _shifted(score_mod, scores, 1, own[0])
    mask_mod, masks = _shifted(mask_mod, masks, 0, own[0])
    lists = [part(each).contiguous() if isinstance(each, Tensor) else each for each in lists]
    results = function(*map(part, tensors), score_mod, (*lists, mask_mod), *options, scores, masks)
    return tuple(from_local(each, sharding) if each.ndim > 2 else each for each in results)


def _shifted(
    mod: Function, captures: Sequence[Any], place: int, start: int
) -> tuple[Function, tuple[Any, ...]]:
    """A mod whose argument at `place` counts from `start`, and what it captures."""
    is_symbol = not is_static(start)  # which a mod may be given, but may not hold

    def shifted(*given: Any) -> Tensor:
        *args, first = given if is_symbol else (*given, int(start))
        args[place] = args[place] + first
        return mod(*args)

    # A mod that indexes a sharded tensor by position needs all of it.
    return shifted, (*map(all_gather, captures), *[start] * is_symbol)


@decomposition("torch:flex_attention")
def by_strategy(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """A config that is not Ulysses is kept to, wherever the call is only a mask."""
    if not isinstance(query, Sharded) or score_mod or return_lse or any(return_aux or ()):
        return NotImplemented
    config, (batch, heads, queries, _) = query.sharding.cp._planning[0], query.shape
    if config is None or config.ulysses_degree == config.size or len(key) != batch:
        return NotImplemented
    if heads != key.size(1) and not enable_gqa:
        return NotImplemented
    mask = None
    if block_mask is not None:
        size, others = block_mask.BLOCK_SIZE
        if size != others or block_mask.shape[-2:] != (queries, key.size(2)):
            return NotImplemented
        mask = _as_mask(block_mask, size, batch, heads)
    heads_last = [each.transpose(1, 2) for each in (query, key, value)]
    out = attention(*heads_last, mask=mask, scale=scale).transpose(1, 2)
    flex = sys.modules["torch.nn.attention.flex_attention"]
    return out if return_aux is None else (out, flex.AuxOutput())


def _as_mask(block_mask: Any, size: int, batch: int, heads: int) -> Mask:
    """The kernel asks `mask_mod` only in the blocks that are not listed as full."""
    flex = sys.modules["torch.nn.attention.flex_attention"]
    listed = block_mask.to_dense().bool()
    partly = flex.BlockMask.from_kv_blocks(
        block_mask.kv_num_blocks, block_mask.kv_indices, compute_q_blocks=False
    )
    full = (listed & ~partly.to_dense().bool()).expand(batch, heads, -1, -1)

    def visible(*indices: Tensor) -> Tensor:
        b, h, i, j = (each.flatten() for each in torch.broadcast_tensors(*indices))

        def of_pair(_b: Tensor, _h: Tensor, _i: Tensor, n: Tensor) -> Tensor:
            return block_mask.mask_mod(b[n], h[n], i[n], j[n])

        with _torch.autograd.vmap_allowed():
            seen = flex.create_mask(of_pair, 1, 1, 1, len(b), b.device).flatten()
        seen = seen | full[b, h, i // size, j // size]
        return seen.view(torch.broadcast_shapes(*[each.shape for each in indices]))

    return BlockSparse(listed, size) & MaskFunction(visible)


@decomposition(*[f"torch:{name}" for name in _torch.kernels.FLEX_LIST_FUNCTIONS])
def on_wholes(function: Function, *args: Any, **kwargs: Any) -> Any:
    """A `BlockMask`'s lists are short, so all ranks get them."""
    return function(*full_tensors(args), **full_tensors(kwargs))


def _tokens_dim(tensor: Tensor) -> int:
    return tensor.sharding.dim if isinstance(tensor, Sharded) else 2


def _to_heads(tensors: list[Tensor], heads: int, queries: Sharding) -> list[Tensor]:
    """All tokens of this rank's heads, in one round if the three have the same tokens."""
    cp, results = queries.cp, list(tensors)
    together = []
    for place, each in enumerate(tensors):
        local = to_local(each)
        if local.size(1) % cp.size and local.size(1) < heads:  # a share would split a group
            local = local.repeat_interleave(heads // local.size(1), dim=1)
        if not isinstance(each, Sharded):
            results[place] = local[:, channel_share(local.size(1), cp.rank, cp.size)]
        elif each.sharding.same_as(queries):
            together.append((place, local))
        else:
            (results[place],) = _trade([local], [local.size(1)], each.sharding, True)
    shards = [local for _, local in together]
    traded = _trade(shards, [each.size(1) for each in shards], queries, True)
    for (place, _), each in zip(together, traded, strict=True):
        results[place] = each
    return results


def _to_tokens(tensor: Tensor, heads: int, sharding: Sharding) -> Tensor:
    (shard,) = _trade([tensor], [heads], sharding, False)
    return from_local(shard, sharding)


def _trade(
    tensors: list[Tensor], heads: list[int], sharding: Sharding, to_heads: bool
) -> list[Tensor]:
    """The kernel must get these as they are: Inductor's for the CPU misreads a transposed copy."""
    return trade(tensors, heads, sharding.cp._handle, sharding.cp.rank, sharding.layout, to_heads)
