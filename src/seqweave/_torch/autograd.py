"""Private names of autograd, checkpoints and `torch.func`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.checkpoint

from seqweave._torch.names import place, private

functorch_transforms_active = private("torch:_C._are_functorch_transforms_active", lambda: False)
current_functorch_transform = private(
    "torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter"
)
unwrap_for_grad = private("torch:_C._functorch._unwrap_for_grad")
forward_grad_enabled = private("torch:_C._is_fwd_grad_enabled")

_BEFORE_MODES = "Conjugate", "Negative", "ZeroTensor", "ADInplaceOrView", "PythonTLSSnapshot"

# Where each transform of `torch.func` takes its function, then its tensors. The others use these.
FUNC_TRANSFORMS = {
    "vmap": place("torch._functorch.apis:vmap_impl"),
    "grad": place("torch._functorch.eager_transforms:grad_and_value_impl"),
    "vjp": place("torch._functorch.eager_transforms:_vjp_with_argnums"),
    "jvp": place("torch._functorch.eager_transforms:_jvp_with_argnums"),
}

# `Function.apply` ends in this class's `apply`, even where a caller has kept the bound method,
SingleLevelFunction = private("torch.autograd.function:_SingleLevelFunction")
# unless `apply` is that method's C++ itself, as from torch 2.14.
APPLY_IS_BUILT_IN = not inspect.ismethod(torch.autograd.Function.apply)

# Whether the running backward adds to every `.grad`, unlike that of `autograd.grad`.
accumulates = private("torch.autograd:_is_checkpoint_valid", lambda: False)
backward_number = private("torch:_C._current_graph_task_id")
next_sequence_number = private("torch:_C._autograd._get_sequence_nr")
_queue_callback = private("torch.autograd:Variable._execution_engine.queue_callback")
_top_saved_tensors_hooks = private("torch:_C._autograd._top_saved_tensors_default_hooks")

# The nodes of views and casts, which pass a gradient on as it is.
VIEW_NODES = frozenset(
    f"{name}Backward0"
    for name in """
        Alias Clone Expand Permute ReshapeAlias Select Slice Split SplitWithSizes T ToCopy Transpose
        Unbind UnsafeView Unsqueeze View
    """.split()  # noqa: SIM905
) | {f"SqueezeBackward{n}" for n in range(3)}


def builtin_apply(function: Any) -> Callable[..., Any]:
    """A `Function`'s `apply`, past all Python that wraps it."""
    return super(SingleLevelFunction, function).apply if SingleLevelFunction else function.apply


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def any_gradient_hooks(tensors: Iterable[torch.Tensor]) -> bool:
    return any(each._backward_hooks or each._post_accumulate_grad_hooks for each in tensors)


def register_first_hook(tensor: Any, hook: Callable[..., Any]) -> Any:
    """`register_hook`, before those that the tensor has."""
    handle, hooks = tensor.register_hook(hook), tensor._backward_hooks
    for key in [each for each in hooks if each != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


@functools.cache
def checkpoint_start() -> tuple[tuple[Any, str] | None, bool]:
    """The place of the function that starts a non-reentrant checkpoint.

    It takes the body, and then its arguments: as one tuple if the flag is set, or else last.
    """
    newer = place("torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl")
    older = place("torch.utils.checkpoint:_checkpoint_without_reentrant_generator")
    return newer or older, newer is not None


def saves_checkpoint_inputs(function: type) -> bool:
    """Before torch 2.13 a non-reentrant checkpoint saves them through a `Function`."""
    return function is getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)


def in_function_forward() -> bool:
    """Whether this code runs in the forward of some `autograd.Function`."""
    return not forward_grad_enabled() and not torch.is_inference_mode_enabled()


def forward_ad_level() -> int:
    return getattr(torch.autograd.forward_ad, "_current_level", 0)


def selective_checkpoint_mode() -> type | None:
    """The mode under which a selective checkpoint first runs."""
    return getattr(torch.utils.checkpoint, "_CachingTorchDispatchMode", None)


@contextlib.contextmanager
def vmap_allowed() -> Any:
    """Under a dispatch mode, such as a FLOP counter, an op's kernel starts with vmap turned off."""
    with contextlib.ExitStack() as guards:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = getattr(torch.DispatchKey, f"FuncTorch{name}")
            guards.enter_context(private("torch:_C._SetExcludeDispatchKeyGuard")(key, False))
        yield


@contextlib.contextmanager
def recording() -> Any:
    """Turn autograd on again in an op's kernel.

    That runs below autograd, and under a dispatch mode also below every key that comes before it.
    """
    keys = private("torch:_C._dispatch_tls_local_exclude_set")()
    for name in _BEFORE_MODES:
        keys = keys.remove(getattr(torch.DispatchKey, name))
    included = private("torch:_C._dispatch_tls_local_include_set")()
    with private("torch:_C._ForceDispatchKeyGuard")(included, keys), torch.inference_mode(False):
        yield


def in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does a checkpoint's replay."""
    return backward_number() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward is complete. If that raises, it is dropped."""
    _queue_callback(callback)


def saved_tensors_pack_hook() -> Callable[..., Any] | None:
    """The pack hook of the innermost `saved_tensors_hooks`."""
    pack, _ = _top_saved_tensors_hooks(True) or (None, None)
    return pack
