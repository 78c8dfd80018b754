"""Catch the calls that never reach `__torch_function__`.

They are `autograd.Function`s, checkpoints, TorchScript, the transforms of `torch.func`, and the
graphs that the tracer hands to a backend. Each patch does nothing more unless it meets a sharded
tensor, and all are undone with the last parallel model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from seqweave import _torch, call, patches, scope
from seqweave.nested import find, replace
from seqweave.sharded import gradients, graph_pass, opaque
from seqweave.sharded.deferred import Deferred
from seqweave.sharded.dispatch import gather_first, state, with_values
from seqweave.sharded.redistribute import full_tensors, local_part
from seqweave.sharded.rulebook import Function
from seqweave.sharded.tensor import Sharded, Spec, Wrapper, from_local, to_local, wrap


def patch_torch() -> None:
    """Where a name has moved, its calls meet a tensor with no storage, and are right or raise."""
    if base := _torch.autograd.SingleLevelFunction:
        patches.patch(base, "apply", classmethod(_apply))
        if _torch.autograd.APPLY_IS_BUILT_IN:
            patches.patch(torch.autograd.Function, "apply")  # so that it inherits ours
    start, as_tuple = _torch.autograd.checkpoint_start()
    if start:
        patches.patch(*start, functools.partial(_start, getattr(*start), as_tuple))
    for kind in filter(None, map(vars(torch).get, ("ScriptFunction", "ScriptMethod"))):
        patches.patch(kind, "__call__", functools.partialmethod(_scripted, kind.__call__))
    for name, transform in _torch.autograd.FUNC_TRANSFORMS.items():
        if transform:
            patches.patch(*transform, _gathering(getattr(*transform), name))
    if found := _torch.data_parallel.FIND_TENSORS:
        search = getattr(*found)
        patches.patch(*found, lambda output: map(_with_history, search(output)))
    graph_pass.install()


def _with_history(tensor: Tensor) -> Tensor:
    return tensor.like() if isinstance(tensor, Wrapper) else tensor


@functools.partial(_torch.compiler.never_compiled, callees=False)
def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply = _torch.autograd.builtin_apply(cls)
    if _torch.autograd.saves_checkpoint_inputs(cls):
        return apply(*args)
    state.applies += 1
    try:
        if cls is checkpoint.CheckpointFunction:
            return _reentrant(apply, *args)
        if not find((args, kwargs), Wrapper):
            return _made_whole(apply(*args, **kwargs))
        if _torch.data_parallel.passes_through(cls) and any(map(_is_pending, args)):
            return _past_deferred(cls, args)
        run = functools.partial(_apply_to_values, cls, apply)
        return with_values(run, args, kwargs, cls, not _torch.data_parallel.passes_through(cls))
    finally:
        state.applies -= 1


@_torch.compiler.never_compiled
def _apply_to_values(cls: Any, apply: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if _torch.data_parallel.passes_through(cls):
        results = apply(*map(to_local, args))
        return tuple(_wrapped(results, _specs(args[len(args) - len(results) :])))
    if _torch.compiler.is_traced_function(cls):
        return _through_rules(cls, args)
    return opaque.apply_function(cls, lambda *a, **k: _made_whole(apply(*a, **k)), args, kwargs)


def _is_pending(value: Any) -> bool:
    return isinstance(value, Deferred) and value.is_pending


def _past_deferred(cls: Any, args: Any) -> tuple[Any, ...]:
    """A deferred tensor stays so, and what it is computed from passes through in its place."""
    groups = [each.rows() if _is_pending(each) else [each] for each in args[1:]]
    results = iter(cls.apply(args[0], *[each for group in groups for each in group]))
    return tuple(
        each.with_rows([next(results) for _ in group], each.outline)
        if _is_pending(each)
        else next(results)
        for each, group in zip(args[1:], groups, strict=True)
    )


def _made_whole(result: Any) -> Any:
    """A forward that calls a block gives a wrapper, on which torch then puts the history."""

    def whole(tensor: Wrapper) -> Tensor:
        with _torch.dispatch.DisableTorchFunctionSubclass():
            if not tensor.requires_grad:
                return tensor
        return gradients.linear(tensor, lambda each: full_tensors(each).detach(), Tensor.detach)

    return replace(result, Wrapper, whole) if isinstance(result, (Wrapper, tuple)) else result


def _specs(values: Sequence[Any]) -> list[Spec | None]:
    return [each.spec if type(each) is Sharded else None for each in values]


def _wrapped(values: Sequence[Any], specs: Sequence[Spec | None]) -> list[Any]:
    return [
        each if spec is None else wrap(each, spec) for each, spec in zip(values, specs, strict=True)
    ]


def _through_rules(cls: Any, args: Sequence[Any]) -> Any:
    """The tracer has read the `Function`'s forward and backward, so the rules can run both."""
    given, found = _specs(args), list[Spec | None]()

    class ThroughRules(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Any) -> Any:
            results = [_plain_or_sharded(each) for each in cls.forward(*_wrapped(values, given))]
            found[:] = _specs(results)
            cls.setup_context(ctx, values, shards := tuple(map(to_local, results)))
            return shards

        @staticmethod
        def backward(ctx: Any, *own: Any) -> Any:
            own = tuple(
                g if s is None else from_local(g, s.sharding)
                for g, s in zip(own, found, strict=True)
            )
            return tuple(map(_gradient_for, cls.backward(ctx, *own), given))

    return tuple(_wrapped(_torch.autograd.builtin_apply(ThroughRules)(*map(to_local, args)), found))


def _plain_or_sharded(value: Any) -> Any:
    value = value.unwrapped() if isinstance(value, Deferred) else value
    return value if type(value) is Sharded else full_tensors(value)


def _gradient_for(gradient: Tensor | None, spec: Spec | None) -> Tensor | None:
    if gradient is None or spec is None:
        return full_tensors(gradient)
    return local_part(_plain_or_sharded(gradient), spec.sharding)


class _Replay:
    """A checkpoint's body, for the plain shards that it saves: hooks hand back only data."""

    def __init__(self, body: Function, args: Sequence[Any]) -> None:
        self.body, self.call, self.backend = (
            body,
            call.current.cell.value,
            scope.state.scope.backend,
        )
        # Counted from the end, since the checkpoint's own options come first.
        self.specs = _specs(args)[::-1]
        self.kept = [
            each if isinstance(each, Wrapper) and type(each) is not Sharded else None
            for each in args
        ][::-1]

    def is_needed(self) -> bool:
        wrappers = any(each is not None for each in (*self.specs, *self.kept))
        return wrappers or self.backend != "auto" or self.call != call.Call()

    @functools.partial(_torch.compiler.never_compiled, callees=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = _wrapped(args, self.specs[: len(args)][::-1])
        kept = self.kept[: len(args)][::-1]
        values = [each if own is None else own for each, own in zip(values, kept, strict=True)]
        with (
            call.entered(self.call),
            scope.entered(scope.state.scope._replace(backend=self.backend)),
        ):
            return self.body(*values, **kwargs)


def _saved(args: Sequence[Any]) -> list[Any]:
    """A wrapper that is not sharded has nothing to save. The replay gets the object itself."""
    return [None if isinstance(own := to_local(each), Wrapper) else own for each in args]


def _start(start: Function, as_tuple: bool, body: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Of a non-reentrant checkpoint, which calls the body itself in forward."""
    if not (replay := _Replay(body, args[0] if as_tuple else args)).is_needed():
        return start(body, *args, **kwargs)
    saved = (tuple(_saved(args[0])), *args[1:]) if as_tuple else _saved(args)
    return start(replay, *saved, **kwargs)


def _reentrant(apply: Function, body: Function, option: Any, *args: Any) -> Any:
    # Gradients flow only to the plain tensors among the arguments.
    args = tuple(each.unwrapped() if _is_whole_view(each) else each for each in args)
    if not (replay := _Replay(body, args)).is_needed():
        return _made_whole(apply(body, option, *args))
    specs: list[Spec | None] = []

    def on_shards(*values: Any) -> Any:
        output = replay(*values)
        results = list(map(_plain_or_sharded, output if type(output) is tuple else [output]))
        specs[:] = _specs(results)
        return tuple(map(to_local, results)) if type(output) is tuple else to_local(results[0])

    output = apply(on_shards, option, *_saved(args))
    return tuple(_wrapped(output, specs)) if type(output) is tuple else _wrapped([output], specs)[0]


def _is_whole_view(value: Any) -> bool:
    return isinstance(value, Wrapper) and type(value) is not Sharded and value.requires_grad


@_torch.compiler.never_compiled
def _scripted(script: Any, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    function = functools.partial(run, script)
    name = f"the TorchScript {script.name}"
    return _on_wholes(function, args, kwargs, name, call.DECLARE_MODULE)


def _gathering(transform: Function, name: str) -> Function:
    def checked(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if find(result := function(*args, **kwargs), Sharded):  # the transform cannot unwrap it
            raise ValueError(f"a function under {name} uses a sharded tensor; make it an argument")
        return result

    def run(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return transform(function, *args, **kwargs)
        return _on_wholes(transform, (functools.partial(checked, function), *args), kwargs, name)

    return run


def _on_wholes(
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    name: str,
    declaration: str = "",
) -> Any:
    if not find((args, kwargs), Wrapper):
        return function(*args, **kwargs)
    gather = functools.partial(gather_first, function, name=name, declaration=declaration)
    return with_values(gather, args, kwargs, function)
