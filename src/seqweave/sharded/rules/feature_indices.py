"""Rules for operations that pick or set some of each token's features."""

from __future__ import annotations

from typing import Any, TypeGuard

from torch import Tensor

from seqweave.sharded import guards
from seqweave.sharded.rulebook import rule
from seqweave.sharded.tensor import Function, Sharded, align, mark, whole_shape


@rule("gather scatter scatter_add")
def indexed(
    function: Function, tensor: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any
) -> Any:
    operands = [tensor, index, *rest, *options.values()]
    lead = next(each for each in operands if isinstance(each, Sharded))
    sharding = lead.sharding
    if dim in (sharding.dim, sharding.dim - lead.dim()):
        return NotImplemented
    for each in operands:
        if isinstance(each, Tensor) and (
            each.dim() != lead.dim() or whole_shape(each)[sharding.dim] != sharding.length
        ):
            return NotImplemented

    def own(operand: Any) -> Any:
        return align(operand, sharding, function) if isinstance(operand, Tensor) else operand

    options = {name: own(each) for name, each in options.items()}
    return mark(function(own(tensor), dim, own(index), *map(own, rest), **options), sharding)


@rule("scatter_ scatter_add_")
def indexed_in_place(function: Function, tensor: Tensor, *args: Any, **options: Any) -> Any:
    if not isinstance(tensor, Sharded):
        return NotImplemented
    guards.check_write(tensor)
    return indexed(function, tensor, *args, **options)


@rule("take_along_dim")
def take_along_dim(function: Function, tensor: Tensor, indices: Tensor, dim: int) -> Any:
    def take_along_dim(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
        return function(tensor, indices, dim)

    return NotImplemented if dim is None else indexed(take_along_dim, tensor, dim, indices)


@rule("one_hot")
def one_hot(function: Function, tensor: Sharded, num_classes: int = -1) -> Any:
    if type(num_classes) is not int or num_classes < 0:  # then the largest of all tokens decides
        return NotImplemented
    return mark(function(tensor, num_classes), tensor.sharding)


@rule("searchsorted")
def searchsorted(function: Function, ends: Tensor, values: Tensor, **options: Any) -> Any:
    """Each value is looked up alone, in a table with one row or with a row for each sample."""
    if isinstance(ends, Sharded) or not isinstance(values, Sharded) or "sorter" in options:
        return NotImplemented
    if ends.dim() > 1 and values.sharding.dim != values.dim() - 1:
        return NotImplemented
    return mark(function(ends, values, **options), values.sharding)


@rule("__getitem__")
def get_features(function: Function, tensor: Tensor, index: Any) -> Any:
    last = index[-1] if type(index) is tuple and index else None
    if type(last) not in (list, Tensor) or not _lists_features(tensor, index):
        return NotImplemented
    return mark(function(tensor, index), tensor.sharding)


@rule("__setitem__")
def fill_features(function: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    if isinstance(value, Tensor) or not _lists_features(tensor, index):
        return NotImplemented
    guards.check_write(tensor)
    return function(tensor, index, value)


def _lists_features(tensor: Tensor, index: Any) -> TypeGuard[Sharded]:
    """As in `logits[..., banned]` and `logits[:, :, banned]`."""
    if type(index) is not tuple or not index or not isinstance(tensor, Sharded):
        return False
    *leading, last = index
    if type(last) is list:
        is_vector = all(type(each) is int for each in last)
    else:
        is_vector = type(last) is Tensor and last.dim() == 1
    if not is_vector or tensor.sharding.dim == tensor.dim() - 1:
        return False
    everything = [each is ... or (type(each) is slice and each == slice(None)) for each in leading]
    return all(everything) and (len(index) == tensor.dim() or ... in leading)
