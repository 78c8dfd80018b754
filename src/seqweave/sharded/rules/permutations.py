"""Rules that put tokens in another order. Each token travels to its new owner, and to no other."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from seqweave import host_copies
from seqweave.halo import fetch_index
from seqweave.ops.all_to_all import channel_share, trade
from seqweave.sharded import aliases
from seqweave.sharded.redistribute import all_gather
from seqweave.sharded.rulebook import Function, collective, decomposition
from seqweave.sharded.rules.metadata import repeats_last
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local


@collective("index_select")
def index_select(function: Function, tensor: Tensor, dim: int, index: Tensor) -> Any:
    if not _along_tokens(tensor, dim) or not _is_vector(index):
        return NotImplemented
    assert isinstance(tensor, Sharded)
    return _reordered(tensor, _positions(tensor).index_select(0, _on_host(index)))


@collective("__getitem__")
def getitem(function: Function, tensor: Tensor, index: Any) -> Any:
    if (order := token_index(tensor, index)) is None:
        return NotImplemented
    assert isinstance(tensor, Sharded)
    return _reordered(tensor, _positions(tensor)[_on_host(order)])


@collective("__setitem__")
def setitem(function: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    """`x[:, order] = y`, which undoes `y = x[:, order]`."""
    if (order := token_index(tensor, index)) is None:
        return NotImplemented
    assert isinstance(tensor, Sharded)
    if (restored := _restored(tensor, order, value)) is None:
        return NotImplemented
    aliases.note_write(tensor)
    tensor.local.copy_(restored)
    return None


@collective("index_copy")
def index_copy(function: Function, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if not _along_tokens(tensor, dim) or not _is_vector(index):
        return NotImplemented
    assert isinstance(tensor, Sharded)
    if (restored := _restored(tensor, index, source)) is None:
        return NotImplemented
    if tensor.requires_grad:  # its gradient is zeros, which DDP tells from none
        restored = tensor.local.clone().copy_(restored)
    return from_local(restored, tensor.sharding)


@collective("gather")
def gather_tokens(function: Function, tensor: Tensor, dim: int, index: Tensor) -> Any:
    """An order for each sample or head. It runs on all tokens of a share of the features."""
    if not _along_tokens(tensor, dim) or index.dim() != tensor.dim():
        return NotImplemented
    assert isinstance(tensor, Sharded)
    old, cp, features = tensor.sharding, tensor.sharding.cp, tensor.size(-1)
    same_shape = index.shape == tensor.shape
    if not same_shape or old.dim == tensor.dim() - 1 or not repeats_last(index):
        return NotImplemented
    order = all_gather(index[..., :1])
    rows = tensor.local.movedim(old.dim, -1)  # [..., features, tokens]
    (columns,) = trade([_as_3d(rows)], [features], cp._handle, cp.rank, old.layout, True)
    own = channel_share(features, cp.rank, cp.size)
    order = _as_3d(order.movedim(old.dim, -1)).expand(-1, own.stop - own.start, -1)
    (moved,) = trade([columns.gather(2, order)], [features], cp._handle, cp.rank, old.layout, False)
    return from_local(moved.view(rows.shape).movedim(-1, old.dim).contiguous(), old)


@decomposition("take_along_dim")
def take_along_dim(function: Function, tensor: Tensor, indices: Tensor, dim: Any = None) -> Any:
    if not _along_tokens(tensor, dim) or isinstance(indices, Sharded):
        return NotImplemented
    assert isinstance(tensor, Sharded)
    if indices.dim() != tensor.dim() or indices.size(dim) != tensor.sharding.length:
        return NotImplemented
    shape = torch.broadcast_shapes(indices.shape, tensor.shape)
    order = torch.where(indices < 0, indices + tensor.sharding.length, indices)
    return (
        torch.gather(tensor, dim, order.expand(shape)) if shape == tensor.shape else NotImplemented
    )


def _along_tokens(tensor: Tensor, dim: Any) -> bool:
    if not isinstance(tensor, Sharded) or not isinstance(dim, int):
        return False
    return dim in (tensor.sharding.dim, tensor.sharding.dim - tensor.dim())


def _is_vector(index: Any) -> bool:
    integers = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    return integers and index.dim() == 1


def token_index(tensor: Tensor, index: Any) -> Tensor | None:
    """The vector of an index that takes all of every dimension but the tokens'."""
    items = list(index) if type(index) is tuple else [index]
    places = [n for n, item in enumerate(items) if isinstance(item, Tensor)]
    if len(places) != 1 or not _is_vector(order := items[places[0]]):
        return None
    others = [item for item in items if item is not order]
    for item in others:
        if item is not ... and not (type(item) is slice and item == slice(None)):
            return None
    from_the_end = any(item is ... for item in items[: places[0]])
    if sum(item is ... for item in others) > 1 or len(items) > tensor.dim() + from_the_end:
        return None
    return order if _along_tokens(tensor, places[0] - from_the_end * len(items)) else None


def _positions(tensor: Sharded) -> Tensor:
    """Indexing these wraps negative positions, and refuses those out of range, as torch would."""
    return torch.arange(tensor.sharding.length, device="cpu")


def _on_host(index: Tensor) -> Tensor:
    """An order that every layer uses is read from the device once."""
    return host_copies.on_host(all_gather(index), across_calls=True)


def _reordered(tensor: Sharded, order: Tensor) -> Any:
    old = tensor.sharding
    if len(order) < old.cp.size:
        return NotImplemented
    new = old if len(order) == old.length else old.over(len(order))
    return from_local(_fetch(tensor, order, new), new)


def _restored(target: Sharded, order: Tensor, source: Any) -> Tensor | None:
    """The target's shard once it is overwritten, if `order` is a permutation of all its tokens."""
    if (
        torch.compiler.is_compiling()
        or not isinstance(source, Sharded)
        or source.dtype != target.dtype
    ):
        return None
    if source.sharding.dim != target.sharding.dim or source.shape != target.shape:
        return None
    positions, inverse = _on_host(order).long().sort()
    is_permutation = torch.equal(positions, _positions(target))
    return _fetch(source, inverse, target.sharding) if is_permutation else None


def _fetch(tensor: Sharded, order: Tensor, new: Sharding) -> Tensor:
    old = tensor.sharding
    return fetch_index(tensor.local, old.cp, old.layout, order, new.layout, old.dim)


def _as_3d(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])
