"""Private names of DDP and FSDP2."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from seqweave._torch.names import place, private

# DDP looks for unused parameters from the tensors that this function finds in a model's output.
FIND_TENSORS = place("torch.nn.parallel.distributed:_find_tensors")
_DDPSink = private("torch.nn.parallel.distributed:_DDPSink")
_active_ddp = private(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", lambda: None
)


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward is running, unless a hook of the user's has replaced its average."""
    ddp = _active_ddp()
    return None if ddp is None or getattr(ddp, "_comm_hooks", True) else ddp


def ddp_parameters(ddp: DistributedDataParallel) -> list[Any]:
    """Those that it averages, which leaves out any that were frozen when it was built."""
    buckets: Any = getattr(ddp.reducer, "_get_zeros_like_grad_buckets", list)()
    return [each for bucket in buckets for each in bucket.parameters()]


def fsdp_parameters() -> Iterator[tuple[Tensor, Any]]:
    """Each parameter that FSDP2 has unsharded, with the mesh that reduces its gradient."""
    states = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {}
    )
    for state in [each() for each in list(states.values())]:
        groups = getattr(state, "_fsdp_param_groups", [getattr(state, "_fsdp_param_group", None)])
        for each in [each for group in groups if group for each in group.fsdp_params]:
            if hasattr(each, "_unsharded_param"):
                yield each._unsharded_param, each.mesh_info.mesh


def passes_through(function: type) -> bool:
    """Whether it is DDP's or FSDP2's own `Function`, which returns its last arguments unchanged."""
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    return function in (_DDPSink, getattr(fsdp, "RegisterPostBackwardFunction", None))


def is_fsdp_hook(hook: Any) -> bool:
    """Whether FSDP2 has put it on a module or on a tensor."""
    state = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    while isinstance(hook, functools.partial):
        hook = hook.func
    is_method = isinstance(getattr(hook, "__self__", None), getattr(state, "FSDPState", ()))
    return is_method or (state is not None and getattr(hook, "__module__", "") == state.__name__)
