"""Private names for tensors and their dispatch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from seqweave._torch.names import private

# Private members of a tensor that describe it, and those that describe its memory or history.
TENSOR_FORM = "_base _is_view _is_zerotensor"
TENSOR_HISTORY = "_version _backward_hooks"
make_wrapper = private("torch:Tensor._make_wrapper_subclass")
no_torch_function = private("torch:_C._disabled_torch_function_impl")
_TRACING = (
    private("torch._subclasses:FakeTensor"),
    private("torch._subclasses.functional_tensor:FunctionalTensor"),
)

HigherOrderOperator = private("torch._ops:HigherOrderOperator")
DisableTorchFunctionSubclass = private("torch:_C.DisableTorchFunctionSubclass")
_OPS = private("torch._ops:OpOverload"), private("torch._ops:OpOverloadPacket")
without_dispatch_modes = private(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
any_autocast_enabled = private("torch:_C._is_any_autocast_enabled", lambda: True)
function_modes = private("torch.overrides:_get_current_function_mode_stack")
assert_async = private("torch:_assert_async")
check = private("torch:_check")
copy_on_write = private("torch:_lazy_clone", torch.clone)

below_autograd = private("torch:_C._AutoDispatchBelowAutograd", torch.no_grad)
# Without one of these, an op's body is never called directly.
is_legacy_batched = private("torch:_C._functorch.is_legacy_batchedtensor", lambda _: True)
_dispatch_modes = private("torch:_C._len_torch_dispatch_stack", lambda: 1)
_is_key_included = private("torch:_C._dispatch_tls_is_dispatch_key_included", lambda _: True)
_transforms_active = private("torch:_C._are_functorch_transforms_active", lambda: True)
_PRE_DISPATCH = torch.DispatchKey.PreDispatch
_is_tracing = private("torch:_C._is_tracing", lambda: True)
_function_mode_count = private("torch:_C._len_torch_function_stack")
_pop_mode, _push_mode = private("torch.overrides:_pop_mode"), private("torch.overrides:_push_mode")
_NOTHING = contextlib.nullcontext()


def is_observed() -> bool:
    """Whether a dispatch mode, a tracer, a transform or the profiler is to see each operator."""
    return bool(
        _dispatch_modes()
        or _is_key_included(_PRE_DISPATCH)
        or _transforms_active()
        or _is_tracing()
        or is_profiling()
        or not (_function_mode_count and _pop_mode and _push_mode)
    )


def without_function_modes() -> contextlib.AbstractContextManager[None]:
    """Set the caller's aside. To switch them off would also stop a kernel's own, such as flex's."""
    return _modes_set_aside() if _function_mode_count() else _NOTHING


@contextlib.contextmanager
def _modes_set_aside() -> Iterator[None]:
    modes = [_pop_mode() for _ in range(_function_mode_count())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def is_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


def register_ordered_effect(library: torch.library.Library, name: str) -> bool:
    """Whether it could."""
    if register := private("torch.library:Library._register_effectful_op"):
        register(library, name, torch.library.EffectType.ORDERED)
    return bool(register)


def version(tensor: Tensor) -> int:
    """Counts the changes in place to a tensor and its views. Inference tensors have no count."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (each.name for each in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _has_own_dispatch(kind: type[Tensor]) -> bool:
    """Whether a subclass decides what operations on it do."""
    function = getattr(kind.__torch_function__, "__func__", no_torch_function)
    own = function not in (no_torch_function, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]
    return kind not in _TRACING and (
        own or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


has_own_dispatch: Callable[[type], bool] = functools.cache(_has_own_dispatch)


def overload_of(op: torch.library.CustomOpDef) -> Any:
    """What `__torch_function__` is handed for it."""
    return op._opoverload


def op_name(function: Any) -> str:
    """ "namespace.name" for an op of the dispatcher, and otherwise nothing."""
    if isinstance(function, torch.library.CustomOpDef):
        function = overload_of(function)
    return ".".join(str(function).split(".")[:2]) if isinstance(function, _OPS) else ""


def writes_each(function: Any) -> bool:
    """Whether it changes each tensor of a list in place."""
    name = getattr(function, "__name__", "")
    return name.startswith("_foreach_") and name.endswith("_")


def is_functional(op: Any) -> bool:
    """Whether an aten op neither writes to a tensor nor gives a view of one."""
    return not op._schema.is_mutable and not op.is_view


def to_copy() -> Any:
    return private("torch:ops.aten._to_copy.default")


@contextlib.contextmanager
def allocations() -> Iterator[list[Any]]:
    """The profiler's events for the CPU's memory, without those for each operation and its kin."""
    settings = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    config, kinds, events = settings.config(), settings.kineto_activities, list[Any]()
    scopes = {private("torch:_C._profiler.RecordScope.TORCHSCRIPT_FUNCTION")}
    private("torch:_C._autograd._prepare_profiler")(config, kinds)
    private("torch:_C._autograd._enable_profiler")(config, kinds, scopes)
    try:
        yield events
    finally:
        found = private("torch:_C._autograd._disable_profiler")().events()
        events += [each for each in found if each.name() == "[memory]"]
