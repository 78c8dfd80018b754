"""The process group that moves a device's tensors without the host."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqweave import _torch
from seqweave.comm import process_groups, shutdown
from seqweave.comm.host_channel import HostChannel, Work


class DeviceChannel:
    """`ranks` gives each context-parallel rank's number in the group."""

    def __init__(self, group: dist.ProcessGroup, ranks: tuple[int, ...], device: torch.device):
        self.group, self.ranks, self.device = group, ranks, device
        self.captured = False  # by a CUDA graph
        self.in_order = ranks == tuple(range(len(ranks)))  # as collectives lay messages out
        # NCCL needs every rank in a group's first operation, but a round may leave some out.
        group.allreduce([torch.zeros(1, dtype=torch.float32, device=device)]).wait()

    def post(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> list[Work]:
        # One batch: on NCCL a lone send blocks the stream on which its receive would be posted.
        group: Any = self.group
        ranks = self.ranks
        operations = [(group.recv, each, ranks[peer]) for peer, each in receives.items()]
        operations += [(group.send, each, ranks[peer]) for peer, each in sends.items()]
        return [
            (work, None) for work in _torch.distributed.batch_p2p(group, self.device, operations)
        ]


class _PrivateNccl(DeviceChannel):
    """On the caller's communicator and stream, transfers would queue behind DDP's and FSDP's."""

    def __init__(self, like: dist.ProcessGroup, host: HostChannel, device: torch.device) -> None:
        store = dist.PrefixStore(f"nccl {len(host.device_channels)}", host.store)
        group = _torch.distributed.new_nccl_group(store, host.rank, host.size, device, like)
        super().__init__(group, tuple(range(host.size)), device)
        self.host = host
        shutdown.kept.add(host)
        _torch.distributed.before_destroying_the_world(self._end_with_the_world)

    def _end_with_the_world(self) -> None:
        failure = self.host.failure or "its process group was destroyed"
        self.host.release()
        self.host.failure = failure

    def close(self, failed: bool) -> None:
        shutdown.kept.discard(self.host)
        if self.captured:
            # NCCL ends a communicator only after every graph that used it. Even the destructor
            # would wait for that, so the group is left to the end of the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.group))
        elif failed:  # or this rank's stream would wait for the lost peer for good
            self.group.abort()
        else:
            self.group.shutdown()


def _distinct_devices(host: HostChannel, device: torch.device) -> tuple[str, ...]:
    """Each rank's. NCCL refuses a shared one too, but names no remedy."""
    identities = host.all_gather_text("comparing devices", process_groups.identity_of(device))
    for identity in identities:
        if len(ranks := [rank for rank, each in enumerate(identities) if each == identity]) > 1:
            raise ValueError(
                f"ranks {ranks} have their tensors on one GPU, which NCCL does not allow. Call "
                'enable_parallelism or ContextParallel before .to("cuda"), and name no device '
                'index; or, to share a GPU, call init_process_group("gloo")'
            )
    return tuple(identities)


def open_device_channel(
    group: dist.ProcessGroup,
    members: tuple[int, ...],
    host: HostChannel | None,
    device: torch.device,
) -> DeviceChannel:
    """All ranks call this together. Contexts that share a host channel share this one too."""
    if host is None or not backends_of(group).get(device.type, "").startswith("nccl"):
        return DeviceChannel(group, members, device)
    if (devices := _distinct_devices(host, device)) not in host.device_channels:
        host.device_channels[devices] = _PrivateNccl(group, host, device)
    return host.device_channels[devices]


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The group's backend for each type of device."""
    return dict(entry.split(":", 1) for entry in dist.get_backend_config(group).split(","))
