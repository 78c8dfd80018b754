"""Private names of autograd, checkpoints and `torch.func`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

functorch_transforms_active = torch._C._are_functorch_transforms_active
current_functorch_transform = retrieve_current_functorch_interpreter
unwrap_for_grad = torch._C._functorch._unwrap_for_grad
forward_grad_enabled = torch._C._is_fwd_grad_enabled

# Where each transform of `torch.func` takes its function, then its tensors. The others use these.
FUNC_TRANSFORMS = {
    "vmap": (torch._functorch.apis, "vmap_impl"),
    "grad": (torch._functorch.eager_transforms, "grad_and_value_impl"),
    "vjp": (torch._functorch.eager_transforms, "_vjp_with_argnums"),
    "jvp": (torch._functorch.eager_transforms, "_jvp_with_argnums"),
}

# `Function.apply` ends in this class's `apply`, even where a caller has kept the bound method,
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
APPLY_IS_BUILT_IN = torch.__version__ >= "2.14"  # until it became that method's C++ itself


def change_checkpoints(change: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """A non-reentrant checkpoint will replay the body, and save the arguments, that this gives."""
    names = vars(torch.utils.checkpoint)
    name = "_checkpoint_without_reentrant_generator" + "_impl" * (torch.__version__ >= "2.14")
    start = names[name]

    def from_tuple(body: Any, args: Any, *rest: Any, **options: Any) -> Any:
        body, args = change(body, args)
        return start(body, tuple(args), *rest, **options)

    def from_arguments(body: Any, *args: Any, **kwargs: Any) -> Any:
        body, args = change(body, args)
        return start(body, *args, **kwargs)

    names[name] = from_tuple if name.endswith("_impl") else from_arguments


def forward_ad_level() -> int:
    return torch.autograd.forward_ad._current_level


def selective_checkpoint_mode() -> type | None:
    """The mode under which a selective checkpoint first runs."""
    return getattr(torch.utils.checkpoint, "_CachingTorchDispatchMode", None)


def checkpoint_determinism_checks() -> dict[str, Any]:
    """By name, what a non-reentrant checkpoint notes of each saved tensor."""
    return torch.utils.checkpoint._allowed_determinism_checks_to_fns


@contextlib.contextmanager
def vmap_allowed() -> Any:
    """Under a dispatch mode, such as a FLOP counter, an op's kernel starts with vmap turned off."""
    with contextlib.ExitStack() as guards:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = getattr(torch.DispatchKey, f"FuncTorch{name}")
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does a checkpoint's replay."""
    return torch._C._current_graph_task_id() != -1


def saved_tensors_pack_hook() -> Callable[..., Any] | None:
    """The pack hook of the innermost `saved_tensors_hooks`."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    return pack
