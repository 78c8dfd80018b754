"""Private names for tensors and their dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

# Private members of a tensor that describe it, and those that describe its memory or history.
TENSOR_FORM = "_base _is_view _is_zerotensor"
TENSOR_HISTORY = "_version _backward_hooks"
make_wrapper: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
_TRACING = torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor

HigherOrderOperator = torch._ops.HigherOrderOperator
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
_OPS = torch._ops.OpOverload, torch._ops.OpOverloadPacket
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
any_autocast_enabled = torch._C._is_any_autocast_enabled
function_modes = _get_current_function_mode_stack
assert_async = torch._assert_async
check = torch._check


below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # which also tracks no views
_PRE_DISPATCH = torch.DispatchKey.PreDispatch
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def is_observed() -> bool:
    """Whether a dispatch mode, a tracer, a transform or the profiler is to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def register_ordered_effect(library: torch.library.Library, name: str) -> None:
    library._register_effectful_op(name, torch.library.EffectType.ORDERED)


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


def is_functional(op: Any) -> bool:
    """Whether an aten op neither writes to a tensor nor gives a view of one."""
    return not op._schema.is_mutable and not op.is_view


def to_copy() -> Any:
    return torch.ops.aten._to_copy.default
