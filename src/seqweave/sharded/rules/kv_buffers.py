"""Rules for buffers of keys and values: a new one, and a cache that grows by a few tokens."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.context import ContextParallel
from seqweave.sharded import runs
from seqweave.sharded.rulebook import rule
from seqweave.sharded.runs import Runs
from seqweave.sharded.sharding import Owners, Sharding
from seqweave.sharded.tensor import Function, Sharded, mark, whole_shape

# With fewer new tokens than this, computing them on every rank beats sending the cache around.
FEW_TOKENS = 32
_SLACK = 8  # a rank holds at most 1/8 more than its share, and the new tokens

# All layers' keys and values grow alike, and so share one layout.
_grown: weakref.WeakValueDictionary[object, Owners] = weakref.WeakValueDictionary()


@rule("new_empty")
def new_empty(function: Function, like: Sharded, *sizes: Any, **options: Any) -> Any:
    """With the same tokens and other features, it is most likely filled from shards."""
    shape = tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
    sharding = like.sharding
    if sharding.dim == like.dim() - 1 or shape[:-1] != tuple(whole_shape(like))[:-1]:
        return NotImplemented
    return mark(function(like, (*like.shape[:-1], shape[-1]), **options), sharding)


@rule("cat")
def append(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Every rank has computed the new tokens, and one keeps them."""
    if len(tensors) != 2 or type(tensors[0]) is not Sharded or type(tensors[1]) is not Tensor:
        return NotImplemented
    (past, new), sharding = tensors, tensors[0].sharding
    along_tokens = dim in (sharding.dim, sharding.dim - past.dim()) and new.dim() == past.dim()
    if not along_tokens or torch.compiler.is_compiling() or not 0 < new.size(dim) < FEW_TOKENS:
        return NotImplemented
    key = sharding.cp, sharding.runs or (), new.size(dim)
    if (owners := _grown.get(key)) is None:
        owners = _grown[key] = Owners(sharding.cp, (_with_new_tokens(*key),))
    own = new if owners.owned > sharding.owned else new.narrow(dim, 0, 0)
    return mark(function([past, own], dim), Sharding(sharding.route, sharding.dim, owners))


def _with_new_tokens(cp: ContextParallel, before: Runs, count: int) -> Runs:
    """The last token's owner takes the new ones until it is full. So the runs stay few."""
    ranks = cp.size
    held = [0] * ranks
    for rank, length in before:
        held[rank] += length
    owner = before[-1][0]
    if held[owner] * ranks * _SLACK > sum(held) * (_SLACK + 1):
        owner = min(range(ranks), key=held.__getitem__)
    return runs.join((*before, (owner, count)))
