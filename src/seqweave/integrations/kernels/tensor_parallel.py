"""The `autograd.Function`s of transformers' tensor and expert parallelism."""

from __future__ import annotations

from typing import Any

from seqweave.sharded import aliases
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.rules.collectives import sums_shards
from seqweave.sharded.tensor import Sharded, wrap


@decomposition("transformers:_AllReduceForward transformers:_AllReduceBackward")
def all_reduce(apply: Function, tensor: Sharded, group: Any) -> Any:
    if not tensor.local.is_contiguous() or not sums_shards(tensor, group):
        return NotImplemented
    aliases.note_write(tensor)
    return wrap(apply(tensor.local, group), tensor.spec)


@decomposition("transformers:_ScaleBackward")
def scale_gradient(apply: Function, tensor: Sharded, scale: float) -> Any:
    return wrap(apply(tensor.local, scale), tensor.spec)
