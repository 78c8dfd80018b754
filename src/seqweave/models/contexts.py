"""From what `enable_parallelism` is given to the ranks that share a prompt, and a branch of it."""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

from torch import nn

from seqweave.comm import process_groups
from seqweave.config import ContextParallelConfig
from seqweave.context import ContextParallel

# The context that a trainer has given each model. One rank can take it up again by itself.
of_trainers: weakref.WeakKeyDictionary[nn.Module, ContextParallel] = weakref.WeakKeyDictionary()


class Contexts(NamedTuple):
    whole: ContextParallel
    branch: ContextParallel  # a half of those ranks, or with one branch all of them
    pair: ContextParallel | None  # this rank, and the one in its place in the other half

    @property
    def all(self) -> list[ContextParallel]:
        return [each for each in dict.fromkeys(self) if each is not None]


def contexts_of(cp: Any, cfg_degree: int, model: nn.Module) -> Contexts:
    if type(cfg_degree) is not int or cfg_degree not in (1, 2):
        raise ValueError(f"cfg_degree must be 1 or 2, got {cfg_degree!r}")
    cp, earlier = _translated(cp), of_trainers.get(model)
    if cfg_degree == 1:
        if earlier and not isinstance(cp, ContextParallel) and cp in (None, earlier._planning[0]):
            cp = earlier
        whole = context_of(cp)
        whole._branch = None
        return Contexts(whole, whole, None)
    config = cp._planning[0] if isinstance(cp, ContextParallel) else cp
    if not isinstance(cp, ContextParallel):
        cp = ContextParallel(group=_own_group(cp, cfg_degree))
    elif config is not None:
        raise ValueError(
            "with cfg_degree=2 a config describes one branch; pass the config itself, or a "
            "ContextParallel that has none"
        )
    if cp.size % 2 or not cp.check:
        raise ValueError(f"cfg_degree=2 needs an even number of ranks and check=True, got {cp}")
    ranks, half = sorted(cp._global_ranks), cp.size // 2
    side, place = divmod(ranks.index(cp._global_ranks[cp.rank]), half)
    members = ranks[side * half :][:half], ranks[place::half]
    if not process_groups.has_built(members[1]):  # later, one rank may come here by itself
        cp._cp_group.agree(
            {"operation": "dividing the ranks into branches", "config": config}, None
        )
    assert cp._cp_group.peers is not None
    options: Any = {"timeout": cp._cp_group.peers.timeout, "cluster": cp._planning[1]}
    halves, pairs = map(process_groups.among, members)
    if cp._branch is None:
        cp._branch = ContextParallel(config, group=halves, **options)
    return Contexts(cp, cp._branch, ContextParallel(group=pairs, **options))


def context_of(cp: Any) -> ContextParallel:
    if isinstance(cp := _translated(cp), ContextParallel):
        return cp
    return ContextParallel(cp, group=_own_group(cp, 1))


def _own_group(config: ContextParallelConfig | None, branches: int) -> Any:
    """A config that is smaller than the world makes groups of neighbours. None is the world."""
    world = process_groups.world()
    ranks = 1 if world is None else world.size()
    if config is None or (size := config.size * branches) == ranks:
        return None
    if ranks % size:
        raise ValueError(
            f"the degrees of {config}{' and cfg_degree' * (branches > 1)} multiply to {size}, but "
            f"there are {ranks} ranks; change the degrees, or launch with torchrun "
            f"--nproc-per-node {size}, or a multiple of it"
        )
    groups = [list(range(first, first + size)) for first in range(0, ranks, size)]
    if not process_groups.has_built(groups):  # or ranks that disagree would wait for each other
        ContextParallel()._cp_group.agree({"operation": "dividing the ranks", "size": size}, None)
    return process_groups.own_of(groups)


def _translated(cp: Any) -> ContextParallel | ContextParallelConfig | None:
    if cp is None or isinstance(cp, (ContextParallel, ContextParallelConfig)):
        return cp
    if diffusers := sys.modules.get("diffusers"):
        if isinstance(cp, diffusers.ParallelConfig) and cp.context_parallel_config is not None:
            cp = cp.context_parallel_config
        if isinstance(cp, diffusers.ContextParallelConfig):
            config = ContextParallelConfig(cp.ulysses_degree, cp.ring_degree)
            return config if cp.mesh is None else ContextParallel(config, mesh=cp.mesh)
    raise ValueError(
        f"cp must be a ContextParallel, a ContextParallelConfig or None, got {type(cp).__name__}"
    )
