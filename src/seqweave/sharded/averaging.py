"""Which parameters' gradients DDP or FSDP2 will average over a context's ranks anyway."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.sharded.call import current

_fsdp_ranks = WeakIdKeyDictionary()  # parameter -> the ranks over which FSDP2 averages it, if any
_ddp_ids: weakref.WeakKeyDictionary[nn.Module, frozenset[int]] = weakref.WeakKeyDictionary()


def is_averaged(tensor: Tensor, cp: ContextParallel) -> bool:
    """Views and casts of a parameter count as the parameter."""
    node: Any = tensor.grad_fn
    if node is not None:
        while node.name() in _torch.autograd.VIEW_NODES:
            node = node.next_functions[0][0]
        tensor = getattr(node, "variable", tensor)
    if id(tensor) in current.cell.value.averaged:
        return True
    if not isinstance(tensor, nn.Parameter):
        return False
    if tensor not in _fsdp_ranks:
        _fsdp_ranks[tensor] = frozenset()
        for each, mesh in _torch.data_parallel.fsdp_parameters():
            if not _fsdp_ranks.get(each):
                _fsdp_ranks[each] = frozenset(mesh.mesh.flatten().tolist())
    return bool(ranks := _fsdp_ranks[tensor]) and _includes(ranks, cp)


def is_sharded_over(parameter: Tensor, cp: ContextParallel) -> bool:
    """Whether it is one rank's part, whose gradient FSDP reduces over these ranks too."""
    if any(getattr(parameter, name, False) for name in _torch.modules.FSDP_PART_FLAGS):
        return True
    mesh = getattr(parameter, "device_mesh", None)
    return mesh is not None and _includes(mesh.mesh.flatten().tolist(), cp)


def by_running_ddp(cp: ContextParallel) -> frozenset[int]:
    """The ids of the parameters of the DDP whose forward is running, if it spans these ranks."""
    ddp = _torch.data_parallel.running_ddp()
    if ddp is None or not _includes(dist.get_process_group_ranks(ddp.process_group), cp):
        return frozenset()
    if ddp not in _ddp_ids:
        _ddp_ids[ddp] = frozenset(map(id, _torch.data_parallel.ddp_parameters(ddp)))
    return _ddp_ids[ddp]


def _includes(ranks: Iterable[int], cp: ContextParallel) -> bool:
    if "global_ranks" not in vars(cp):
        transport = cp._cp_group.transport
        found = dist.get_process_group_ranks(transport.group)
        vars(cp)["global_ranks"] = frozenset(found[each] for each in transport.members)
    return vars(cp)["global_ranks"].issubset(ranks)
