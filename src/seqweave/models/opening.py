"""The handshake that opens a model's call: the ranks compare inputs, weights and generators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch, optimizer_steps, patches
from seqweave.context import ContextParallel
from seqweave.encoding import handle_of, integers, target_of
from seqweave.models import inputs
from seqweave.models.generators import GROUPS, Generators, States
from seqweave.models.weights import Weights
from seqweave.ops.effects import mark_communicating
from seqweave.sharded.sharding import Ranks


class Opening:
    """Every rank takes the first rank's random state, and torch's only with `draws_alike`."""

    def __init__(self, model: nn.Module, cp: ContextParallel, draws_alike: bool) -> None:
        self.model, self.cp, self.draws_alike = model, cp, draws_alike
        self.weights, self.handle = Weights(model), handle_of(self)
        self._generators: Generators | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Opening:
        """A copy starts afresh, with a handle of its own."""
        return Opening(memo.get(id(self.model), self.model), self.cp, self.draws_alike)

    @_torch.compiler.never_compiled
    def begin(self, arguments: Mapping[str, Any], values: Sequence[Any] = ()) -> States:
        """`values` may hold generators. Gives the random states to give back after the call."""
        if is_dynamo_compiling():
            own = _numbers_op(self.handle, torch.is_grad_enabled())
            _settle_op(self.handle, self._exchange(arguments, own))
            return []
        return self.settle(self._exchange(arguments, self.numbers(values)))

    def _exchange(self, arguments: Mapping[str, Any], own: Tensor) -> Tensor:
        return inputs.check_same_inputs(self.cp, arguments, True, own, sampler=self.handle)

    @property
    def sample(self) -> Tensor | None:
        return self.weights.sample

    @_torch.compiler.never_compiled
    def end(self) -> None:
        if not is_dynamo_compiling():
            self.weights.end_call()

    def numbers(self, values: Sequence[Any] = ()) -> Tensor:
        """What this rank tells the others."""
        patches.once(optimizer_steps.watch)
        if channel := self.cp._cp_group.peers:
            channel.mismatch = ""
        digest, drawn = self.weights.digest() if self.cp.check else 0, [0] * GROUPS
        has_hooks = torch.is_grad_enabled() and self.weights.has_gradient_hooks()
        if self.cp.check:
            self._generators = Generators([*values, *self.weights.generators()])
            drawn = self._generators.digests
            drawn = drawn if self.draws_alike else [0, 0, *drawn[2:]]
        return integers([has_hooks, *drawn, digest])

    def settle(self, numbers: Tensor) -> States:
        """Act on every rank's `numbers`."""
        seen, cp_group = numbers.tolist(), self.cp._cp_group
        Ranks.of(self.cp).has_parameter_hooks |= any(each[0] for each in seen)
        if (channel := cp_group.peers) is None:
            return []
        self.weights.settle(channel, [each[-1] for each in seen])
        if self._generators is None:
            return []
        return self._generators.adopt_first(cp_group, [each[1:-1] for each in seen])


_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("seqweave::opening_numbers", mutates_args=(), tags=_TAGS)
def _numbers_op(handle: Tensor, with_gradients: bool) -> Tensor:
    with torch.set_grad_enabled(with_gradients):
        return target_of(handle).numbers()


@torch.library.custom_op("seqweave::settle_opening", mutates_args=(), tags=_TAGS)
def _settle_op(handle: Tensor, numbers: Tensor) -> None:
    """A graph cannot give the random states back at the right moment, so the ranks keep them."""
    target_of(handle).settle(numbers)


_numbers_op.register_fake(lambda handle, _: handle.new_empty(2 + GROUPS))
_settle_op.register_fake(lambda *_: None)
mark_communicating(_numbers_op)
mark_communicating(_settle_op)
