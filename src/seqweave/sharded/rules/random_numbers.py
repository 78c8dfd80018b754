"""Rules that draw for the whole tensor, so that all ranks' generators follow one device's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.redistribute import shard
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.tensor import Sharded, memory_order


@decomposition("nn.functional.dropout")
def dropout(
    function: Function,
    tensor: Sharded,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    if p == 0 or (not training and 0 < p <= 1):
        return tensor
    # On a GPU, the form in place draws other numbers.
    kept = shard(function(_whole_like(tensor).fill_(1), p, training, inplace), tensor.sharding)
    return tensor.mul_(kept) if inplace else tensor * kept


@decomposition(torch.dropout)
def builtin_dropout(function: Function, tensor: Sharded, p: float, train: bool) -> Any:
    return dropout(torch.nn.functional.dropout, tensor, p, train)


@decomposition("rand_like randn_like")
def random_like(function: Function, tensor: Sharded, **options: Any) -> Any:
    if options.get("requires_grad"):
        return NotImplemented
    return shard(function(_whole_like(tensor), **options), tensor.sharding)


@decomposition("normal_ uniform_")
def random_fill(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    return tensor.copy_(function(_whole_like(tensor), *args, **kwargs))


def _whole_like(tensor: Sharded) -> Tensor:
    """Random numbers are drawn in the order of memory, so this keeps the order of dimensions."""
    order = memory_order(tensor)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
