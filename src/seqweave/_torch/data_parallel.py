"""Private names of DDP and FSDP2."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel, distributed

# DDP looks for unused parameters from the tensors that this function finds in a model's output.
FIND_TENSORS = distributed, "_find_tensors"


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward is running, unless a hook of the user's has replaced its average."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    return None if ddp is None or ddp._comm_hooks else ddp


def ddp_parameters(ddp: DistributedDataParallel) -> list[Any]:
    return ddp._module_parameters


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
    return function in (distributed._DDPSink, getattr(fsdp, "RegisterPostBackwardFunction", None))
