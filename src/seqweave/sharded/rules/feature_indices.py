"""Rules for operations that pick or set some of each token's features."""

from __future__ import annotations

from typing import Any, TypeGuard

from torch import Tensor

from seqweave.sharded import aliases
from seqweave.sharded.recipes import Recipe
from seqweave.sharded.rulebook import Function, collective, recipe
from seqweave.sharded.tensor import Sharded, from_local


@recipe("gather scatter scatter_add")
def indexed(
    function: Function, tensor: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any
) -> Any:
    operands = [
        each for each in (tensor, index, *rest, *options.values()) if isinstance(each, Tensor)
    ]
    lead = next(each for each in operands if isinstance(each, Sharded))
    sharding = lead.sharding
    if dim in (sharding.dim, sharding.dim - lead.ndim) or options.get("sparse_grad"):
        return NotImplemented
    if any(
        each.ndim != lead.ndim or each.shape[sharding.dim] != sharding.length for each in operands
    ):
        return NotImplemented
    return Recipe(sharding, lambda _: sharding)


@recipe("scatter_ scatter_add_")
def indexed_in_place(
    function: Function, tensor: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any
) -> Any:
    if not isinstance(tensor, Sharded):
        return NotImplemented
    found = indexed(function, tensor, dim, index, *rest, **options)
    return found if found is NotImplemented else Recipe(found.sharding, found.part, writes=True)


@recipe("take_along_dim")
def take_along_dim(function: Function, tensor: Tensor, indices: Tensor, dim: int | None) -> Any:
    return NotImplemented if dim is None else indexed(function, tensor, dim, indices)


@recipe("one_hot")
def one_hot(function: Function, tensor: Sharded, num_classes: int = -1) -> Any:
    if type(num_classes) is not int or num_classes < 0:  # then the largest of all tokens decides
        return NotImplemented
    return Recipe(tensor.sharding)


@recipe("searchsorted")
def searchsorted(function: Function, ends: Tensor, values: Tensor, **options: Any) -> Any:
    """Each value is looked up alone, in a table with one row or with a row for each sample."""
    if isinstance(ends, Sharded) or not isinstance(values, Sharded) or "sorter" in options:
        return NotImplemented
    if ends.dim() > 1 and values.sharding.dim != values.dim() - 1:
        return NotImplemented
    return Recipe(values.sharding)


@collective("__getitem__")
def get_features(function: Function, tensor: Tensor, index: Any) -> Any:
    if not _lists_features(tensor, index):
        return NotImplemented
    return from_local(function(tensor.local, index), tensor.sharding)


@collective("__setitem__")
def fill_features(function: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    if isinstance(value, Tensor) or not _lists_features(tensor, index):
        return NotImplemented
    aliases.note_write(tensor)
    return function(tensor.local, index, value)


def _lists_features(tensor: Tensor, index: Any) -> TypeGuard[Sharded]:
    """As in `logits[..., banned]` and `logits[:, :, banned]`."""
    if type(index) is not tuple or not index or not isinstance(tensor, Sharded):
        return False
    *leading, last = index
    if type(last) is list:
        is_vector = all(type(each) is int for each in last)
    else:
        is_vector = isinstance(last, Tensor) and type(last) is not Sharded and last.dim() == 1
    if not is_vector or tensor.sharding.dim == tensor.dim() - 1:
        return False
    everything = [each is ... or (type(each) is slice and each == slice(None)) for each in leading]
    return all(everything) and (len(index) == tensor.dim() or ... in leading)
