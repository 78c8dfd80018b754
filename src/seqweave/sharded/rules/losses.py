"""Rules for scoring tokens, by which the logits stay on their ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.redistribute import align
from seqweave.sharded.rulebook import Function, collective
from seqweave.sharded.rules.reductions import sum_over_ranks
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local


@collective("cross_entropy nll_loss")
def class_loss(
    function: Function,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    **smoothing: float,
) -> Any:
    """`scores` is `[samples, classes, ...]`, and `target` has class numbers or probabilities."""
    if not isinstance(scores, Sharded) or scores.dim() < 2 or scores.sharding.dim == 1:
        return NotImplemented
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return NotImplemented
    shape, numbered = scores.shape, not target.is_floating_point()
    per_token = shape[:1] + shape[2:]
    if target.shape != (per_token if numbered else shape) or isinstance(weight, Sharded):
        return NotImplemented
    sharding = scores.sharding.at(max(scores.sharding.dim - 1, 0))
    own = align(target, sharding if numbered else scores.sharding, function)
    own = own.long() if own.dtype == torch.uint8 else own  # or it would index as a mask
    losses = function(
        scores.local, own, weight, ignore_index=ignore_index, reduction="none", **smoothing
    )
    if reduction == "none":
        return from_local(losses, sharding)

    counts = counted(own, weight, ignore_index) if numbered else torch.ones_like(losses)
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return reduced(total, counts, sharding, reduction).to(losses.dtype)


def counted(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What each token adds to the divisor of a mean."""
    counts = target != ignore_index
    return counts if weight is None else counts * weight[target * counts]


def reduced(total: Tensor, counts: Tensor, sharding: Sharding, reduction: str) -> Tensor:
    sums = sum_over_ranks(torch.stack([total, counts.sum(dtype=total.dtype)]), sharding)
    return sums[0] / (sums[1] if reduction == "mean" else 1)
