"""The world as data-parallel replicas, each of which is a context group.

             context group
replica 0    rank 0   rank 1       a row reads one batch, and splits its tokens
replica 1    rank 2   rank 3       a column holds one value of each replica

With tensor parallelism, a row has a context group for each tensor rank, and these interleave.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch import Tensor

from seqweave.comm import process_groups, shutdown
from seqweave.config import ContextParallelConfig
from seqweave.context import ContextParallel
from seqweave.errors import RankMismatchError
from seqweave.models.generators import Generators
from seqweave.sharded.redistribute import full_tensors

_LONGEST_TIMEOUT = 10**6  # seconds; `ddp_timeout` is often set to years


class Replicas:
    """This rank is in replica `index` of `count`. All ranks of the world build it together."""

    def __init__(
        self, cp: Any, device: torch.device, timeout: float, tensor_ranks: int = 1
    ) -> None:
        timeout = min(timeout, _LONGEST_TIMEOUT)
        rows = _rows(cp, tensor_ranks)
        self.device, self.count = device, len(rows)
        self._row = _subgroup(rows, timeout)
        self._column = _subgroup([list(each) for each in zip(*rows, strict=True)], timeout)
        self.index = self._column.rank() if self._column else 0
        self._first_rank, self.size = rows[self.index][0], len(rows[0])
        self.is_first = self._row is None or self._row.rank() == 0  # of its replica
        if not isinstance(cp, ContextParallel):
            groups = [row[at::tensor_ranks] for row in rows for at in range(tensor_ranks)]
            cp = ContextParallel(cp, group=process_groups.own_of(groups, timeout), timeout=timeout)
        self.cp: ContextParallel = cp
        self._readers = (
            ContextParallel(group=self._row, timeout=timeout) if tensor_ranks > 1 else cp
        )
        shutdown.holders.add(self)

    def release(self) -> None:
        self._row = self._column = None

    def gather(self, tensor: Any) -> Any:
        """Each replica's tensor, or nest of tensors, joined along the first dimension."""
        return recursively_apply(self._gather, full_tensors(tensor), error_on_other_type=True)

    def _gather(self, tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor)
        if self._column is None:
            return tensor
        joined = tensor.new_empty(self.count, *tensor.shape)
        dist.all_gather(list(joined), tensor.contiguous(), group=self._column)
        return joined.flatten(0, 1)

    def gather_object(self, items: Any) -> Any:
        """Each replica's list, joined."""
        items = full_tensors(items)
        if self._column is None:
            return items
        lists: list[Any] = [None] * self.count
        dist.all_gather_object(lists, items, group=self._column)
        return [item for each in lists for item in each]

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """As `Accelerator.reduce`, which uses `scale` only under XLA."""
        return recursively_apply(
            self._reduce, full_tensors(tensor), reduction, error_on_other_type=True
        )

    def _reduce(self, tensor: Tensor, reduction: str) -> Tensor:
        total = tensor.clone()
        if self._column is None:
            return total
        op = dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM
        dist.all_reduce(total, op, group=self._column)
        return total / self.count if reduction == "mean" else total

    def first(self, value: Any) -> Any:
        """The value that the first rank of this context group has."""
        box = [value]
        if self._row is not None:
            dist.broadcast_object_list(box, self._first_rank, group=self._row)
        return box[0]

    def share_generators(self) -> None:
        """A group's ranks must draw alike, since each shuffles, augments and samples for itself."""
        Generators().adopt_first(self._readers._cp_group)


def _rows(cp: Any, tensor_ranks: int) -> list[list[int]]:
    """The global ranks of each replica. A config takes neighbours, which share a host."""
    if cp is not None and not isinstance(cp, (ContextParallel, ContextParallelConfig)):
        raise ValueError(
            "cp must be a ContextParallel, a ContextParallelConfig or None, "
            f"got {type(cp).__name__}"
        )
    if (world := process_groups.world()) is None:
        rank, ranks = 0, 1
    else:
        rank, ranks = world.rank(), world.size()
    size = ranks if cp is None else cp.size * tensor_ranks
    first = rank - rank % size
    if isinstance(cp, ContextParallel):
        first = min(cp._global_ranks) // tensor_ranks * tensor_ranks
    places: list[Any] = [(size, first)] * ranks
    if ranks > 1:
        dist.all_gather_object(places, (size, first))
    sizes, firsts = zip(*places, strict=True)
    if len(set(sizes)) > 1:
        raise RankMismatchError(f"the ranks ask for context groups of different sizes: {sizes}")
    if ranks % size:
        tensor = f" and tp_size={tensor_ranks}" * (tensor_ranks > 1)
        raise ValueError(
            f"the degrees of {cp}{tensor} multiply to {size}, which does not divide the {ranks} "
            f"process{'es' * (ranks > 1)}; change the degrees, or launch a multiple of {size}"
        )
    return [[r for r in range(ranks) if firsts[r] == first] for first in sorted(set(firsts))]


def _subgroup(groups: list[list[int]], timeout: float) -> dist.ProcessGroup | None:
    """This rank's among groups of equal size, or None if that size is one."""
    return None if len(groups[0]) == 1 else process_groups.own_of(groups, timeout)
