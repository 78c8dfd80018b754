"""How the whole tensor would lie in memory, which decides whether one process copies or views.

A shard's own strides can mislead: `x[:, :-1]` has gaps, but only the last rank's shard shows them,
and a shard of one token is contiguous in any order of dimensions.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from seqweave import _torch
from seqweave._torch.compiler import is_traced

_SLICE = "seqweave_slice"  # in the `meta` of a graph's node


def whole_strides(tensor: Any) -> tuple[int, ...]:
    """Those of a whole tensor that lies in memory as the shard does."""
    own, strides = tensor.sharding, list(tensor.stride())
    for dim, each in enumerate(tensor.stride()):
        tie = each == strides[own.dim] and (dim < own.dim or tensor.size(dim) > 1)
        if dim != own.dim and (each > strides[own.dim] or tie):
            strides[dim] = each * own.length // max(own.owned, 1)
    return tuple(strides)


def note_slice(tensor: Any) -> None:
    """It is a view that leaves out some of its source's tokens."""
    if is_traced():
        _torch.compiler.on_nodes(_note_slice, tensor)
    else:
        tensor.sharding.owners.cut_from = weakref.ref(tensor.untyped_storage())


def _note_slice(node: fx.Node) -> None:
    node.meta[_SLICE] = True


def _is_slice(tensor: Any) -> bool:
    """Whether it is such a view, or a view of one."""
    if is_traced():
        return _torch.compiler.on_nodes(_views_slice, tensor)
    source = tensor.sharding.owners.cut_from
    return source is not None and source() is tensor.untyped_storage()


def _views_slice(node: fx.Node | None) -> bool:
    while node is not None and _SLICE not in node.meta:
        sources = [each for each in node.all_input_nodes if _nodes_share_storage(node, each)]
        node = sources[0] if sources else None
    return node is not None


def _share_storage(one: Tensor, other: Tensor) -> bool:
    if is_traced():
        return _torch.compiler.on_nodes(_nodes_share_storage, one, other)
    return one.untyped_storage() is other.untyped_storage()


def _nodes_share_storage(one: fx.Node, other: fx.Node) -> bool:
    return not _torch.compiler.storages(one).isdisjoint(_torch.compiler.storages(other))


def hides_gaps(tensor: Any, result: Tensor) -> bool:
    """Whether `result` is a view of the shard, where one process may have had to copy."""
    return (tensor.sharding.owned < 2 or _is_slice(tensor)) and _share_storage(result, tensor)


def in_memory(tensor: Any) -> Tensor:
    """With no data, a whole tensor that has gaps where one process has."""
    own, sizes, strides = tensor.sharding, list(tensor.shape), list(whole_strides(tensor))
    sizes[own.dim] = own.length
    if _is_slice(tensor):
        for dim, each in enumerate(strides):
            if dim != own.dim and each >= strides[own.dim]:
                strides[dim] *= 2
    return torch.empty_strided(sizes, strides, device="meta")


def reshape_copies(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether one process would copy to reshape."""
    whole = in_memory(tensor)
    return not _share_storage(whole.reshape(shape), whole)
