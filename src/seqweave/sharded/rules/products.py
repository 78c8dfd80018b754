"""Rules for matrix products, each read as an einsum whose letters name the dimensions."""

from __future__ import annotations

import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.recipes import Recipe
from seqweave.sharded.redistribute import align
from seqweave.sharded.rulebook import DeclinedError, Function, collective, recipe
from seqweave.sharded.rules.elementwise import broadcast_part, broadcasts
from seqweave.sharded.rules.reductions import sum_over_ranks
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local

_BATCH = string.digits  # names the dimensions of "...", which no einsum letter can clash with


@collective("__matmul__ bmm matmul mm")
def matmul(function: Function, left: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    factors = _factors(args, kwargs, "other", "mat2")
    if len(factors) != 1 or kwargs or left.ndim < 2 or getattr(factors[0], "ndim", 0) < 1:
        raise DeclinedError
    equation = "...ij,j->...i" if factors[0].ndim == 1 else "...ij,...jk->...ik"
    return _product(function, equation, (left, *factors))


@collective("outer")
def outer(function: Function, left: Tensor, vec2: Tensor) -> Tensor:
    return _product(function, "i,j->ij", (left, vec2))


@collective("einsum")
def einsum(function: Function, equation: str, *operands: Any) -> Tensor:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or "->" not in equation:
        raise DeclinedError
    return _product(partial(function, equation), equation.replace(" ", ""), operands)


def _factors(args: Any, kwargs: dict[str, Any], *names: str) -> Any:
    """Takes them out of `kwargs`. Each function of torch has its own names for them."""
    return [*args, *[kwargs.pop(name) for name in names if name in kwargs]]


def _product(function: Function, equation: str, operands: Sequence[Tensor]) -> Tensor:
    """The first sharded operand's letter stays sharded. If it is summed over, the ranks add up."""
    inputs, output = equation.split("->")
    if len(terms := inputs.split(",")) != len(operands):
        raise DeclinedError
    pairs = [(_letters(term, each.ndim), each) for term, each in zip(terms, operands, strict=True)]
    if any(len(set(letters)) != each.ndim for letters, each in pairs):
        raise DeclinedError
    letters, lead = next((letters, each) for letters, each in pairs if isinstance(each, Sharded))
    sharding, letter = lead.sharding, letters[lead.sharding.dim]

    def part(letters: str, operand: Tensor) -> Sharding | None:
        if (dim := letters.find(letter)) >= 0 and operand.shape[dim] == sharding.length:
            return sharding.at(dim)
        if dim >= 0 and not (operand.shape[dim] == 1 and letter in _BATCH):
            raise DeclinedError
        return None

    parts = [(each, part(letters, each)) for letters, each in pairs]
    result = function(*[align(each, own, _blamed(function, each)) for each, own in parts])
    if (dim := _letters(output, result.ndim).find(letter)) >= 0:
        return from_local(result, sharding.at(dim))
    exact = torch.promote_types(result.dtype, torch.float32) if result.is_floating_point() else None
    return sum_over_ranks(result.to(exact or result.dtype), sharding).to(result.dtype)


def _blamed(function: Function, operand: Tensor) -> Function | None:
    """Pooled tokens are gathered with no warning, since little travels and no work is repeated."""
    if not isinstance(operand, Sharded) or operand.sharding.owners.ranks.in_graph:
        return function
    return (
        None if 16 * operand.sharding.length <= operand.sharding.owners.ranks.longest else function
    )


@recipe("addmm baddbmm")
def add_product(function: Function, addend: Tensor, *args: Tensor, **factors: Any) -> Any:
    """Where the tokens are the left factor's rows or batch."""
    matrices = _factors(args, factors, "batch1", "mat1", "batch2", "mat2")
    if len(matrices) != 2 or len({id(addend), *map(id, matrices)}) < 3:
        return NotImplemented
    left, right = matrices
    if not isinstance(left, Sharded) or left.sharding.dim == left.ndim - 1:
        return NotImplemented
    sharding, back = left.sharding, left.sharding.dim - left.ndim
    if not broadcasts([addend, right] if back == -3 else [addend], sharding, back):
        return NotImplemented
    return Recipe(
        sharding, lambda x: None if x is right and back != -3 else broadcast_part(x, sharding, back)
    )


def _letters(term: str, ndim: int) -> str:
    count = ndim - len(term.replace("...", ""))
    return term.replace("...", _BATCH[len(_BATCH) - count :])
