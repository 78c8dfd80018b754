"""Preallocated caches, of which each rank stores its share.

The tokens are dealt to the ranks one by one. So any stretch of the cache, such as the history so
far, is spread evenly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.host_copies import on_host
from seqweave.nested import replace
from seqweave.sharded import aliases, runs
from seqweave.sharded.redistribute import full_tensors
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.rules.permutations import token_index
from seqweave.sharded.sharding import Ranks, is_cyclic
from seqweave.sharded.tensor import Sharded, Wrapper, from_local, resized

_FULL = "an index is out of bounds; the cache is full"


def shard_cache(cache: Any, cp: ContextParallel, *, dim: int) -> Any:
    """Give each rank its share of a preallocated K/V cache. No rank waits for another.

    A parallel model on the same `cp` then writes, reads and rolls it as it would the whole.

    Args:
        cache: A tensor, or tensors in any lists, tuples and dicts. Meta tensors become zeros on
            this rank's device. Integers, and tensors that have no such dimension, stay whole.
        cp: The ranks of the model.
        dim: The dimension of the tokens.

    Returns:
        The same structure, with new tensors. Drop the old one to free its memory.

    Raises:
        ValueError: `cp` is no `ContextParallel`, or no tensor has that dimension.
    """
    if not isinstance(cp, ContextParallel):
        raise ValueError(
            f"cp must be the model's seqweave.ContextParallel, got {type(cp).__name__}"
        )
    cp = cp._branch or cp
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    found = []

    def own(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and type(dim) is int and -tensor.ndim <= dim < tensor.ndim:
            found.append(tensor)
            return own_share(tensor, Ranks.of(cp), dim % tensor.ndim, device)
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor

    sharded = replace(cache, Tensor, own)
    if not found:
        raise ValueError(f"the cache holds no float tensor that has a dimension {dim!r}")
    Ranks.of(cp).has_cache = True
    return sharded


def own_share(tensor: Tensor, ranks: Ranks, dim: int, device: torch.device) -> Tensor:
    """`device` is for the zeros that a meta tensor becomes."""
    if isinstance(tensor, Wrapper):
        return tensor
    if ranks.cp.size == 1:
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor
    sharding = ranks.owners(runs.cyclic(tensor.size(dim), ranks.cp.size)).at(dim)
    if tensor.is_meta:
        rows = tensor.new_zeros(resized(tensor.shape, dim, sharding.owned), device=device)
    else:
        rows = tensor.detach().index_select(dim, sharding.owners.positions(tensor.device))
    return from_local(rows, sharding)


@decomposition("index_copy_")
def write_at(function: Function, cache: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """Neighbouring positions, as transformers' static cache writes them."""
    if not isinstance(cache, Sharded) or dim not in (
        cache.sharding.dim,
        cache.sharding.dim - cache.ndim,
    ):
        return NotImplemented
    if (
        index.ndim != 1
        or source.dtype != cache.dtype
        or source.shape != resized(cache.shape, dim, len(index))
    ):
        return NotImplemented
    owners, index = cache.sharding.owners, full_tensors(index)
    is_dealt = len(owners.parts) == 1 and is_cyclic(owners.parts[0]) and not owners.is_thin
    if is_dealt and len(index) == 1 and not (source.requires_grad and torch.is_grad_enabled()):
        # In decoding, with no wait for the device: the other ranks rewrite a row of their own.
        _torch.dispatch.assert_async(((index >= 0) & (index < owners.length)).all(), _FULL)
        row = (index // owners.cp.size).clamp(max=owners.owned - 1)
        is_own, old = (
            index[0] % owners.cp.size == owners.cp.rank,
            cache.local.index_select(dim, row),
        )
        cache.local.index_copy_(dim, row, torch.where(is_own, full_tensors(source), old))
        aliases.note_write(cache)
        return cache
    if torch.compiler.is_compiling() or not len(index):
        return NotImplemented
    places = on_host(index)
    if places[0] < 0 or places[-1] >= owners.length or not bool((places.diff() == 1).all()):
        return NotImplemented
    cache.narrow(dim, int(places[0]), len(places)).copy_(source)
    return cache


@decomposition("__setitem__")
def assign_at(function: Function, cache: Tensor, index: Any, source: Any) -> Any:
    """`cache[:, positions] = source`."""
    if not isinstance(cache, Sharded) or not any(map(is_cyclic, cache.sharding.owners.parts)):
        return NotImplemented
    if (positions := token_index(cache, index)) is None or not isinstance(source, Tensor):
        return NotImplemented
    if len(positions) == 1:  # which may count from the end
        positions = torch.where(positions < 0, positions + cache.sharding.length, positions)
    written = write_at(function, cache, cache.sharding.dim, positions.long(), source)
    return written if written is NotImplemented else None
