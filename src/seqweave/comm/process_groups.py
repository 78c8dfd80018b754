"""Find the process group that a `ContextParallel` spans, or start one under `torchrun`."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from seqweave import _torch
from seqweave.comm import shutdown
from seqweave.comm.host_channel import HostChannel
from seqweave.config import ContextParallelConfig

_divisions: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Any]]
_divisions = weakref.WeakKeyDictionary()


def world() -> dist.ProcessGroup | None:
    """The default group, or None in a lone process."""
    if not dist.is_available():
        return None
    if not dist.is_initialized() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        _start()
    return dist.group.WORLD if dist.is_initialized() else None


def own_of(
    groups: Sequence[Sequence[int]], timeout: float | None = None
) -> dist.ProcessGroup | None:
    """This rank's among groups that divide the world. All ranks build them together, once."""
    if (everyone := world()) is None or len(groups) == 1:
        return everyone
    built, key = _divisions.setdefault(everyone, {}), repr((groups, timeout))
    if key not in built:
        limit = None if timeout is None else timedelta(seconds=timeout)
        built[key] = weakref.ref(dist.new_subgroups_by_enumeration(groups, timeout=limit)[0])
    return built[key]()


def has_built(ranks: Sequence[Any]) -> bool:
    """Whether `own_of`, with no timeout, or `among` would give these at once."""
    built = _divisions.get(dist.group.WORLD, ())  # type: ignore[arg-type]
    return repr((ranks, None)) in built or repr(ranks) in built


def among(ranks: Sequence[int]) -> dist.ProcessGroup:
    """A group that only its own ranks build, once."""
    built, key = _divisions.setdefault(dist.group.WORLD, {}), repr(ranks)  # type: ignore[arg-type]
    if key not in built:
        built[key] = weakref.ref(dist.new_group(list(ranks), use_local_synchronization=True))
    return built[key]()


def _start() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        dist.init_process_group("gloo")
    else:
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore("seqweave", store)
        if torch.accelerator.current_device_index() == 0:  # or the caller has chosen
            _select_device(int(os.environ.get("LOCAL_RANK", 0)))
        store.set(f"device {rank}", identity_of(accelerator))
        devices = set(store.multi_get([f"device {peer}" for peer in range(size)]))
        native = f"cpu:gloo,{accelerator.type}:{dist.get_default_backend_for_device(accelerator)}"
        if len(devices) < size and rank == 0:  # NCCL refuses that
            warnings.warn("ranks share a device, so tensors travel over gloo", stacklevel=4)
        backend = native if len(devices) == size else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_stop)


def _stop() -> None:
    # Ending an NCCL communicator waits for the other ranks, which know nothing of this one's error.
    if dist.is_initialized() and (dist.get_backend() == "gloo" or not shutdown.uncaught_error()):
        dist.destroy_process_group()


def select_devices(host: HostChannel, carried: Collection[str]) -> None:
    """Give each rank its own device, if the caller's group needs that and no rank has chosen one.

    `carried` are the types of device whose tensors that group moves.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type not in carried or host.has_devices:
        return
    host.has_devices = True  # so that one rank may build a context again by itself
    own = f"{torch.accelerator.current_device_index()} {identity_of(accelerator)}"
    devices = host.all_gather_text("selecting devices", own)
    if all(each.startswith("0 ") for each in devices):
        guess = dist.get_rank() if len(set(devices)) < len(devices) else 0  # as under mp.spawn
        _select_device(int(os.environ.get("LOCAL_RANK", guess)))


def _select_device(local_rank: int) -> None:
    """It takes over the first device's random state, so that the ranks go on drawing alike."""
    module = torch.get_device_module()
    state = module.get_rng_state() if getattr(module, "default_generators", ()) else None
    torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    if state is not None:
        module.set_rng_state(state)


def identity_of(device: torch.device) -> str:
    """The same for two ranks only if NCCL takes them to share a device.

    An index would not do: under `torchrun --virtual-local-rank` every rank has device 0.
    """
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    properties = torch.get_device_module(device).get_device_properties(index)
    machine = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return f"{machine} {getattr(properties, 'uuid', index)}"


@contextlib.contextmanager
def pretending(rank: int, size: int) -> Iterator[None]:
    """Be one rank of a world that is not there: transfers return at once, and deliver nothing."""
    _torch.distributed.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def from_mesh(
    mesh: DeviceMesh,
) -> tuple[dist.ProcessGroup, tuple[int, ...], tuple[int, ...] | None]:
    """The group, its ranks in context-parallel order, and the (ring, ulysses) shape if named."""
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim == 1:
        return mesh.get_group(), tuple(range(mesh.size())), None
    wanted = ContextParallelConfig.mesh_dim_names
    names = tuple(name for name in mesh.mesh_dim_names or () if name in wanted)
    if len(names) != 2:
        raise ValueError(
            f"mesh must be 1-D or have dimensions named {wanted}, got {mesh.mesh_dim_names}; "
            'pass the dimension that you mean, as in mesh["cp"]'
        )
    plane = mesh[names]
    group = _torch.distributed.flattened_mesh(plane).get_group()
    ranks = plane.mesh if names == wanted else plane.mesh.T
    members = tuple(dist.get_group_rank(group, rank) for rank in ranks.flatten().tolist())
    return group, members, tuple(ranks.shape)


def in_world(group: dist.ProcessGroup | None, members: tuple[int, ...]) -> tuple[int, ...]:
    """The members' ranks in the default group. A group built by hand is a world of its own."""
    try:
        ranks = dist.get_process_group_ranks(group) if group is not None else [0]
    except KeyError:
        return members
    return tuple(ranks[each] for each in members)
