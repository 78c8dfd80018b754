"""Private names of `nn.Module` and its wrappers."""

from __future__ import annotations

from typing import Any

import torch

from seqweave._torch.names import private

MODULE_CALL = "_call_impl"  # the method of `nn.Module` that runs the hooks and `forward`
# The children through which torch.compile, checkpoint_wrapper and FSDP hold what they wrap.
WRAPPED_CHILDREN = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
FSDP_PART_FLAGS = "_is_flat_param", "_fsdp_flattened"  # on a parameter that holds one rank's part
REGISTRIES = "_modules", "_buffers"
_GLOBAL_HOOKS = [
    private("torch.nn.modules.module:_global_forward_pre_hooks", {}),
    private("torch.nn.modules.module:_global_forward_hooks", {}),
]


def child(module: Any, name: str) -> Any:
    return module._modules.get(name)


def own_parameters(module: Any) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: Any) -> dict[str, Any]:
    return module._buffers


def own_children(module: Any) -> dict[str, Any]:
    return module._modules


def with_parameters(module: Any, parameters: dict[str, Any]) -> Any:
    """A context in which the module has these in place of its own."""
    return private("torch.nn.utils.stateless:_reparametrize_module")(module, parameters)


def module_hooks(module: Any) -> tuple[Any, Any, Any, Any]:
    """The pre-hooks, those of them with keywords, the hooks, and those that always run."""
    return (
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_always_called,
    )


def has_global_hooks() -> bool:
    """Forward hooks on all modules, such as those of `FlopCounterMode`."""
    return any(_GLOBAL_HOOKS)


def set_mha_fast_path(enabled: bool) -> None:
    """`torch.backends.mha.set_fastpath_enabled`, which cannot be traced."""
    torch.backends.mha._is_fastpath_enabled = enabled
