"""Every transformer class in diffusers, against one process."""

import contextlib
import re
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import seqweave as sw
from seqweave.models.blocks import find_blocks
from tests.sweep.comparison import TOLERANCE, gathers_in, largest_error
from tests.zoo import small_models

BFLOAT16_TOLERANCE = 2**-7  # a few float32 models round to bfloat16 inside
ENOUGH = 73  # classes that must match with each rank under half of the work
# They call FlexAttention, which has no backward on a CPU.
FORWARD_ONLY = "AnyFlowFARTransformer3DModel", "Kandinsky6SRTransformer3DModel"
# With or without seqweave, torch 2.13's vectorised CPU code gets the gradient of a norm wrong in
# HunyuanVideo's block, whose input is transposed.
SCALAR_CODE = {"cpp.simdlen": 1}
COLUMNS = "Class", "Result", "Output error", "Gradient error", "Busiest rank", "Gathers, or reason"


class Result(NamedTuple):
    name: str
    output_error: float = 0.0
    gradient_error: float = 0.0
    share: float = 1.0
    gathers: tuple[str, ...] = ()
    rounds: bool = False
    refusal: str = ""

    @property
    def verdict(self):
        if self.refusal:
            return "refused"
        tolerance = BFLOAT16_TOLERANCE if self.rounds else TOLERANCE
        if max(self.output_error, self.gradient_error) > tolerance:
            return "WRONG"
        return "matches" if self.share < 0.5 else "matches, little shared"

    def cells(self):
        if self.refusal:
            return self.name, self.verdict, "", "", "", self.refusal
        note = " (bf16)" * self.rounds
        errors = f"{self.output_error:.0e}", f"{self.gradient_error:.0e}{note}"
        return self.name, self.verdict, *errors, f"{self.share:.0%}", ", ".join(self.gathers)


class BlockProducts(TorchDispatchMode):
    """Counts the FLOPs of linear layers and convolutions inside the members of any ModuleList."""

    supports_higher_order_operators = True  # flex_attention is one

    def __init__(self, model):
        super().__init__()
        self.flops, self.depth, self.saw_bfloat16 = 0, 0, False
        stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
        self.blocks = [block for stack in stacks for block in stack.children()]

    @contextlib.contextmanager
    def counting(self):
        with contextlib.ExitStack() as hooks, self:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_pre_hook(lambda *_: self.descend(1)))
                hooks.enter_context(block.register_forward_hook(lambda *_: self.descend(-1)))
            yield

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or `flex_attention`, which compiles itself, would refuse to run

    def descend(self, levels):
        self.depth += levels

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        aten, name = torch.ops.aten, getattr(function, "overloadpacket", None)
        if self.depth and name in (aten.mm, aten.addmm, aten.convolution):
            self.flops += flop_registry[name](*args, out_val=out)
        self.saw_bfloat16 |= getattr(out, "dtype", None) == torch.bfloat16
        return out


def step(model, inputs, count=True):
    """The outputs, and the gradients of the parameters and of the hidden states."""
    torch.manual_seed(1)
    states = tree_leaves(inputs.get("hidden_states", []))
    leaves = [*(each.requires_grad_() for each in states), *model.parameters()]
    products = BlockProducts(model)
    with products.counting() if count else contextlib.nullcontext():
        output = model(**inputs)
    output = list(output.values()) if isinstance(output, dict) else output
    outputs = [each for each in tree_leaves(output) if isinstance(each, torch.Tensor)]
    if not outputs or any(type(each) is not torch.Tensor for each in outputs):
        raise TypeError(f"expected ordinary tensors, got {output}")
    if torch.is_grad_enabled():
        sum((each * torch.randn(each.shape)).sum() for each in outputs).backward()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]
    return outputs, gradients, products


def compare(name, cp, compiled=None):
    model, inputs = small_models.build(name)
    sw.enable_parallelism(model, cp)
    if compiled:
        torch.compiler.reset()
        for each in [model] if compiled == "whole" else find_blocks(model).values():
            each.compile(fullgraph=True, options=SCALAR_CODE)
    backward = torch.set_grad_enabled(name not in FORWARD_ONLY)
    with backward, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outputs, gradients, shared = step(model, inputs, count=not compiled)
        except sw.RankMismatchError:  # a fault, since the ranks have the same inputs
            raise
        except ValueError as error:
            return Result(name, refusal=re.split(r";| \(", str(error))[0])
        expected_outputs, expected_gradients, whole = step(*small_models.build(name))
    found = [
        largest_error(outputs, expected_outputs),
        largest_error(gradients, expected_gradients),
        shared.flops / whole.flops,
    ]
    worst = torch.tensor(found)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    gathers = tuple(sorted({operation for operation, _ in gathers_in(caught)}))
    return Result(name, *worst.tolist(), gathers, whole.saw_bfloat16)


def classes():
    return small_models.classes()


def run(name, cp, arguments):
    return compare(name, cp, arguments.compile)


def fall_short(results):
    return sum(each.verdict == "matches" for each in results) < ENOUGH
