"""Private names of autograd, checkpoints and `torch.func`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.checkpoint
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

functorch_transforms_active = torch._C._are_functorch_transforms_active
current_functorch_transform = retrieve_current_functorch_interpreter
unwrap_for_grad = torch._C._functorch._unwrap_for_grad
forward_grad_enabled = torch._C._is_fwd_grad_enabled

_BEFORE_MODES = "Conjugate", "Negative", "ZeroTensor", "ADInplaceOrView", "PythonTLSSnapshot"

# Where each transform of `torch.func` takes its function, then its tensors. The others use these.
FUNC_TRANSFORMS = {
    "vmap": (torch._functorch.apis, "vmap_impl"),
    "grad": (torch._functorch.eager_transforms, "grad_and_value_impl"),
    "vjp": (torch._functorch.eager_transforms, "_vjp_with_argnums"),
    "jvp": (torch._functorch.eager_transforms, "_jvp_with_argnums"),
}

# `Function.apply` ends in this class's `apply`, even where a caller has kept the bound method,
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
# unless `apply` is that method's C++ itself, as from torch 2.14.
APPLY_IS_BUILT_IN = not inspect.ismethod(torch.autograd.Function.apply)

# Whether the running backward adds to every `.grad`, unlike that of `autograd.grad`.
accumulates = torch.autograd._is_checkpoint_valid
backward_number = torch._C._current_graph_task_id
next_sequence_number = torch._C._autograd._get_sequence_nr

# The nodes of views and casts, which pass a gradient on as it is.
VIEW_NODES = frozenset(
    f"{name}Backward0"
    for name in """
        Alias Clone Expand Permute ReshapeAlias Select Slice Split SplitWithSizes T ToCopy Transpose
        Unbind UnsafeView Unsqueeze View
    """.split()  # noqa: SIM905
) | {f"SqueezeBackward{n}" for n in range(3)}


def builtin_apply(function: type) -> Callable[..., Any]:
    """A `Function`'s `apply`, past all Python that wraps it."""
    return super(SingleLevelFunction, function).apply  # type: ignore[misc]


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def gradient_hooks(tensor: torch.Tensor) -> dict[Any, Any]:
    return tensor._backward_hooks or {}


def any_gradient_hooks(tensors: Iterable[torch.Tensor]) -> bool:
    return any(each._backward_hooks or each._post_accumulate_grad_hooks for each in tensors)


def checkpoint_start() -> tuple[str, bool]:
    """The name of the function that starts a non-reentrant checkpoint.

    It takes the body, and then its arguments: as one tuple if the flag is set, or else last.
    """
    name = "_checkpoint_without_reentrant_generator"
    as_tuple = hasattr(torch.utils.checkpoint, f"{name}_impl")
    return f"{name}_impl" if as_tuple else name, as_tuple


def saves_checkpoint_inputs(function: type) -> bool:
    """Before torch 2.13 a non-reentrant checkpoint saves them through a `Function`."""
    return function is getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)


def in_function_forward() -> bool:
    """Whether this code runs in the forward of some `autograd.Function`."""
    return not forward_grad_enabled() and not torch.is_inference_mode_enabled()


def forward_ad_level() -> int:
    return torch.autograd.forward_ad._current_level


def selective_checkpoint_mode() -> type | None:
    """The mode under which a selective checkpoint first runs."""
    return getattr(torch.utils.checkpoint, "_CachingTorchDispatchMode", None)


@contextlib.contextmanager
def vmap_allowed() -> Any:
    """Under a dispatch mode, such as a FLOP counter, an op's kernel starts with vmap turned off."""
    with contextlib.ExitStack() as guards:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = getattr(torch.DispatchKey, f"FuncTorch{name}")
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@contextlib.contextmanager
def recording() -> Any:
    """Turn autograd on again in an op's kernel.

    That runs below autograd, and under a dispatch mode also below every key that comes before it.
    """
    keys = torch._C._dispatch_tls_local_exclude_set()
    for name in _BEFORE_MODES:
        keys = keys.remove(getattr(torch.DispatchKey, name))
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys),
        torch.inference_mode(False),
    ):
        yield


def in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does a checkpoint's replay."""
    return backward_number() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward is complete. If that raises, it is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensors_pack_hook() -> Callable[..., Any] | None:
    """The pack hook of the innermost `saved_tensors_hooks`."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    return pack
