"""Catch the calls that never reach `__torch_function__`.

They are `autograd.Function`s, checkpoints, TorchScript, the transforms of `torch.func`, and hosts'
Python functions. Each is replaced once for the process, by a wrapper that does nothing more unless
it is handed a sharded tensor.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from seqweave import _torch, scope
from seqweave.nested import find, replace
from seqweave.sharded import fused, kept_applies, opaque
from seqweave.sharded.rulebook import HOST_RULES, Function, rule
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import (
    Sharded,
    as_shards,
    as_wholes,
    gather_first,
    mark,
    on_plain_shards,
    plain,
)

# torch's own, for FSDP, DDP and backward hooks. They return their last arguments unchanged.
_PASS_THROUGH = "RegisterPostBackwardFunction", "_DDPSink", "BackwardHookFunction"

# What an adapter knows of the call that is running, or `None`. A checkpoint's replay gets it too.
running = scope.PerThread(None)


def intercept(model: nn.Module) -> None:
    _intercept_torch()
    modules = list(model.modules())
    holders = [
        *modules,
        *(vars(each)["processor"] for each in modules if "processor" in vars(each)),
    ]
    sources = {base.__module__ for each in {*map(type, holders)} for base in each.__mro__}
    sources.add("torch.nn.attention.flex_attention")  # diffusers calls it as an attribute
    holders += [sys.modules[name] for name in sources if name in sys.modules]
    if _torch.autograd.APPLY_IS_BUILT_IN:
        kept_applies.renew(holders)
    for holder in holders:
        names = getattr(holder, "__dict__", {})
        for name, value in list(names.items()):
            if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
                # The `kernels` package makes a module of a function, and finds it by its identity.
                key = f"{value.__module__.partition('.')[0]}:{name}"
                if key in HOST_RULES and "forward" not in vars(value):
                    value.forward = _with_host_rules(value.forward, key, _as_function(value))
            elif callable(value) and (key := _host_key(value)) in HOST_RULES:
                names[name] = _with_host_rules(value, key, on_plain_shards(value))


def _as_function(module: nn.Module) -> Function:
    """Before torch 2.13, a graph cannot take a module as a constant."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    call.__module__ = module.__module__  # in which rules look for its siblings
    return call


def _host_key(function: Any) -> str:
    others = type, nn.Module, _torch.dispatch.HigherOrderOperator
    if isinstance(function, others) or hasattr(function, "_seqweave_rules"):
        return ""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return f"{package}:{getattr(function, '__name__', '')}"


def _with_host_rules(function: Function, key: str, for_rules: Function) -> Function:
    @functools.wraps(function, updated=())  # or `torch.compiler.disable` on it would hide its rules
    def call(*args: Any, **kwargs: Any) -> Any:
        if _holds_shards([*args, *kwargs.values()]):
            with as_shards():
                for each in HOST_RULES[key]:
                    try:
                        result = each(for_rules, *args, **kwargs)
                    except TypeError:  # a spelling that the rule does not know
                        continue
                    if result is not NotImplemented:
                        return result
        return function(*args, **kwargs)

    call._seqweave_rules = key  # type: ignore[attr-defined]
    return call


def _holds_shards(values: Sequence[Any]) -> bool:
    return Sharded in [type(each) for each in values]


@functools.cache
def _intercept_torch() -> None:
    _torch.autograd.SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
    if _torch.autograd.APPLY_IS_BUILT_IN:
        del torch.autograd.Function.apply  # so that it inherits ours
    _torch.autograd.change_checkpoints(lambda body, args: (_replaying(body, args), _saved(args)))
    # A replay's saved tensors are compared with the forward's, which were seen as shards.
    checks = _torch.autograd.checkpoint_determinism_checks()
    checks["default"] = functools.partial(_of_shard, checks["default"])
    rule(_torch.compiler.checkpoint_op())(_traced_checkpoint)
    _torch.compiler.trace_subclass(Sharded)
    _torch.compiler.trace_apply_with(Sharded, _traced_apply, fused.key_of)
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        kind.__call__ = functools.partialmethod(_scripted, kind.__call__)  # type: ignore[method-assign, assignment]
    for name, (module, attribute) in _torch.autograd.FUNC_TRANSFORMS.items():
        setattr(module, attribute, _gathering(getattr(module, attribute), name))


@_torch.compiler.never_compiled
def _scripted(script: Any, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A method is not probed, since the state of its module is out of reach."""
    function = functools.partial(call, script)
    if isinstance(script, torch.ScriptMethod):
        return _on_wholes("a TorchScript module", function, args, kwargs)
    return opaque.run_opaque(function, args, kwargs, f"{script.name}#{id(script)}", script)


def _gathering(transform: Function, name: str) -> Function:
    def checked(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if find(result := function(*args, **kwargs), Sharded):  # the transform would drop the mark
            raise ValueError(f"a function under {name} uses a sharded tensor; make it an argument")
        return result

    def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return _on_wholes(name, transform, (functools.partial(checked, function), *args), kwargs)

    return call


def _on_wholes(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if not find((args, kwargs), Sharded):
        return function(*args, **kwargs)
    with as_shards():
        return gather_first(function, args, kwargs, name)


def _traced_checkpoint(function: Function, body: Function, /, *args: Any, **kwargs: Any) -> Any:
    """To the compiler a checkpoint is an op, whose body must meet the rules again."""

    def on_wholes(*args: Any, **kwargs: Any) -> Any:
        with as_wholes():
            return body(*args, **kwargs)

    return function(on_wholes, *args, **kwargs)


def _traced_apply(cls: Any, key: str | None, /, *args: Any, **kwargs: Any) -> Any:
    return opaque.run_opaque(cls.apply, args, kwargs, key)


@functools.partial(_torch.compiler.never_compiled, callees=False)
def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply = super(_torch.autograd.SingleLevelFunction, cls).apply
    if cls is checkpoint.CheckpointFunction:
        return apply(_replaying(args[0], args), *_saved(args[1:]))
    if cls.__name__ != "_NoopSaveInputs":  # a function may read a stand-in's empty data
        args = tuple([each[...] if hasattr(each, "_resolves_first") else each for each in args])
    if Sharded not in map(type, args) and not (kwargs and _holds_shards(list(kwargs.values()))):
        return apply(*args, **kwargs)
    return _apply_to_shards(cls, apply, args, kwargs)


@_torch.compiler.never_compiled
def _apply_to_shards(cls: Any, apply: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if (
        not _torch.dispatch.subclass_dispatch_enabled()
    ):  # in a rule or a graph; backward has it on again
        return apply(*_plain(args), **replace(kwargs, Sharded, plain))
    if cls.__name__ == "_NoopSaveInputs":  # a checkpoint's, before torch 2.13
        return apply(*args)
    if cls.__name__ in _PASS_THROUGH and cls.__module__.startswith("torch."):
        results = apply(*_plain(args))  # not aliased: backward hooks look for their own `grad_fn`
        pairs = zip(results, _shardings(args)[len(args) - len(results) :], strict=True)
        return tuple([each if own is None else mark(each, own) for each, own in pairs])
    return opaque.run_opaque(apply, args, kwargs, fused.key_of(cls), cls)


def _shardings(values: Sequence[Any]) -> list[Sharding | None]:
    return [each.sharding if type(each) is Sharded else None for each in values]


def _plain(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([plain(each) if type(each) is Sharded else each for each in values])


def _marked(values: Sequence[Tensor], shardings: list[Sharding | None]) -> list[Tensor]:
    """The last of `shardings` are those of `values`."""
    pairs = zip(values, shardings[len(shardings) - len(values) :], strict=True)
    return [each if own is None else mark(plain(each), own) for each, own in pairs]


def _of_shard(function: Function, tensor: Tensor) -> Any:
    with as_shards():
        return function(tensor)


def _saved(args: Sequence[Any]) -> list[Any]:
    """A stand-in, such as a lazy mask, has no data to save. The replay gets the object itself."""
    return [None if hasattr(each, "_resolves_first") else each for each in _plain(args)]


def _replaying(function: Function, args: Sequence[Any]) -> Function:
    """A checkpoint saves plain shards, since saved-tensor hooks hand back only data."""
    backend, call = scope.state.scope.backend, running.cell.value
    # Counted from the end, since the checkpoint's own options come first.
    stand_ins = {
        at: each for at, each in enumerate(args, -len(args)) if hasattr(each, "_resolves_first")
    }
    if backend == "auto" and call is None and not stand_ins and not _holds_shards(args):
        return function
    return functools.partial(_replay, function, _shardings(args), stand_ins, backend, call)


@functools.partial(_torch.compiler.never_compiled, callees=False)
def _replay(
    function: Function,
    shardings: Any,
    stand_ins: Any,
    backend: str,
    call: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    args = tuple([stand_ins.get(at, each) for at, each in enumerate(args, -len(args))])
    outer, running.cell.value = running.cell.value, call
    try:
        with scope.entered(scope.state.scope._replace(backend=backend)):
            return function(*_marked(args, shardings), **kwargs)
    finally:
        running.cell.value = outer
