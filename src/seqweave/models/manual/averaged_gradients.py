"""Leave one device's gradients behind a model that runs on plain shards.

Inside it, a rank's gradient is its own part times the number of ranks. So the mean is taken of each
gradient that leaves: those of the inputs at once, and those of the parameters as backward ends.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.encoding import handle_of, target_of
from seqweave.ops.all_reduce import all_reduce_op
from seqweave.sharded import averaging, gradients


class AveragedGradients:
    def __init__(self, model: nn.Module, cp: ContextParallel) -> None:
        self.model, self.cp, self.handle = model, cp, handle_of(self)
        self._by_ddp: frozenset[int] = frozenset()
        self._backward = -1  # the latest that was noticed

    def __deepcopy__(self, memo: dict[int, Any]) -> AveragedGradients:
        return AveragedGradients(memo.get(id(self.model), self.model), self.cp)

    def input(self, tensor: Tensor) -> Tensor:
        return (
            _Mean.apply(tensor, self.cp._handle, self.cp.size) if tensor.requires_grad else tensor
        )

    def output(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        if torch.compiler.is_dynamo_compiling():
            return _watched_op(tensor, self.handle)
        self.note_forward()
        tensor.register_hook(lambda _: self.note_backward())
        return tensor

    def note_forward(self) -> None:
        self._by_ddp = averaging.by_running_ddp(self.cp)

    def note_backward(self) -> None:
        gradients.refuse_second_derivative()
        if self._backward == (number := _torch.autograd.backward_number()):
            return
        self._backward, trained = number, self._trained()
        if _torch.autograd.accumulates():
            # Twice, so as to come after DDP and FSDP, which write `.grad` at the end too.
            average = partial(_torch.autograd.after_backward, self._average_accumulated)
            _torch.autograd.after_backward(average)
            return
        for name, each in trained.items():  # `autograd.grad` leaves nothing in `.grad`
            _torch.autograd.after_backward(each.register_hook(partial(self._mean, name)).remove)

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    def _mean(self, name: str, gradient: Tensor) -> Tensor:
        self.cp._cp_group.agree({"operation": "the mean of a gradient", "parameter": name}, None)
        return gradients.mean(self.cp, False, gradient)

    @torch.no_grad()
    def _average_accumulated(self) -> None:
        """What earlier steps left there is the same on all ranks, and stays as it is."""
        trained = [
            each
            for each in self._trained().values()
            if id(each) not in self._by_ddp and not averaging.is_sharded_over(each, self.cp)
        ]
        if not trained:
            return
        used = torch.tensor([each.grad is not None for each in trained], device="cpu")
        for each, is_used in zip(trained, self.cp._all_gather(used).any(0).tolist(), strict=True):
            if is_used:  # perhaps on other ranks alone, as an expert may be
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad
                own = each.grad.to_local() if hasattr(each.grad, "device_mesh") else each.grad  # type: ignore[attr-defined]
                own.copy_(gradients.mean(self.cp, False, own))


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, handle: Tensor, ranks: int) -> Tensor:
        ctx.handle, ctx.ranks = handle, ranks
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return all_reduce_op(gradient / ctx.ranks, ctx.handle), None, None


_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("seqweave::watched", mutates_args=(), tags=_TAGS)
def _watched_op(tensor: Tensor, handle: Tensor) -> Tensor:
    """A graph's stand-in for a hook on its output."""
    target_of(handle).note_forward()
    return tensor.clone()


@torch.library.custom_op("seqweave::watched_backward", mutates_args=(), tags=_TAGS)
def _watched_backward_op(gradient: Tensor, handle: Tensor) -> Tensor:
    target_of(handle).note_backward()
    return gradient.clone()


_watched_op.register_fake(lambda tensor, handle: torch.empty_like(tensor))
_watched_backward_op.register_fake(lambda gradient, handle: torch.empty_like(gradient))
_watched_op.register_autograd(
    lambda ctx, gradient: (_watched_backward_op(gradient, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)
