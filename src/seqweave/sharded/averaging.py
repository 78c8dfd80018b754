"""Which parameters' gradients DDP or FSDP2 will average over a context's ranks anyway."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from seqweave import _torch
from seqweave.call import Averager, current
from seqweave.context import ContextParallel

_fsdp_ranks = WeakIdKeyDictionary()  # parameter -> the ranks over which FSDP2 averages it, if any
_ddps: weakref.WeakKeyDictionary[nn.Module, _Reducer] = weakref.WeakKeyDictionary()


def always() -> bool:
    return True


class _Reducer:
    """DDP averages in the first backward after a forward, and in no other."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.is_armed = self.is_running = False
        self.now = dict.fromkeys(map(id, parameters), self.averages)
        self.later = dict.fromkeys(self.now, always)  # under `no_sync`

    def averages(self) -> bool:
        if self.is_armed and not self.is_running:
            self.is_running = True
            _torch.autograd.after_backward(self._disarm)
        return self.is_armed

    def _disarm(self) -> None:
        self.is_armed = self.is_running = False


def averager_of(tensor: Tensor, cp: ContextParallel) -> Averager | None:
    """Views and casts of a parameter count as the parameter. A hook must see the true gradient."""
    node: Any = tensor.grad_fn
    if node is not None:
        while node.name() in _torch.autograd.VIEW_NODES:
            node = node.next_functions[0][0]
        tensor = getattr(node, "variable", tensor)
    if _torch.autograd.any_gradient_hooks((tensor,)) and not torch.compiler.is_compiling():
        return None
    if (found := current.cell.value.averaged.get(id(tensor))) or not isinstance(
        tensor, nn.Parameter
    ):
        return found
    return always if (ranks := _ranks_of_fsdp(tensor)) and _includes(ranks, cp) else None


def is_unsharded_by_fsdp(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and bool(_ranks_of_fsdp(tensor))


def _ranks_of_fsdp(parameter: Tensor) -> frozenset[int]:
    if parameter not in _fsdp_ranks:
        _fsdp_ranks[parameter] = frozenset()
        for each, mesh in _torch.data_parallel.fsdp_parameters():
            if not _fsdp_ranks.get(each):
                _fsdp_ranks[each] = frozenset(mesh.mesh.flatten().tolist())
    return _fsdp_ranks[parameter]


def is_sharded_over(parameter: Tensor, cp: ContextParallel) -> bool:
    """Whether it is one rank's part, whose gradient FSDP reduces over these ranks too."""
    if any(getattr(parameter, name, False) for name in _torch.modules.FSDP_PART_FLAGS):
        return True
    mesh = getattr(parameter, "device_mesh", None)
    return mesh is not None and _includes(mesh.mesh.flatten().tolist(), cp)


def by_running_ddp(cp: ContextParallel) -> Mapping[int, Averager]:
    """The parameters of the DDP whose forward is running, if it spans these ranks."""
    ddp = _torch.data_parallel.running_ddp() if torch.is_grad_enabled() else None
    if ddp is None or not _includes(dist.get_process_group_ranks(ddp.process_group), cp):
        return {}
    if (reducer := _ddps.get(ddp)) is None:
        reducer = _ddps[ddp] = _Reducer(_torch.data_parallel.ddp_parameters(ddp))
    if not ddp.require_backward_grad_sync:
        return reducer.later
    reducer.is_armed, reducer.is_running = True, False
    return reducer.now


def _includes(ranks: Iterable[int], cp: ContextParallel) -> bool:
    return set(ranks).issuperset(cp._global_ranks)
