"""Rules for operations that treat each token alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave._torch.compiler import is_traced
from seqweave.sharded import guards
from seqweave.sharded.rulebook import Function
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.strides import whole_strides
from seqweave.sharded.tensor import Sharded, align, mark, take, whole_shape

_NUMBERS = int, float


def pointwise(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Operands broadcast, so each that has the tokens' dimension gives this rank's part of it."""
    operands = (*args, *kwargs.values()) if kwargs else args
    lead: Any = None
    for each in operands:
        if type(each) is Sharded and (lead is None or lead.sharding.length == 1):
            lead = each
    if lead is None:
        return NotImplemented
    sharding = lead.sharding
    back = sharding.dim - lead.ndim  # counted from the end, as broadcasting does
    for each in operands:  # most need no cutting
        if type(each) is Sharded:
            if each.sharding.owners is sharding.owners and each.sharding.dim - each.ndim == back:
                continue
        elif (
            type(each) in _NUMBERS
            or not isinstance(each, Tensor)
            or each.ndim < -back
            or each.shape[back] == 1
        ):
            continue
        if not broadcasts([each for each in operands if isinstance(each, Tensor)], sharding, back):
            return NotImplemented
        args = tuple([broadcast_part(each, sharding, back, function) for each in args])
        kwargs = {k: broadcast_part(each, sharding, back, function) for k, each in kwargs.items()}
        break
    if kwargs and kwargs.get("inplace"):
        guards.check_write(lead)
    result = function(*args, **kwargs)
    if type(result) is tuple or result is NotImplemented:  # as from `where` with one argument
        return NotImplemented
    return mark(result, sharding if result.ndim == lead.ndim else sharding.at(result.ndim + back))


def broadcasts(operands: Iterable[Tensor], sharding: Sharding, back: int) -> bool:
    """Whether each operand has all the tokens at `back`, or one entry for all."""
    for each in operands:
        extent = _extent(each, back)
        if extent != 1 and extent != sharding.length:
            return False
    return True


def _extent(tensor: Tensor, back: int) -> int:
    if isinstance(tensor, Sharded) and tensor.sharding.dim == tensor.ndim + back:
        return tensor.sharding.length
    return tensor.shape[back] if tensor.ndim >= -back else 1


def broadcast_part(operand: Any, sharding: Sharding, back: int, function: Function) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    spans = operand.ndim >= -back and _extent(operand, back) == sharding.length
    return align(operand, sharding.at(operand.ndim + back) if spans else None, function)


def in_place(function: Function, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, Sharded):
        return NotImplemented
    guards.check_write(target)
    sharding = target.sharding
    back = sharding.dim - target.ndim
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if not broadcasts(others, sharding, back):
        return NotImplemented
    args = tuple([broadcast_part(each, sharding, back, function) for each in args])
    kwargs = {k: broadcast_part(each, sharding, back, function) for k, each in kwargs.items()}
    function(target, *args, **kwargs)
    return target


def convert(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Any other tensor lends only its dtype and device."""
    result = function(tensor, *args, **kwargs)
    if type(tensor) is Sharded and type(result) is not str:
        return mark(result, tensor.sharding)
    return result


def dropout(
    function: Function,
    tensor: Sharded,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    """Draws for the whole, so ranks get one device's mask and their generators stay in step."""
    if not training or p == 0:
        return tensor
    mode = (True, True) if inplace else (True,)  # on a GPU, the form in place draws other numbers
    kept = take(function(_whole_like(tensor).fill_(1), p, *mode), tensor.sharding).clone()
    if inplace:
        guards.check_write(tensor)
    return mark(tensor.mul_(kept) if inplace else tensor * kept, tensor.sharding)


def random_like(function: Function, tensor: Sharded, **options: Any) -> Any:
    whole = function(_whole_like(tensor), **options)
    return mark(take(whole, tensor.sharding).clone(), tensor.sharding)


def random_fill(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    guards.check_write(tensor)
    tensor.copy_(take(function(_whole_like(tensor), *args, **kwargs), tensor.sharding))
    return tensor


def _whole_like(tensor: Sharded) -> Tensor:
    """Random numbers are drawn in the order of memory, so this keeps the order of dimensions."""
    if is_traced():
        return tensor.new_empty(whole_shape(tensor))
    strides = whole_strides(tensor)
    order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
    return torch.empty_permuted(
        whole_shape(tensor), order, dtype=tensor.dtype, device=tensor.device
    )


def on_last(function: Function, tensor: Any, *args: Any, features: int = 1, **kwargs: Any) -> Any:
    """Works on so many last dimensions of its first argument."""
    if type(tensor) is not Sharded or tensor.sharding.dim >= tensor.ndim - features:
        return NotImplemented
    for each in (*args, *kwargs.values()) if kwargs else args:
        if type(each) is Sharded:
            return NotImplemented
    return mark(function(tensor, *args, **kwargs), tensor.sharding)


def linear(function: Function, tensor: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    if type(tensor) is not Sharded or tensor.sharding.dim == tensor.ndim - 1:
        return NotImplemented
    if type(weight) is Sharded or type(bias) is Sharded or (bias is not None and bias.ndim > 1):
        return NotImplemented
    return mark(function(tensor, weight, bias), tensor.sharding)


def normalization(
    function: Function, tensor: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Any:
    return on_last(
        function, tensor, normalized_shape, *args, features=len(normalized_shape), **kwargs
    )


def lookup(
    function: Function,
    indices: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """An embedding, unless its options make rows depend on which other tokens are there."""
    if max_norm is not None or scale_grad_by_freq:
        return NotImplemented
    return on_last(function, indices, weight, padding_idx, features=0, sparse=sparse)


def along(position: int, default: int | None = None, across: Function | None = None) -> Function:
    """Works along `dim`, which follows `position` other arguments, and may remove it.

    `across` is the rule for when that includes the tokens' dimension. It gets the dimensions as a
    list, before the call's other arguments.
    """

    def rule(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) is not Sharded:
            return NotImplemented
        for each in (*args, *kwargs.values()):
            if type(each) is Sharded:
                return NotImplemented
        given = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("dims"))
        if given is None:
            given = tuple(range(tensor.ndim)) if default is None else default
        dims, sharding = dimensions(given, tensor.ndim), tensor.sharding
        if not dims:
            return NotImplemented
        if sharding.dim in dims:
            return across(function, tensor, dims, *args, **kwargs) if across else NotImplemented
        result = function(tensor, *args, **kwargs)
        first = result if isinstance(result, Tensor) else result[0] if len(result) else tensor
        if first.ndim < tensor.ndim:
            sharding = sharding.at(sharding.dim - len([dim for dim in dims if dim < sharding.dim]))
        return mark(result, sharding)

    return rule


def dimensions(given: Any, ndim: int) -> list[int]:
    """Empty unless `given` is one or more valid dimensions."""
    dims = []
    for dim in given if isinstance(given, (list, tuple)) else (given,):
        if type(dim) is not int or not -ndim <= dim < ndim:
            return []
        dims.append(dim % ndim)
    return dims
