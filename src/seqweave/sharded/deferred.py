"""A tensor whose token-wise operations are noted, and run only when something else needs it.

Noted operations can run in tiles. So a language model's logits go into its loss without ever
existing all at once, and with `save_memory` neither do an MLP's activations.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch, call
from seqweave.nested import find
from seqweave.ops import token_tiles
from seqweave.ops.token_tiles import Operation, Program, Value
from seqweave.sharded import aliases, gradients
from seqweave.sharded.rulebook import Function, writes_first
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, Wrapper, from_local

# What each function makes of a call with a deferred operand. `deferred_rules` fills it.
NOTES: dict[Function, Function] = {}
_GRADIENT_READERS = Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad
_SAMPLE = 256  # elements of a head's weight
_REMEDIES = {
    True: "Logits are computed when they are first used, so clone() them before that",
    False: "With save_memory=True a part's activations are computed late: clone() what it writes",
}


class Input:
    """A tensor as it was when an operation took it. A sharded one has a row for each token."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.stamp = tensor, aliases.stamp(tensor)
        self.sample: Tensor | None = None

    def keep_sample(self) -> Input:
        """A fused optimizer, or one that writes through `.data`, moves no version."""
        if not torch.compiler.is_compiling() and self.tensor.requires_grad:
            self.sample = self._sample().clone()
        return self

    def _sample(self) -> Tensor:
        return self.tensor.detach().flatten()[:: self.tensor.numel() // _SAMPLE + 1]

    def read(self, origin: Origin, is_late: bool = False) -> Tensor:
        tensor = self.tensor
        changed = aliases.has_changed(self.stamp, tensor)
        if is_late and not isinstance(tensor, Sharded):
            changed |= bool(tensor.numel()) and not tensor.untyped_storage().nbytes()
            if not changed and self.sample is not None:
                changed = not self.sample.allclose(self._sample(), 0, 0, equal_nan=True)
        if changed:
            what = "hidden states" if isinstance(tensor, Sharded) else "weights"
            raise ValueError(
                f"the {what} that a tensor is computed from have changed since the forward, as by "
                f"an optimizer's step. {_REMEDIES[origin.is_head]}"
            )
        return tensor


@dataclass(eq=False)
class Node:
    step: Operation  # whose operands are nodes, inputs and constants
    features: int


Term = Node | Input


@dataclass(eq=False)
class Origin:
    """What all the tensors have in common that follow from one deferred input."""

    width: int
    is_head: bool
    call: call.Call = field(default_factory=lambda: call.current.cell.value)
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    saves_memory: bool = False
    members: list[weakref.ref[Deferred]] = field(default_factory=list)
    # By their tensors' ids, so that a program takes each once.
    inputs: weakref.WeakValueDictionary[int, Input] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def compute_all(self) -> None:
        for reference in self.members[::-1]:
            if (each := reference()) is not None:
                each.unwrapped()


class Deferred(Wrapper):
    term: Term
    origin: Origin
    example: Tensor  # with no token: its features, dtype and device
    outline: Tensor  # on the meta device: one device's shape and strides
    viewed: tuple[Deferred, Callable[[Tensor], Tensor]] | None  # its base, if it is a view
    value: Tensor | None
    is_bypassed = False  # something was computed from it that has no edge to it

    def __new__(cls, term: Term, origin: Origin, example: Tensor, outline: Tensor) -> Deferred:
        self: Any = _torch.dispatch.make_wrapper(
            cls, outline.shape, outline.stride(), dtype=example.dtype, device="meta"
        )
        self.term, self.origin, self.example, self.outline = term, origin, example, outline
        self.viewed, self.value = None, term.tensor if isinstance(term, Input) else None
        origin.members.append(weakref.ref(self))
        return self

    @classmethod
    def of(cls, tensor: Sharded, origin: Origin) -> Deferred:
        outline = torch.empty_strided(tensor.shape, tensor.spec.strides, device="meta")
        return cls(Input(tensor), origin, example_of(tensor), outline)

    def like(self) -> Tensor:
        return self.example if self.value is None else _like(self.value)

    @property
    def is_pending(self) -> bool:
        return self.value is None and (self.viewed is None or self.viewed[0].is_pending)

    def unwrapped(self) -> Tensor:
        if self.value is None:
            if self.viewed is not None:
                self.viewed[0].unwrapped()
            origin, is_late = self.origin, not call.current.cell.value.is_parallel
            with (
                call.entered(origin.call),
                torch.inference_mode(self.example.is_inference()),
                torch.set_grad_enabled(origin.with_gradients),
            ):
                self.value = self._computed(is_late)
        return self.value

    def _computed(self, is_late: bool) -> Tensor:
        if self.viewed is not None:
            return self.viewed[1](self.viewed[0].unwrapped())
        program, inputs = self.program(is_late=is_late)
        if self.origin.is_head or len(program.steps) == 1:
            return program(*inputs)
        rows = token_tiles.in_tiles(program, plain_inputs(program, inputs), self.example.detach())
        lead: Any = inputs[0]
        return from_local(rows.view(*lead.local.shape[:-1], rows.size(-1)), lead.sharding)

    def program(
        self, last: Node | None = None, is_late: bool = False
    ) -> tuple[Program, list[Tensor]]:
        """With its inputs. `last` is one more step."""
        nodes, inputs = parts_of(last or self.term)
        numbers = {each: Value(n) for n, each in enumerate([*inputs, *nodes])}
        steps = tuple(with_operands(each.step, numbers.__getitem__) for each in nodes)
        rows = len([each for each in inputs if isinstance(each.tensor, Sharded)])
        width = self.origin.width
        widest = max([width, *[each.features for each in nodes]])
        least = width // (16 if self.origin.saves_memory else 2)
        return Program(steps, rows, width, widest, least), [
            each.read(self.origin, is_late) for each in inputs
        ]

    def rows(self) -> list[Any]:
        """The sharded tensors from which it is computed."""
        found = [each.tensor for each in parts_of(self.term)[1]]
        return [each for each in found if isinstance(each, Sharded)]

    @property
    def sharding(self) -> Sharding:
        return self.rows()[0].sharding

    def with_rows(self, rows: Sequence[Tensor], outline: Tensor) -> Deferred:
        nodes, inputs = parts_of(self.term)
        new: dict[Term, Term] = {each: each for each in inputs}
        for old, tensor in zip(inputs, rows, strict=False):
            old.read(self.origin)
            new[old] = Input(tensor)
        for each in nodes:
            new[each] = replace(each, step=with_operands(each.step, new.__getitem__))
        return Deferred(new[self.term], self.origin, self.example, outline)

    def first_look(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.register_hook and _torch.data_parallel.is_fsdp_hook(args[1]):
            # It does not read the gradient, and must run before backward leaves its module.
            sources = self.rows() if self.is_pending else [self.unwrapped()]
            return [each.register_hook(args[1]) for each in sources if each.requires_grad]
        if function in _GRADIENT_READERS and self.is_bypassed:
            raise ValueError(
                "this tensor was used in tiles, so it has no gradient of its own. To read that of "
                "a head's logits or of an MLP's activations, give the layer a forward hook"
            )
        if writes_first(function, kwargs) or kwargs.get("out") is not None:
            self.origin.compute_all()
        elif function in NOTES and torch.is_grad_enabled() == self.origin.with_gradients:
            result = NOTES[function](self, function, *args, **kwargs)
            for each in () if result is NotImplemented else find((args, kwargs), Deferred):
                each.is_bypassed |= each.is_pending and each is not result
            return result
        return NotImplemented


def _like(tensor: Tensor) -> Tensor:
    return tensor.like() if isinstance(tensor, Wrapper) else tensor


def example_of(tensor: Sharded) -> Tensor:
    return tensor.local.new_empty(0, tensor.size(-1)).requires_grad_(tensor.requires_grad)


def outline_of(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, device="meta")


def parts_of(term: Term) -> tuple[list[Node], list[Input]]:
    """The nodes in the order in which they run, and the inputs with the sharded ones first."""
    found: dict[Term, None] = {}
    _visit(found, term)
    inputs = [each for each in found if isinstance(each, Input)]
    inputs.sort(key=lambda each: not isinstance(each.tensor, Sharded))
    return [each for each in found if isinstance(each, Node)], inputs


def _visit(found: dict[Term, None], term: Term) -> Term:
    """No closure, which would be a cycle, and keep the tensors until the collector ran."""
    if term not in found:
        if isinstance(term, Node):
            with_operands(term.step, partial(_visit, found))
        found[term] = None
    return term


def with_operands(step: Operation, change: Callable[[Any], Any]) -> Operation:
    def own(operand: Any) -> Any:
        return change(operand) if isinstance(operand, (Node, Input, Value)) else operand

    args = tuple(map(own, step.args))
    return step._replace(args=args, kwargs=tuple([(k, own(each)) for k, each in step.kwargs]))


def plain_inputs(program: Program, inputs: Sequence[Any]) -> list[Tensor]:
    """This rank's rows as matrices, and the weights, whose gradients the ranks will add up."""
    cp, rows = inputs[0].sharding.cp, [each.local for each in inputs[: program.rows]]
    rows = [x.reshape(math.prod(x.shape[:-1]), x.size(-1)) if x.ndim > 1 else x for x in rows]
    return [*rows, *[gradients.replicated(each, cp) for each in inputs[program.rows :]]]
