"""Catch `scaled_dot_product_attention`, however it was imported, and give it to the scope."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seqweave import _torch, scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models.manual import checkpoints
from seqweave.models.manual.forward_pass import ForwardPass, check_layout
from seqweave.models.manual.multi_head_modules import multi_head_attention
from seqweave.models.model_steps import Step
from seqweave.ops.refusal import refuse_local
from seqweave.sdpa_call import sharded_sdpa

_aten = torch.ops.aten
_SDPA = (
    functional.scaled_dot_product_attention,
    _aten.scaled_dot_product_attention,
    _aten.scaled_dot_product_attention.default,
)
_SOFTMAX = (functional.softmax, torch.softmax, Tensor.softmax)
_WATCHED = frozenset((*_SDPA, *_SOFTMAX, functional.multi_head_attention_forward))


@contextlib.contextmanager
def context_parallel(
    cp: ContextParallel, layout: Layout | None = None, *, kv_layout: Layout | None = None
) -> Iterator[None]:
    """Run the SDPA calls inside, and `attention` calls with no `cp`, on shards of these layouts.

    Args:
        cp: The ranks.
        layout: Which tokens each rank holds. Without one, shards are in rank order and cannot be
            masked.
        kv_layout: For keys and values that are laid out differently.

    Raises:
        ValueError: A layout is for another number of ranks, or the code inside attends in a way
            that shards would get wrong, as `flex_attention` does.
    """
    if not isinstance(cp, ContextParallel):
        raise ValueError(f"cp must be a seqweave.ContextParallel, got {type(cp).__name__}")
    check_layout(layout, cp)
    check_layout(kv_layout, cp)
    call = ForwardPass(cp, layout, kv_layout)
    inside = scope.state.scope._replace(router=call, checkpoint=checkpoints.at_entry())
    with Step(cp), scope.entered(inside), _intercepting():
        yield


def start() -> bool | None:
    """Begin to intercept, if that has not begun. The result is for `stop`."""
    if any(isinstance(mode, _Interceptor) for mode in _torch.dispatch.function_modes()):
        return None
    fast_path = torch.backends.mha.get_fastpath_enabled()
    scope.forward_only(_push)
    return fast_path


def stop(started: bool | None) -> None:
    if started is not None:
        scope.forward_only(_pop, started)


def _push() -> None:
    _INTERCEPTOR.__enter__()
    # When compiled, nn.MultiheadAttention takes its fused path even under a function mode.
    _torch.modules.set_mha_fast_path(False)


def _pop(fast_path: bool) -> None:
    _torch.modules.set_mha_fast_path(fast_path)
    _INTERCEPTOR.__exit__(None, None, None)


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    started = start()
    try:
        yield
    finally:
        stop(started)


class _Interceptor(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(function, _torch.dispatch.HigherOrderOperator):
            return _higher_order(function, args, kwargs)
        if function in _WATCHED:
            return _watched(function, args, kwargs)
        if function is Tensor.unflatten:  # the compiler cannot trace its call of super()
            return args[0].unflatten(*args[1:], **kwargs)
        return function(*args, **kwargs)


_INTERCEPTOR = _Interceptor()


def _watched(function: Any, args: Any, kwargs: Any) -> Any:
    around = scope.state.scope
    call = around.router
    if isinstance(call, ForwardPass):
        if function in _SDPA:
            return call.sdpa(*args, **kwargs)
        if function is functional.multi_head_attention_forward:
            return multi_head_attention(call, *args, **kwargs)
        if args and _is_square(args[0]) and call.holds(args[0].size(-1)):
            _refuse(call, "a softmax over attention scores")
    elif function in _SDPA and around.backend != "auto" and _is_plain(*args, **kwargs):
        return sharded_sdpa(None, None, None, *args, **kwargs)
    return function(*args, **kwargs)


def _is_square(scores: Tensor) -> bool:
    return scores.dim() > 3 and scores.size(-1) == scores.size(-2)


def _is_plain(query: Tensor, key: Tensor, *_: Any, **__: Any) -> bool:
    """A tensor subclass has its own way to attend."""
    return type(query) is Tensor and type(key) is Tensor


def _higher_order(function: Any, args: Any, kwargs: Any) -> Any:
    """The compiler traces the body of a checkpoint or `torch.cond` with this mode set aside."""
    call = scope.state.scope.router
    if function.__name__ == "flex_attention":
        if isinstance(call, ForwardPass):
            _refuse(call, "flex_attention")
        return function(*args, **kwargs)
    if not torch.compiler.is_compiling():
        return function(*args, **kwargs)
    result = function(*[_reentering(each) if callable(each) else each for each in args], **kwargs)
    if isinstance(call, ForwardPass):
        scope.assign(call, "attended", True)  # what the body assigned is lost
    return result


def _reentering(body: Callable[..., Any]) -> Callable[..., Any]:
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        with _intercepting():
            return body(*args, **kwargs)

    return intercepted


def _refuse(call: ForwardPass, what: str) -> None:
    if call.is_split and call.cp.size > 1:
        refuse_local(f"{what}{scope.state.scope.where}")
