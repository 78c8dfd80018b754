"""Private names for tensors and their dispatch."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

TENSOR_HISTORY = "_base _version"
tree_leaves = torch.utils._pytree.tree_leaves

HigherOrderOperator = torch._ops.HigherOrderOperator
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
DisableTorchFunction = torch._C.DisableTorchFunction
EnableTorchFunction = torch._C._EnableTorchFunction
subclass_dispatch_enabled = torch._C._is_torch_function_enabled
OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
any_autocast_enabled = torch._C._is_any_autocast_enabled
# True in a dispatch mode's handler, which works below autograd, on tensors' real data.
in_dispatch_mode_handler = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch.DispatchKey.PythonTLSSnapshot
)
function_modes = _get_current_function_mode_stack
assert_async = torch._assert_async
check = torch._check


def version(tensor: Tensor) -> int:
    """Counts the changes in place to a tensor and its views. Inference tensors have no count."""
    return tensor._version


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (each.name for each in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def has_views(tensor: Tensor) -> bool:
    """Whether another tensor shares its storage. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2
