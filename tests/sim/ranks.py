"""NCCL for the pool's ranks, which start with gloo and all on the first GPU."""

import contextlib
import functools

import torch
import torch.distributed as dist

import seqweave as sw


@contextlib.contextmanager
def nccl(config=None):
    """A context with default settings, with each rank on its own GPU."""
    with torch.cuda.device(dist.get_rank()):
        yield sw.ContextParallel(config, group=_group(dist.group.WORLD))


@functools.lru_cache(maxsize=1)
def _group(world):
    return dist.new_group(backend="cpu:gloo,cuda:nccl")
