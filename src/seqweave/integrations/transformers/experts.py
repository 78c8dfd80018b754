"""transformers' experts are token-wise, but sort their tokens, which no rule can follow."""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers.integrations import moe

from seqweave import _torch, hooks
from seqweave.backends.hardware import autocast_dtype
from seqweave.integrations.transformers.stock import is_stock
from seqweave.markers import marker
from seqweave.nested import find
from seqweave.ops.token_tiles import Operation, Program, Value, in_tiles
from seqweave.sharded import opaque
from seqweave.sharded.rulebook import Function
from seqweave.sharded.tensor import Wrapper

# Those that take `(hidden states, experts, weights)` as `use_experts_implementation`'s do.
_UNDECORATED = "transformers:DbrxExperts", "transformers:SwitchTransformersExperts"

_templates: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()


def install(model: nn.Module, saves_memory: bool, undo: ExitStack) -> None:
    firsts: dict[Any, nn.Module] = {}
    for module in model.modules():
        is_decorated = getattr(type(module).forward, "__globals__", None) is vars(moe)
        if is_decorated or opaque.table_key(type(module)) in _UNDECORATED:
            # Layers that are alike have one name in a graph, so that their blocks can share it.
            kind = *map(type, module.modules()), id(getattr(module, "config", module))
            first = firsts.setdefault(kind, module)
            _templates[name := str(id(first))] = first
            hooks.override(module, "forward", _forward, name, saves_memory, undo=undo)


@functools.partial(_torch.compiler.never_compiled, callees=False)
def _forward(
    module: Any, forward: Function, name: str, saves_memory: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if is_dynamo_compiling():
        if kwargs or list(module.children()) != list(module.modules())[1:] or not _is_stock(module):
            return forward(*args, **kwargs)
        settings = {k: v for k, v in vars(module).items() if isinstance(v, (int, float, str))}
        return _in_graph(name, dict(module.named_parameters()), settings, args)
    if not find((args, kwargs), Wrapper) or not _is_stock(module):
        return forward(*args, **kwargs)
    is_stacked = _is_stacked(module)
    if saves_memory and is_stacked and not kwargs and all(isinstance(x, Tensor) for x in args):
        forward = functools.partial(_in_tiles, module, forward)
    return opaque.run_declared(module, forward, args, kwargs, uses_all_weights=is_stacked)


def _in_tiles(module: nn.Module, forward: Function, *rows: Tensor) -> Tensor:
    """Each token has a copy for each of its experts."""
    weights, (first, *others) = dict(module.named_parameters()), rows
    is_plain = not any(_torch.dispatch.has_own_dispatch(type(each)) for each in weights.values())
    if not is_plain or first.ndim != 2 or any(len(each) != len(first) for each in others):
        return forward(*rows)

    def of_tile(*inputs: Tensor) -> Tensor:
        own = dict(zip(weights, inputs[len(rows) :], strict=True))
        with _torch.modules.with_parameters(module, own):
            return forward(*inputs[: len(rows)])

    inputs, width, device = [*rows, *weights.values()], first.size(1), first.device.type
    autocast = autocast_dtype(device)
    step = Operation(of_tile, tuple(map(Value, range(len(inputs)))), (), autocast)
    return in_tiles(
        Program((step,), len(rows), width, 2 * width, width // 8), inputs, first.detach()
    )


def _is_stock(module: Any) -> bool:
    """Whether all the code that it will run is transformers' or torch's, on this rank alone."""
    if getattr(module, "_is_expert_parallel", False) or not is_stock(type(module).forward):
        return False
    own = vars(module)[hooks.OVERRIDES][0]
    if not own.of_class and not is_stock(getattr(own.method, "__wrapped__", own.method)):
        return False
    if hasattr(module, "_apply_gate"):
        name = module.config._experts_implementation
        functions = moe.ALL_EXPERTS_FUNCTIONS.get(name, type(module).forward), module._apply_gate
        if not all(map(is_stock, functions)):
            return False
    for each in list(module.modules())[1:]:
        hooked = any(len(found) for found in _torch.modules.module_hooks(each))
        if hooked or not type(each).__module__.startswith(("torch.nn.", "transformers.", "peft.")):
            return False
    return True


def _is_stacked(module: nn.Module) -> bool:
    """With all experts in one tensor, each weight has a gradient whichever are chosen."""
    return hasattr(module, "_apply_gate")


def _run(name: str, weights: dict[str, Tensor], settings: dict[str, Any], args: Any) -> Any:
    module = _templates[name]
    earlier = {key: vars(module)[key] for key in settings}
    vars(module).update(settings)
    try:
        with _torch.modules.with_parameters(module, weights):
            forward = functools.partial(type(module).forward, module)
            if not find(args, Wrapper) or _torch.compiler.is_finding_shapes():
                return forward(*args)
            return opaque.run_declared(module, forward, args, {}, uses_all_weights=True)
    finally:
        vars(module).update(earlier)


def _shapes(*args: Any) -> Any:
    with _torch.compiler.as_compiling():
        return _run(*args)


_in_graph = marker(_shapes)(_run)
