"""Code that seqweave cannot see into: on plain shards if it is declared token-wise, else gathered.

It is an `autograd.Function`, a custom op, or an operation with a tensor subclass that has its own
dispatch. A library's is declared by a rule for "package:name", and the user's by `token_wise`.
"""

from __future__ import annotations

import functools
import sys
import weakref
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch, hooks
from seqweave.call import DECLARE_MODULE
from seqweave.nested import find
from seqweave.sharded.dispatch import gather_first, try_rules, with_values
from seqweave.sharded.own_tokens import on_own_tokens
from seqweave.sharded.redistribute import name_of
from seqweave.sharded.rulebook import OPAQUE, RULES, Function, decomposition
from seqweave.sharded.tensor import Sharded, Wrapper

_Target = TypeVar("_Target")

_declared_functions: weakref.WeakSet[type] = weakref.WeakSet()
_declared_ops: set[str] = set()


def token_wise(target: _Target) -> _Target:
    """Declare that code treats each token alone, so that it gets plain shards.

    Other tensor arguments that have a dimension of the sequence's length are cut to fit, unless
    they are parameters. Each result must keep the tokens' dimension, and the code may draw no
    random numbers. On whole tensors it runs as before.

    Args:
        target: A module, a class of modules, an `autograd.Function` or a custom op, which is
            declared in place, or a function.

    Returns:
        `target`, or for a function a wrapper to call in its place. So it works as a decorator.

    Raises:
        ValueError: `target` is none of these.
    """
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        _declared_functions.add(target)
    elif isinstance(target, type) and issubclass(target, nn.Module):
        forward = target.forward

        @functools.wraps(forward)
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return declared(module, functools.partial(forward, module), *args, **kwargs)

        target.forward = method
    elif isinstance(target, nn.Module):
        hooks.override(target, "forward", declared, undo=ExitStack())
    elif name := _torch.dispatch.op_name(target):
        _declared_ops.add(name)
    elif callable(target) and not isinstance(target, type):

        @functools.wraps(target)
        def call(*args: Any, **kwargs: Any) -> Any:
            return declared(None, target, *args, **kwargs)

        return call  # type: ignore[return-value]
    else:
        raise ValueError(f"token_wise takes a module, its class, or a function, got {target!r}")
    return target


@functools.partial(_torch.compiler.never_compiled, callees=False)
def declared(module: nn.Module | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The tracer reads the code on whole shapes, and the rules then meet each of its operations."""
    if is_dynamo_compiling() or not find((args, kwargs), Wrapper):
        return function(*args, **kwargs)
    return run_declared(module, function, args, kwargs)


@_torch.compiler.never_compiled
def run_declared(
    module: nn.Module | None, function: Function, args: Any, kwargs: dict[str, Any], **options: Any
) -> Any:
    run = functools.partial(on_own_tokens, function, module=module, **options)
    return with_values(run, args, kwargs, function)


def apply_function(cls: type, apply: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of an `autograd.Function`, where each wrapper among the arguments is sharded."""
    if cls in _declared_functions:
        return on_own_tokens(apply, args, kwargs)
    name = cls.__name__
    return _by_table(table_key(cls), apply, args, kwargs, name, f"seqweave.token_wise({name})")


@decomposition(OPAQUE)
def operation(function: Function, *args: Any, **kwargs: Any) -> Any:
    if (op := _torch.dispatch.op_name(function)) in _declared_ops:
        return on_own_tokens(function, args, kwargs)
    if op and not op.startswith("aten."):
        line = f"seqweave.token_wise(torch.ops.{op})"
        return _by_table(op.replace(".", ":"), function, args, kwargs, op, line)
    kinds = {type(each) for each in find((args, kwargs), Tensor)} - {Sharded}
    kind, *others = filter(_torch.dispatch.has_own_dispatch, kinds)
    name = f"{name_of(function)} with a {kind.__name__}"
    return _by_table(
        "" if others else table_key(kind), function, args, kwargs, name, DECLARE_MODULE
    )


def table_key(cls: type) -> str:
    """ "package:name", if it is the very class that the package has under that name."""
    module = sys.modules.get(cls.__module__)
    is_real = getattr(module, cls.__name__, None) is cls
    if "<locals>" in cls.__qualname__ and module is not None:  # it is made anew for each use
        is_real = getattr(getattr(cls, "forward", None), "__globals__", None) is vars(module)
    return f"{cls.__module__.partition('.')[0]}:{cls.__name__}" if is_real else ""


def _by_table(
    key: str, function: Function, args: Any, kwargs: dict[str, Any], name: str, declaration: str
) -> Any:
    if Sharded not in map(type, find((args, kwargs), Wrapper)):
        return function(*args, **kwargs)
    result = try_rules(RULES.get(key, ()), function, args, kwargs)
    if result is not NotImplemented:
        return result
    # A graph's custom ops say what they change. And if a rule has declined, no declaration helps.
    unseen, declaration = not torch.compiler.is_compiling(), "" if key in RULES else declaration
    return gather_first(function, args, kwargs, name, declaration, unseen)
