"""Rules for matrix products, each read as an einsum whose letters name the dimensions."""

from __future__ import annotations

import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.rulebook import Function
from seqweave.sharded.rules.elementwise import broadcast_part
from seqweave.sharded.rules.reductions import sum_over_ranks
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, align, gather, mark, whole_shape

_BATCH = string.digits  # names the dimensions of "...", which no einsum letter can clash with


def matmul(function: Function, left: Tensor, *args: Tensor, **kwargs: Tensor) -> Any:
    if len(factors := _factors(args, kwargs, "other", "mat2")) != 1 or kwargs:
        return NotImplemented
    (right,) = factors
    if left.dim() < 2 or right.dim() < 1:
        return NotImplemented
    equation = "...ij,j->...i" if right.dim() == 1 else "...ij,...jk->...ik"
    return _product(function, equation, (left, right))


def outer(function: Function, left: Tensor, vec2: Tensor) -> Any:
    return _product(function, "i,j->ij", (left, vec2))


def einsum(function: Function, equation: str, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented

    return _product(partial(function, equation), equation.replace(" ", ""), operands)


def _factors(args: Any, kwargs: dict[str, Any], *names: str) -> Any:
    """Takes them out of `kwargs`. Each function of torch has its own names for them."""
    return [*args, *[kwargs.pop(name) for name in names if name in kwargs]]


def add_product(function: Function, addend: Tensor, *args: Tensor, **factors: Any) -> Any:
    """`addmm` and `baddbmm`, where the tokens are the left factor's rows or batch."""
    matrices = _factors(args, factors, "batch1", "mat1", "batch2", "mat2")
    if len(matrices) != 2:
        return NotImplemented
    left, right = matrices
    if not isinstance(left, Sharded) or left.sharding.dim == left.dim() - 1:
        return NotImplemented
    back = left.sharding.dim - left.dim()
    addend = broadcast_part(addend, left.sharding, back, function)
    right = align(right, left.sharding if back == -3 else None, function)
    return mark(function(addend, left, right, **factors), left.sharding)


def _product(function: Function, equation: str, operands: Sequence[Tensor]) -> Any:
    """The first sharded operand's letter stays sharded. If it is summed over, the ranks add up."""
    inputs, output = equation.split("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        return NotImplemented
    names = [_letters(term, each.dim()) for term, each in zip(terms, operands, strict=True)]
    pairs = list(zip(names, operands, strict=True))
    if any(len(set(letters)) != each.dim() for letters, each in pairs):
        return NotImplemented
    letters, lead = next((letters, each) for letters, each in pairs if isinstance(each, Sharded))
    sharding = lead.sharding
    letter = letters[sharding.dim]
    for name, each in pairs:
        size = whole_shape(each)[name.index(letter)] if letter in name else sharding.length
        if size != sharding.length and not (size == 1 and letter in _BATCH):
            return NotImplemented

    def part(letters: str, operand: Tensor) -> Tensor:
        dim = letters.find(letter)
        spans = dim >= 0 and whole_shape(operand)[dim] == sharding.length
        if isinstance(operand, Sharded) and not spans and _is_pooled(operand.sharding):
            return gather(operand)  # with no warning, since little travels and no work is repeated
        return align(operand, sharding.at(dim) if spans else None, function)

    result = function(*(part(*pair) for pair in pairs))
    dim = _letters(output, result.dim()).find(letter)
    if dim >= 0:
        return mark(result, sharding.at(dim))
    exact = torch.promote_types(result.dtype, torch.float32) if result.is_floating_point() else None
    return sum_over_ranks(result.to(exact or result.dtype), sharding).to(result.dtype)


def _is_pooled(sharding: Sharding) -> bool:
    return not torch.compiler.is_compiling() and 16 * sharding.length <= sharding.route.longest


def _letters(term: str, ndim: int) -> str:
    count = ndim - len(term.replace("...", ""))
    return term.replace("...", _BATCH[len(_BATCH) - count :])
