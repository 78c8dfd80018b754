"""Rules for buffers of keys and values: a new one, and a cache that grows by a few tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.recipes import Recipe
from seqweave.sharded.rulebook import Function, decomposition, recipe
from seqweave.sharded.runs import Runs
from seqweave.sharded.tensor import Sharded, from_local

# With fewer new tokens than this, computing them on every rank beats sending the cache around.
FEW_TOKENS = 32
_SLACK = 8  # a rank holds at most 1/8 more than its share, and the new tokens


@decomposition("new_empty")
def new_empty(function: Function, like: Sharded, *sizes: Any, **options: Any) -> Any:
    """With the same tokens and other features, it is most likely filled from shards."""
    shape = tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
    if not isinstance(like, Sharded) or like.sharding.dim == like.ndim - 1:
        return NotImplemented
    if shape[:-1] != like.shape[:-1]:
        return NotImplemented
    local = like.local.new_empty((*like.local.shape[:-1], shape[-1]), **options)
    return from_local(local, like.sharding)


@recipe("cat", priority=1)
def append(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Every rank has computed the new tokens, and one keeps them."""
    if len(tensors) != 2 or not isinstance(tensors[0], Sharded) or isinstance(tensors[1], Sharded):
        return NotImplemented
    (past, new), old = tensors, tensors[0].sharding
    along_tokens = dim in (old.dim, old.dim - past.ndim) and new.ndim == past.ndim
    if not along_tokens or old.owners.ranks.in_graph or not 0 < new.size(dim) < FEW_TOKENS:
        return NotImplemented
    before = old.runs or ()
    added = ((_next_owner(before, old.owners.counts), new.size(dim)),)
    grown = old.over(runs.join(before + added))
    return Recipe(grown, lambda each: old if each is past else old.over(added))


def _next_owner(before: Runs, held: list[int]) -> int:
    """The last token's owner takes the new ones until it is full. So the runs stay few."""
    owner = before[-1][0]
    is_full = held[owner] * len(held) * _SLACK > sum(held) * (_SLACK + 1)
    return held.index(min(held)) if is_full else owner
