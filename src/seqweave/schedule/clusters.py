"""The hardware that a schedule is chosen for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from seqweave import limits

_RATES = ("flops", "memory_bandwidth", "within_host", "between_hosts", "latency", "launch")


@dataclass(frozen=True)
class Cluster:
    """What one rank sustains. It steers the choice of a schedule, and never changes a result.

    `seqweave bench --rates` measures one. The defaults describe hosts of eight H100s.

    Args:
        ranks_per_host: so many neighbouring ranks share a host.
        flops: attention's arithmetic, in FLOP/s.
        memory_bandwidth: bytes read and written, per second.
        within_host: bytes sent to ranks on the same host, per second.
        between_hosts: bytes sent to ranks on other hosts, per second.
        latency: seconds for a round of transfers with next to no bytes.
        launch: seconds of the CPU's time to start one kernel, copy or merge.
        multiprocessors: a GPU's SMs, over which a kernel's tiles run in waves. 0 stands for a
            CPU, whose ranks always compute within their shard while the first keys travel.

    Raises:
        ValueError: a rate is not positive and finite, or a count is out of range.
    """

    ranks_per_host: int = 8
    flops: float = 600e12
    memory_bandwidth: float = 2.5e12
    within_host: float = 350e9
    between_hosts: float = 45e9
    latency: float = 25e-6
    launch: float = 10e-6
    multiprocessors: int = 132

    def __post_init__(self) -> None:
        limits.check_count("ranks_per_host", self.ranks_per_host, 1, limits.RANKS)
        limits.check_count("multiprocessors", self.multiprocessors, 0, 2**16)
        for name in _RATES:
            rate = getattr(self, name)
            if not isinstance(rate, (int, float)) or not 0 < rate < math.inf:
                raise ValueError(f"{name} must be a positive, finite number, got {rate!r}")


# Round figures for what flash kernels and NCCL sustain, well below the data sheets' peaks.
CLUSTERS = {
    "8xH100": Cluster(),
    "8xA100": Cluster(8, 200e12, 1.5e12, 230e9, 23e9, multiprocessors=108),
    "cpu": Cluster(2, 60e9, 5e9, 1.5e9, 125e6, 200e-6, 50e-6, multiprocessors=0),
}


def detected_cluster() -> str:
    """The preset nearest to this process's accelerator."""
    before_hopper = torch.cuda.is_initialized() and torch.cuda.get_device_capability() < (9, 0)
    return "8xA100" if before_hopper else "8xH100"


def as_cluster(cluster: object) -> Cluster:
    if isinstance(cluster, Cluster):
        return cluster
    if isinstance(cluster, str) and cluster in CLUSTERS:
        return CLUSTERS[cluster]
    raise ValueError(f"cluster must be a Cluster or one of {', '.join(CLUSTERS)}; got {cluster!r}")
