"""Tell a user whether their own model is right when it is sharded, and what each rank saves."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqweave import _torch, hooks
from seqweave.context import ContextParallel
from seqweave.models import contexts, costs, enable, generators
from seqweave.models.route import is_parallel, route_of
from seqweave.nested import find, replace
from seqweave.sharded.redistribute import full_tensors
from seqweave.sharded.tensor import Sharded


@dataclass(frozen=True)
class ModelReport:
    """What `check_model` found. It is the same on all ranks, and prints as a table."""

    output_error: float  # the largest, relative to each tensor's largest value
    gradient_error: float | None  # likewise; None if nothing has a gradient
    tolerance: float  # what rounding can explain
    arithmetic: tuple[float, ...]  # each rank's share of one process's forward FLOPs
    memory: tuple[float, ...]  # each rank's peak over one process's, beyond weights and gradients
    gathers: tuple[tuple[str, str, int], ...]  # layer, cause, and how often
    bytes_per_token: tuple[int, ...]  # each rank's peak for a token that it holds; () if none does
    longest_sequence: int | None  # that all the ranks' devices would hold at that rate

    @property
    def right(self) -> bool:
        return max(self.output_error, self.gradient_error or 0) <= self.tolerance

    def __str__(self) -> str:
        gradients = "none" if self.gradient_error is None else f"{self.gradient_error:.1e}"
        lines = [
            f"The model {'matches' if self.right else 'DOES NOT MATCH'} one process "
            f"(tolerance {self.tolerance:.0e}).",
            f"  output error    {self.output_error:.1e}",
            f"  gradient error  {gradients}",
            f"Each rank's share of one process's cost (ideal: {1 / len(self.memory):.0%}):",
            f"  arithmetic      {'  '.join(f'{each:4.0%}' for each in self.arithmetic)}",
            f"  memory          {'  '.join(f'{each:4.0%}' for each in self.memory)}",
        ]
        if self.bytes_per_token:
            sizes = "  ".join(f"{each:,}" for each in self.bytes_per_token)
            lines.append(f"Each rank's bytes for a token: {sizes}")
            lines.append(f"At that rate, a sequence of {self.longest_sequence:,} tokens would fit.")
        lines.append("Gathers:" if self.gathers else "No operation gathers the sequence.")
        lines += [f"  {count} x {cause} in {layer}" for layer, cause, count in self.gathers]
        return "\n".join(lines)


class _Measured(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]
    cost: costs.StepCost


def check_model(model: nn.Module, cp: Any, /, *args: Any, **kwargs: Any) -> ModelReport:
    """Run a model whole and sharded, and compare the two. All ranks must call this alike.

    Both runs include a backward pass, unless gradients are off. The whole run must fit one device,
    so pass a short sequence. The model, its gradients and the random state are left as they were.

    Args:
        model: A module that is not yet wrapped in FSDP. If it is not parallel, it is checked with
            `sharded_outputs=True`. If it is, it is checked as it is, against a copy.
        cp: A `ContextParallel`, a config, or None for all ranks. A parallel model keeps its own.
        *args: The model's whole inputs.
        **kwargs: Likewise.

    Returns:
        A printable report, with the fields `right`, `output_error`, `gradient_error`, `arithmetic`,
        `memory`, `bytes_per_token`, `longest_sequence` and `gathers`. The longest sequence is an
        estimate, and too low where a few tokens leave the weights' temporaries to set the peak.

    Raises:
        ValueError: The model is no module, gives no tensor, or cannot be sharded.
        RankMismatchError: The ranks' inputs differ.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"check_model takes an nn.Module, got {type(model).__name__}")
    model = single = hooks.unwrapped(model)
    route = route_of(model)
    cp = route.cp if route else contexts.context_of(cp)
    gathers: list[tuple[str, str]] = []
    tokens: list[float] = []
    first = find((args, kwargs), Tensor)[:1]
    ids = sum(each.numel() for each in first if not each.is_floating_point())
    with contextlib.ExitStack() as at_end:
        at_end.callback(generators.give_back, generators.Generators().adopt_first(cp._cp_group))
        with contextlib.ExitStack() as undo:
            if is_parallel(model):
                single = copy.deepcopy(model)
                enable.disable_parallelism(single)
            else:
                enable.enable_parallelism(model, cp, sharded_outputs=True)
                undo.callback(enable.disable_parallelism, model)
            if route := route_of(model):
                route.gathers = gathers
                undo.callback(setattr, route, "gathers", None)
                for block in route.blocks:
                    undo.enter_context(block.register_forward_hook(partial(_count, tokens, ids)))
            got = _measure(model, cp, args, kwargs)
        # Second, since enabling is what tells a library's cache from an output.
        expected = _measure(single, cp, args, kwargs)
    return _report(cp, model, got, expected, gathers, max(tokens, default=0))


@_torch.compiler.never_compiled
def _count(tokens: list[float], ids: int, block: nn.Module, args: Any, output: Any) -> None:
    """This rank's, over all samples. `ids` is their whole number, if the input tells it."""
    for each in () if torch.compiler.is_compiling() else find(output, Sharded)[:1]:
        whole = ids or math.prod(each.shape[:-1])
        tokens.append(whole * each.sharding.owned / each.sharding.length)


def _free_bytes(model: nn.Module, cp: ContextParallel, with_gradients: bool) -> float:
    """Of this rank's device, beside the weights and their gradients. An optimizer needs more."""
    tensors = [*model.parameters(), *model.buffers()]
    device = next((each.device for each in tensors if not each.is_meta), torch.device("cpu"))
    if device.type == "cpu":
        neighbours = cp._cp_group.hosts.count(cp._cp_group.hosts[cp.rank])
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / neighbours
    else:
        total = torch.get_device_module(device).get_device_properties(device).total_memory
    return total - sum(x.nbytes * (1 + (with_gradients and x.requires_grad)) for x in tensors)


def _measure(model: nn.Module, cp: ContextParallel, args: Any, kwargs: Any) -> _Measured:
    cost, parameters = costs.StepCost(), [each for each in model.parameters() if each.requires_grad]
    device = next((each.device for each in model.parameters() if not each.is_meta), None)
    args, kwargs = copy.deepcopy(replace((args, kwargs), Tensor, Tensor.detach))
    with _left_as_it_was(model, parameters):
        with costs.peak_memory(cost, device or torch.device("cpu")):
            with cp.record() as record, costs.FlopCount(cost, record):
                output = model(*args, **kwargs)
            loss = _loss(output)
            if loss is not None:
                loss.backward()
        gradients = [
            torch.zeros_like(each) if each.grad is None else each.grad for each in parameters
        ]
    outputs = full_tensors([each.detach() for each in _tensors(output)])
    if not outputs:
        raise ValueError(f"{type(model).__name__} gave no tensor to compare")
    return _Measured(outputs, [] if loss is None else gradients, cost)


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module, parameters: list[nn.Parameter]) -> Iterator[None]:
    gradients, states = [each.grad for each in parameters], generators.Generators()
    buffers = [(each, each.clone()) for each in model.buffers()]
    for each in parameters:
        each.grad = torch.zeros_like(each) if torch.is_grad_enabled() else None
    try:
        yield
    finally:
        states.restore()
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = gradient
        for buffer, old in buffers:
            buffer.data.copy_(old)


def _tensors(output: Any) -> list[Tensor]:
    """A language model's logits count only without a loss, as they are not always returned."""
    if isinstance(getattr(output, "loss", None), Tensor):
        return [output.loss]
    return find(output, Tensor, objects=True)


def _loss(output: Any) -> Tensor | None:
    """Each element gets its own weight, and none of it needs a tensor of the whole's size."""
    terms = []
    for each in _tensors(output):
        if each.requires_grad:
            each = each.real if each.is_complex() else each
            for size in reversed(each.shape):
                each = (each * (torch.arange(size, device=each.device).cos() + 0.5)).sum(-1)
            terms.append(each)
    return torch.stack([each.double() for each in terms]).sum() if terms else None


def _report(
    cp: ContextParallel,
    model: nn.Module,
    got: _Measured,
    expected: _Measured,
    gathers: list[tuple[str, str]],
    tokens: float,
) -> ModelReport:
    own = [
        _largest_error(got.outputs, expected.outputs),
        _largest_error(got.gradients, expected.gradients),
        got.cost.flops / expected.cost.flops if expected.cost.flops else math.nan,
        got.cost.memory / max(expected.cost.memory, 1),
        got.cost.memory / tokens if tokens else 0,
        _free_bytes(model, cp, bool(got.gradients)),
    ]
    found = cp._all_gather(torch.tensor(own, dtype=torch.float64, device="cpu")).T.tolist()
    outputs, gradients, arithmetic, memory, rates, free = found
    longest = cp.size * max(min(free), 0) // max(rates) if all(rates) else None
    halves = torch.bfloat16, torch.float16
    rounds = any(each.dtype in halves for each in (*model.parameters(), *expected.outputs))
    rounds = rounds or _torch.dispatch.any_autocast_enabled()
    on_cpu = all(each.device.type == "cpu" for each in expected.outputs)
    return ModelReport(
        output_error=max(outputs),
        gradient_error=max(gradients) if expected.gradients else None,
        tolerance=5e-2 if rounds else 1e-4 if on_cpu else 2e-3,  # accelerators may use TF32
        arithmetic=tuple(arithmetic),
        memory=tuple(memory),
        gathers=tuple((*each, count) for each, count in collections.Counter(gathers).items()),
        bytes_per_token=tuple(map(math.ceil, rates)) if all(rates) else (),
        longest_sequence=None if longest is None else int(longest),
    )


def _largest_error(got: list[Tensor], expected: list[Tensor]) -> float:
    """A tensor that is nearly zero is judged by the size of the others."""
    if [each.shape for each in got] != [each.shape for each in expected]:
        return math.inf
    pairs = [(a + 0.0, b + 0.0) for a, b in zip(got, expected, strict=True) if b.numel()]
    sizes = [float(b.abs().nan_to_num(0, 0).max()) for _, b in pairs]
    errors = [
        float(torch.where(a == b, 0, (a - b).abs()).nan_to_num(math.inf).max()) for a, b in pairs
    ]
    floor = 0.01 * max(sizes, default=0) + 1e-30
    return max(
        (error / (size + floor) for error, size in zip(errors, sizes, strict=True)), default=0
    )
