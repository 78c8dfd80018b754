"""Which code is run as opaque: what the user declares, experts, and modules with kernels."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch
from seqweave.models import hooks, inputs
from seqweave.sharded import guards
from seqweave.sharded.opaque import run_opaque
from seqweave.sharded.rulebook import Function
from seqweave.sharded.rules.metadata import NeedsMemoryError
from seqweave.sharded.tensor import Sharded, plain

_Target = TypeVar("_Target")
_DECLARED = "_seqweave_token_wise"
_EXPERTS = re.compile("Experts|MOEFeedForward")
_NO_KERNELS = "torch.", "transformers.models.", "transformers.activations", "diffusers.models."


def token_wise(target: _Target) -> _Target:
    """Declare that code treats each token alone, so that it gets plain shards and is not probed.

    Other tensor arguments that have a dimension of the sequence's length are cut to fit, unless
    they are parameters. Each result must have the tokens' dimension too. On whole tensors the code
    runs as before.

    Args:
        target: A module, a class of modules or an `autograd.Function`, which is changed in place,
            or a function.

    Returns:
        `target`, or for a function a wrapper to call in its place. So it works as a decorator.

    Raises:
        ValueError: `target` is none of these.
    """
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        setattr(target, _DECLARED, True)
    elif isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = token_wise(target.forward)
    elif isinstance(target, nn.Module):
        hooks.override(target, "forward", _declared_forward, undo=ExitStack())
    elif callable(target) and not isinstance(target, type):

        @functools.wraps(target)
        def call(*args: Any, **kwargs: Any) -> Any:
            return run_opaque(target, args, kwargs, None)

        return call  # type: ignore[return-value]
    else:
        raise ValueError(f"token_wise takes a module, its class, or a function, got {target!r}")
    return target


def _declared_forward(module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    return run_opaque(forward, args, kwargs, None)


def key_of(cls: type) -> str | None:
    """Of an `autograd.Function`, for `run_opaque`."""
    return None if _DECLARED in vars(cls) else f"{cls.__name__}#{id(cls)}"


def watch_modules(model: nn.Module, undo: ExitStack) -> None:
    """Experts sort their tokens, which no rule can follow. Other modules may launch kernels."""
    for module in model.modules():
        source = getattr(module.forward, "__module__", None) or ""
        if _EXPERTS.search(type(module).__name__):
            hooks.override(module, "forward", _probed_forward, False, undo=undo)
        elif module is not model and not source.startswith(_NO_KERNELS):
            hooks.override(module, "forward", _retried_forward, True, undo=undo)


@functools.partial(_torch.compiler.never_compiled, callees=False)
def _probed_forward(
    module: nn.Module, forward: Function, gathers: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if (key := _key(module)) is None:
        return forward(*args, **kwargs)
    return run_opaque(forward, args, kwargs, key, module, gathers)


@functools.partial(_torch.compiler.never_compiled, callees=False)
def _retried_forward(
    module: nn.Module, forward: Function, gathers: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Once its code has asked for a shard's memory, the module as a whole is opaque."""
    writes = 0 if is_dynamo_compiling() else guards.watched.writes
    try:
        return forward(*args, **kwargs)
    except NeedsMemoryError:
        if not all(_is_unchanged(each, writes) for each in inputs.leaves((args, kwargs))):
            raise
    hooks.rewrap(module, _retried_forward, _probed_forward)
    return _probed_forward(module, forward, gathers, *args, **kwargs)


def _is_unchanged(value: Any, writes: int) -> bool:
    """By the first attempt, which may have written to a shard or to a cache."""
    if isinstance(value, Sharded) and not is_dynamo_compiling():
        return getattr(plain(value).untyped_storage(), "last_write", 0) <= writes
    return value is None or isinstance(value, (Tensor, int, float, str, torch.dtype))


def _key(module: nn.Module) -> Hashable:
    """Changes as adapters come and go. None if a part has a hook, which must see no plain shard."""
    parts = list(module.modules())
    if any(len(hooked) for each in parts[1:] for hooked in _torch.modules.module_hooks(each)):
        return None
    return *[each.__class__ for each in parts], module.training
