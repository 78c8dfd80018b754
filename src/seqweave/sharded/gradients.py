"""Keep every gradient that the model can see equal to one device's.

| Tensor                         | Its gradient on a rank                             |
|--------------------------------|----------------------------------------------------|
| a shard                        | its rows of one device's                           |
| a whole tensor                 | one device's                                       |
| a whole tensor, inside a rule  | a partial sum: the ranks' gradients add up to it   |

The functions here are identities, which convert a gradient on its way back from one kind to
another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.call import Averager
from seqweave.context import ContextParallel
from seqweave.ops.all_reduce import all_reduce_op
from seqweave.sharded.averaging import averager_of
from seqweave.sharded.sharding import Ranks

Map = Callable[[Tensor], Tensor]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Map, backward: Map) -> Tensor:
        ctx.map = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        return ctx.map(gradient), None, None


# `linear(tensor, forward, backward)`. `forward` gives a new tensor or a detached one, never a view.
linear = _torch.autograd.builtin_apply(_Linear)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise ValueError("a parallel model has no second derivatives; drop create_graph=True")


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def replicated(whole: Tensor, cp: ContextParallel) -> Tensor:
    """For a whole tensor that is about to meet shards. Its partial gradients are summed."""
    if not (whole.requires_grad and torch.is_grad_enabled()):
        return whole
    return linear(whole, Tensor.detach, partial(total, cp, averager_of(whole, cp)))


def finished(whole: Tensor, cp: ContextParallel) -> Tensor:
    """For a rule's whole result. Every rank gets all of its gradient, which must count once."""
    if not needs_gradient(whole):
        return whole
    return linear(whole, Tensor.detach, torch.zeros_like if cp.rank else Tensor.detach)


def averaged(whole: Tensor, cp: ContextParallel) -> Tensor:
    """For a tensor of which each rank gets a gradient of its own. Their mean counts."""
    return linear(whole, Tensor.detach, partial(mean, cp, None)) if needs_gradient(whole) else whole


def total(cp: ContextParallel, averager: Averager | None, gradient: Tensor) -> Tensor:
    """The sum over the ranks, or a value whose average DDP or FSDP will turn into that."""
    if _will_be_averaged(cp, averager):
        return gradient * cp.size
    if type(gradient) is not Tensor and _torch.distributed.is_dtensor(gradient):
        return _torch.distributed.with_local(gradient, partial(total, cp, None))
    if gradient.is_sparse:
        return total(cp, None, gradient.to_dense()).to_sparse(gradient.sparse_dim())
    return all_reduce_op(gradient, cp._handle)


def mean(cp: ContextParallel, averager: Averager | None, gradient: Tensor) -> Tensor:
    if _will_be_averaged(cp, averager):
        return gradient
    return total(cp, None, gradient / cp.size)


def _will_be_averaged(cp: ContextParallel, averager: Averager | None) -> bool:
    """`autograd.grad` goes past the wrappers. A graph's parameters are averaged outside it."""
    if averager is None or torch.compiler.is_compiling():
        return averager is not None
    return _torch.autograd.accumulates() and averager() and not Ranks.of(cp).has_parameter_hooks


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reduce: Any, cp: ContextParallel, ask: bool, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.reduce, ctx.cp, ctx.ask = reduce, cp, ask
        ctx.zeros = [partial(torch.zeros, t.shape, dtype=t.dtype, device=t.device) for t in tensors]
        ctx.averagers = [averager_of(each, cp) for each in tensors]
        return tuple([each.detach() for each in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        refuse_second_derivative()
        cp, used = ctx.cp, [each is not None for each in gradients]
        if ctx.ask and not all(_will_be_averaged(cp, each) for each in ctx.averagers):
            used = cp._all_gather(torch.tensor(used, device="cpu")).any(0).tolist()
        found = zip(ctx.zeros, ctx.averagers, gradients, used, strict=True)
        reduced = [
            ctx.reduce(cp, left, zeros() if own is None else own) if is_used else None
            for zeros, left, own, is_used in found
        ]
        return None, None, None, *reduced


def together(
    reduce: Callable[..., Tensor], tensors: Sequence[Tensor], cp: ContextParallel, ask: bool = False
) -> Sequence[Tensor]:
    """Reduce the gradients of all these whole tensors at once, by `total` or `mean`.

    With `ask`, a rank may use only some of them, as it does experts.
    """
    return _torch.autograd.builtin_apply(_Together)(reduce, cp, ask, *tensors) if tensors else ()
