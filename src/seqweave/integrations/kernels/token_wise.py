"""Liger's norms, activations, rotary embeddings and losses, and TRL's heads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from seqweave.nested import replace
from seqweave.sharded import aliases
from seqweave.sharded.redistribute import align
from seqweave.sharded.rulebook import DeclinedError, Function, collective
from seqweave.sharded.rules.reductions import sum_over_ranks
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local


def sharding_of_rows(tensor: Any) -> Sharding:
    """The call is declined unless each rank has some rows, with all their features."""
    if not isinstance(tensor, Sharded) or tensor.sharding.dim == tensor.ndim - 1:
        raise DeclinedError
    if 0 in tensor.sharding.owners.counts:
        raise DeclinedError
    return tensor.sharding


def own_arguments(
    function: Function, args: Any, sharding: Sharding, dims: Mapping[int, int]
) -> list[Any]:
    """`dims` has the tokens' dimension of each argument that has them. The others must be whole."""
    for place, each in enumerate(args):
        if place in dims and isinstance(each, Tensor):
            if each.shape[dims[place]] != sharding.length:
                raise DeclinedError
        elif isinstance(each, Sharded):
            raise DeclinedError
    own = list(args)
    for place, dim in dims.items():
        if place < len(args) and isinstance(each := args[place], Tensor):
            part = align(each, sharding.at(dim % each.ndim), function)
            own[place] = part.contiguous() if each.is_contiguous() else part
            if isinstance(each, Sharded) and not aliases.links_of(each):  # some work in place
                aliases.note_write(each)
    return own


def row_wise(*places: int) -> Function:
    """The rule for a kernel whose arguments in these places, and whose results, have a row each."""

    def rule(function: Function, *args: Any, **kwargs: Any) -> Any:
        sharding = sharding_of_rows(args[0])
        if Sharded in map(type, kwargs.values()):
            return NotImplemented
        own = own_arguments(function, args, sharding, dict.fromkeys(places, sharding.dim))
        return replace(function(*own, **kwargs), Tensor, lambda each: from_local(each, sharding))

    return rule


def _liger(names: str) -> Any:
    return collective(*[f"liger_kernel:Liger{name}Function" for name in names.split()])


_liger("RMSNorm LayerNorm FusedGateUpSiLUMul")(row_wise(0))
_liger("FusedAddRMSNorm SiLUMul GELUMul")(row_wise(0, 1))
collective("trl:ChunkedLogProbFunction")(row_wise(0, 3, 9, 10))
collective("trl:ChunkedDivergenceFunction")(row_wise(0, 3))
collective("trl:_LogProbEntropyFunction")(row_wise(0, 1, 3))


@_liger("Rope Qwen2VLMRope")
def rotary(
    function: Function, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *rest: Any
) -> Any:
    """Queries and keys are `[batch, heads, tokens, size]`, and the tables `[..., tokens, size]`."""
    sharding = sharding_of_rows(query)
    if sharding.dim != 2:
        return NotImplemented
    # The kernel does not read the positions that may follow.
    rest = tuple(None if isinstance(each, Tensor) else each for each in rest)
    own = own_arguments(
        function, (query, key, cos, sin, *rest), sharding, {0: 2, 1: 2, 2: -2, 3: -2}
    )
    return tuple(from_local(each, sharding) for each in function(*own))


@_liger("StridedRope")
def strided_rotary(
    function: Function, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, size: Any, dim: int
) -> Any:
    sharding = sharding_of_rows(query)
    if sharding.dim != dim % query.ndim:
        return NotImplemented
    dims = {0: dim, 1: dim, 2: -2, 3: -2}
    own = own_arguments(function, (query, key, cos, sin, size, dim), sharding, dims)
    return tuple(from_local(each, sharding) for each in function(*own))


def class_loss(target: int, weight: int, ignore_index: int, reduction: int) -> Function:
    """The rule for a loss that has its arguments in these places.

    It gives the loss, its z-loss, the accuracy and the predicted tokens. A mean is over the tokens
    that are not ignored.
    """

    def rule(function: Function, *args: Any) -> Any:
        sharding = sharding_of_rows(args[0])
        if len(args) <= reduction or args[weight] is not None or args[0].ndim != 2:
            return NotImplemented
        own = own_arguments(function, args, sharding, {0: 0, target: 0})
        if args[reduction] == "none":
            return replace(function(*own), Tensor, lambda each: from_local(each, sharding))
        # Whatever the reduction, the accuracy is a mean. And each rank's may be over no tokens.
        *sums, accuracy, predicted = function(*own)
        count = (own[target] != args[ignore_index]).sum()
        share = count / sum_over_ranks(count, sharding).clamp(min=1)

        def combined(value: Tensor | None, is_mean: bool) -> Tensor | None:
            if value is None:
                return None
            part = torch.where(count > 0, value, 0) * share if is_mean else value.float()
            return sum_over_ranks(part, sharding).to(value.dtype)

        sums = [combined(each, args[reduction] == "mean") for each in sums]
        return (
            *sums,
            combined(accuracy, True),
            replace(predicted, Tensor, lambda x: from_local(x, sharding)),
        )

    return rule


_liger("CrossEntropy")(class_loss(target=1, weight=2, ignore_index=3, reduction=6))
_liger("FusedLinearCrossEntropy")(class_loss(target=2, weight=4, ignore_index=5, reduction=8))
