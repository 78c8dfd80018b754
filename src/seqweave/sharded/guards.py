"""Keep a view true where it had to be a copy.

A view such as `x[:, 0]` has rows from other ranks, so it is a view of a gathered copy. Between
operations on shards, a write to either one is carried to the other.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave._torch.compiler import is_traced


@dataclass(eq=False)
class _Copy:
    shard: Tensor
    rows: Tensor  # the model holds only views of it
    to_shard: Callable[[], Tensor]  # the shard's part of the rows
    to_rows: Callable[[], Tensor]
    version: int
    stale: bool = False


class _Watched(threading.local):
    def __init__(self) -> None:
        self.copies: list[_Copy] = []  # usually empty
        self.writes = 0  # in place, to shards; a storage notes the number of its last


watched = _Watched()


def versioned(tensor: Tensor) -> Tensor:
    """The tensor, or under inference mode a copy that counts its changes in place."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


def watch(
    shard: Tensor,
    rows: Tensor,
    result: Any,
    to_shard: Callable[[], Tensor],
    to_rows: Callable[[], Tensor],
) -> None:
    """If `result` holds a view of `rows`, which are a copy made from `shard`."""
    storage = rows.untyped_storage()
    tensors = [each for each in _torch.dispatch.tree_leaves(result) if isinstance(each, Tensor)]
    viewed = any(t.layout == torch.strided and t.untyped_storage() is storage for t in tensors)
    if viewed and storage is not shard.untyped_storage():
        watched.copies.append(_Copy(shard, rows, to_shard, to_rows, _torch.dispatch.version(rows)))


def check_write(shard: Tensor) -> None:
    """A rule calls this as it changes a shard in place."""
    if not is_traced():
        watched.writes += 1
        shard.untyped_storage().last_write = watched.writes  # type: ignore[attr-defined]
        for each in watched.copies:
            each.stale |= each.shard.untyped_storage() is shard.untyped_storage()


def carry_writes() -> None:
    """With dispatch off. It also lets go of each copy that the model has dropped."""
    for each in reversed(watched.copies):  # a later one may be a copy of an earlier
        if _torch.dispatch.version(each.rows) != each.version:
            each.shard.copy_(each.to_shard())
            check_write(each.shard)
            each.version, each.stale = _torch.dispatch.version(each.rows), False
    watched.copies = [each for each in watched.copies if _torch.dispatch.has_views(each.rows)]
    for each in watched.copies:
        if each.stale:
            each.rows.copy_(each.to_rows())
            check_write(each.rows)
            each.version, each.stale = _torch.dispatch.version(each.rows), False


def check_shape_kept(whole: Tensor, shape: torch.Size, operation: str) -> None:
    if whole.shape != shape:
        raise ValueError(
            f"{operation} changes the shape of a sharded tensor in place; use the form that "
            "returns a new tensor"
        )
