"""The `autograd.Function`s by which ZeRO 3 fetches and frees weights."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from seqweave.sharded import gradients
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.tensor import Sharded, from_local, wrap


@decomposition("deepspeed:PreBackwardFunctionForModule deepspeed:PostBackwardFunctionModule")
def boundary(apply: Function, tensor: Sharded) -> Tensor:
    return wrap(apply(tensor.local), tensor.spec)


@decomposition("deepspeed:LinearFunctionForZeroStage3")
def linear(apply: Function, rows: Tensor, *weights: Any) -> Any:
    """It must get the parameters themselves. A view would keep what ZeRO has freed."""
    if Sharded in map(type, weights) or not isinstance(rows, Sharded):
        return NotImplemented
    if (sharding := rows.sharding).dim == rows.ndim - 1:
        return NotImplemented
    result, cp = apply(rows.local, *weights), sharding.cp

    def summed(found: Any, _: Any) -> Any:
        return found[0], *[g if g is None else gradients.total(cp, None, g) for g in found[1:]]

    if result.grad_fn is not None:
        result.grad_fn.register_hook(summed)
    return from_local(result, sharding)
