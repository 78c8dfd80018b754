"""Private names of process groups and meshes."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from seqweave._torch.dispatch import without_dispatch_modes
from seqweave._torch.names import place, private


def all_gather_into(group: Any, output: Tensor, tensor: Tensor) -> Any:
    """Start `all_gather_into_tensor` on a group or backend that torch has not registered."""
    return group._allgather_base(output, tensor)


def batch_p2p(
    group: Any, device: torch.device, operations: list[tuple[Callable[..., Any], Tensor, int]]
) -> list[Any]:
    """`batch_isend_irecv` of `(group.send or group.recv, tensor, rank)`, for such a group."""
    coalesces = group._get_backend(device).supports_coalescing
    if coalesces:
        group._start_coalescing(device)
    works = [start([tensor], rank, 0) for start, tensor, rank in operations]
    return [group._end_coalescing(device)] if coalesces else works


def new_nccl_group(store: Any, rank: int, size: int, device: torch.device, like: Any) -> Any:
    """A group with a communicator of its own, and the NCCL backend and the timeout of `like`.

    `new_group` would need the ranks outside the group to take part.
    """
    dist: Any = torch.distributed
    theirs = like._get_backend(device)
    theirs = getattr(theirs, "wrapped_pg", theirs)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    options = type(theirs.options)(is_high_priority_stream=True)
    options._timeout = theirs.options._timeout
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(device, kind, type(theirs)(store, rank, size, options))
    return group


def before_destroying_the_world(callback: Callable[[], None]) -> None:
    """Have `destroy_process_group()` call this first, if torch has a place for that."""
    world = private("torch.distributed.distributed_c10d:_world", None)
    getattr(world, "comms", []).append(SimpleNamespace(finalize=callback))


def register_fake_backend() -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")


def flattened_mesh(mesh: Any) -> Any:
    return mesh._flatten()


def start_of_every_collective() -> tuple[Any, str]:
    """The place of a function that each of them, and `get_world_size`, first calls on its group."""
    path = "torch.distributed.distributed_c10d:_rank_not_in_group"
    return place(path) or private(path).refuse()


def group_named(name: Any) -> Any:
    """The process group that a functional collective means."""
    resolve = private("torch.distributed.distributed_c10d:_resolve_process_group")
    return resolve(name) if isinstance(name, str) else name


def is_dtensor(tensor: Any) -> bool:
    """Without importing DTensor, which takes a second."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def with_local(tensor: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A DTensor like this one, whose part on this rank has been changed."""
    own = change(tensor.to_local())
    mesh, placements = tensor.device_mesh, tensor.placements
    return tensor.from_local(own, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def ranks_of_mesh(mesh: Any) -> list[int]:
    """Also while a graph is being traced, where its tensor would be taken for a fake one."""
    with without_dispatch_modes():
        return mesh.mesh.flatten().tolist()


def pipeline_stage() -> tuple[Any, str, str, str]:
    """The class, if it has these methods: a stage's vote, and its two calls of its module."""
    stage = private("torch.distributed.pipelining:PipelineStage", None)
    names = "_warmup_forward_vote", "_compute_outputs", "forward_maybe_with_nosync"
    return stage if all(hasattr(stage, each) for each in names) else None, *names


def states_shapes(stage: Any, side: str) -> bool:
    """Whether the user has given a pipeline stage examples of its "inputs" or its "outputs"."""
    return getattr(getattr(stage, "_user_meta", None), side, None) is not None


def wait_tensor(tensor: Tensor) -> Tensor:
    return private("torch:ops._c10d_functional.wait_tensor")(tensor)
