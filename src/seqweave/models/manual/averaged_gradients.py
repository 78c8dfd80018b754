"""Leave one device's gradients behind a model that runs on plain shards.

Inside it, a rank's gradient is its own part times the number of ranks. So the mean is taken of each
gradient that leaves: those of the inputs at once, and those of the parameters as backward ends.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch
from seqweave.call import Averager
from seqweave.context import ContextParallel
from seqweave.encoding import handle_of, target_of
from seqweave.ops.all_reduce import all_reduce_op
from seqweave.sharded import averaging, gradients
from seqweave.sharded.sharding import Ranks


class AveragedGradients:
    def __init__(self, model: nn.Module, cp: ContextParallel) -> None:
        self.model, self.cp, self.handle = model, cp, handle_of(self)
        self.by_ddp: Mapping[int, Averager] = {}  # of the latest compiled call
        self._backward = -1  # the latest that was noticed
        self._leaves: dict[int, Tensor] = {}  # by their ids, as are the next two
        self._left_to_ddp: set[int] = set()
        self._hooked: set[int] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> AveragedGradients:
        return AveragedGradients(memo.get(id(self.model), self.model), self.cp)

    def input(self, tensor: Tensor) -> Tensor:
        if not gradients.needs_gradient(tensor):
            return tensor
        return _Argument.apply(tensor, self.cp._handle, self.cp.size)

    def output(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        if torch.compiler.is_dynamo_compiling():
            return _watched_op(tensor, self.handle)
        by_ddp, leaves = averaging.by_running_ddp(self.cp), _leaves_behind(tensor)
        tensor.register_hook(lambda _: self.note_backward(by_ddp, leaves))
        return tensor

    def note_backward(self, by_ddp: Mapping[int, Averager], leaves: Sequence[Tensor]) -> None:
        """Backward has reached an output. Its `leaves` need not be the model's own parameters."""
        gradients.refuse_second_derivative()
        accumulates = _torch.autograd.accumulates()
        if self._backward != (number := _torch.autograd.backward_number()):
            self._backward, self._leaves, self._left_to_ddp, self._hooked = number, {}, set(), set()
            if accumulates:  # twice, to come after DDP and FSDP, which write `.grad` at the end too
                last = partial(_torch.autograd.after_backward, self._average_accumulated)
                _torch.autograd.after_backward(last)
        self._leaves.update((id(each), each) for each in leaves)
        self._left_to_ddp.update(key for key, averager in by_ddp.items() if averager())
        # `autograd.grad` leaves nothing in `.grad`, and a hook must see the true gradient.
        if not accumulates or Ranks.of(self.cp).has_parameter_hooks:
            for name, each in self._trained().items():
                if id(each) not in self._hooked:
                    self._hooked.add(id(each))
                    hook = _torch.autograd.register_first_hook(each, partial(self._mean, name))
                    _torch.autograd.after_backward(hook.remove)
        if not accumulates:
            _torch.autograd.after_backward(self._leaves.clear)

    def _trained(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = dict(self.model.named_parameters())
        others = self._leaves.keys() - map(id, found.values())
        in_order = [each for key, each in self._leaves.items() if key in others]
        found.update((f"leaf {at}", each) for at, each in enumerate(in_order))
        return {name: each for name, each in found.items() if each.requires_grad}

    def _mean(self, name: str, gradient: Tensor) -> Tensor:
        self.cp._cp_group.agree({"operation": "the mean of a gradient", "parameter": name}, None)
        return gradients.mean(self.cp, None, gradient)

    @torch.no_grad()
    def _average_accumulated(self) -> None:
        """What earlier steps left in `.grad` is the same on all ranks, and stays as it is."""
        leaves = [
            each
            for each in self._trained().values()
            if id(each) not in self._left_to_ddp and not averaging.is_sharded_over(each, self.cp)
        ]
        self._leaves.clear()
        if not leaves:
            return
        used = torch.tensor([each.grad is not None for each in leaves], device="cpu")
        for each, is_used in zip(leaves, self.cp._all_gather(used).any(0).tolist(), strict=True):
            if is_used:  # perhaps on other ranks alone, as an expert may be
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad
                own = each.grad.to_local() if hasattr(each.grad, "device_mesh") else each.grad  # type: ignore[attr-defined]
                own.copy_(gradients.mean(self.cp, None, own))


def _leaves_behind(output: Tensor) -> list[Tensor]:
    """Short of those behind the model's arguments, and FSDP's, which pass their gradients on."""
    seen, pending, found = set(), [output.grad_fn], list[Tensor]()
    while pending:
        if (node := pending.pop()) is None or node in seen or node.name() == "_ArgumentBackward":
            continue
        seen.add(node)
        pending += [source for source, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        found += [] if leaf is None or averaging.is_unsharded_by_fsdp(leaf) else [leaf]
    return found


class _Argument(torch.autograd.Function):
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
    owner = target_of(handle)
    with torch.enable_grad():
        owner.by_ddp = averaging.by_running_ddp(owner.cp)
    return tensor.clone()


@torch.library.custom_op("seqweave::watched_backward", mutates_args=(), tags=_TAGS)
def _watched_backward_op(gradient: Tensor, handle: Tensor) -> Tensor:
    owner = target_of(handle)
    owner.note_backward(owner.by_ddp, ())
    return gradient.clone()


_watched_op.register_fake(lambda tensor, handle: torch.empty_like(tensor))
_watched_backward_op.register_fake(lambda gradient, handle: torch.empty_like(gradient))
_watched_op.register_autograd(
    lambda ctx, gradient: (_watched_backward_op(gradient, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)
