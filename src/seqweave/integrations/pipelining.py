"""The stages of `torch.distributed.pipelining`, between which only shards cross.

A stage's buffers are sized once, by a call on uninitialised tensors. So the layout in which an
output crosses is chosen in that call, and kept. Neighbours tell each other through their group's
store, since a stage that is not parallel would never answer a message.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch.distributed as dist
from torch import Tensor

from seqweave import _torch, patches
from seqweave.layouts.layout import Layout
from seqweave.models.route import ShardedRoute, contexts_in, is_parallel, route_of
from seqweave.sharded.other_groups import overlaps
from seqweave.sharded.redistribute import full_tensors, local_part
from seqweave.sharded.sharding import Ranks, Sharding
from seqweave.sharded.tensor import Sharded, from_local

_CROSSINGS = "_seqweave_crossings"  # on a stage: the shardings of its inputs, and of its outputs
Shardings = list[Sharding | None]


def patch_stages() -> None:
    stage, *names = _torch.distributed.pipeline_stage()
    if stage:
        for name, wrapper in zip(names, (_vote, _infer, _forward), strict=True):
            patches.patch(stage, name, partialmethod(wrapper, getattr(stage, name)))


def _vote(stage: Any, vote: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Every stage has voted before any infers its shapes."""
    vars(stage).pop(_CROSSINGS, None)
    stages = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    if any(overlaps(stages, cp) for cp in contexts_in(stage.submod.modules())):
        raise ValueError(
            "this stage shares its tokens with other stages. Use mesh = init_device_mesh(device, "
            '(s, c), mesh_dim_names=("stage", "context")), with '
            'ContextParallel(mesh=mesh["context"]) and group=mesh["stage"].get_group()'
        )
    route = None if _torch.distributed.states_shapes(stage, "inputs") else route_of(stage.submod)
    _tell(stage, f"rank of {stage.stage_index}", route and [route.cp.rank, route.cp.size])
    return vote(stage, *args, **kwargs)


def _infer(stage: Any, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for each in args if is_parallel(stage.submod) and not stage.is_first else ():
        each.detach().zero_()  # or the ranks would find that their inputs differ
    if not (route := route_of(stage.submod)):
        return compute(stage, *args, **kwargs)
    inputs = _shardings(route, _hear(stage, f"inputs of {stage.stage_index}"))
    takes_shards = _hear(stage, f"rank of {stage.stage_index + 1}") == [
        route.cp.rank,
        route.cp.size,
    ]
    takes_shards &= not _torch.distributed.states_shapes(stage, "outputs")
    output = _call(route, partial(compute, stage), args, kwargs, inputs, takes_shards)
    described = [_described(route, each) for each in _listed(output)] if takes_shards else []
    if takes_shards:
        _tell(stage, f"inputs of {stage.stage_index + 1}", described)
    vars(stage)[_CROSSINGS] = inputs, outputs = inputs, _shardings(route, described)
    return _sent(output, outputs)


def _forward(stage: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    inputs, outputs = vars(stage).get(_CROSSINGS, ([], []))
    if not (inputs or outputs):
        return forward(stage, *args, **kwargs)
    if not (route := route_of(stage.submod)):
        raise ValueError("this pipeline stage has buffers for shards; build it again, or enable it")
    return _sent(
        _call(route, partial(forward, stage), args, kwargs, inputs, bool(outputs)), outputs
    )


def _call(
    route: ShardedRoute,
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    inputs: Shardings,
    keeps_shards: bool,
) -> Any:
    if inputs:
        args = [
            x if own is None else from_local(x, own) for x, own in zip(args, inputs, strict=True)
        ]
    before, route.sharded_outputs = route.sharded_outputs, route.sharded_outputs or keeps_shards
    try:
        return function(*args, **kwargs)
    finally:
        route.sharded_outputs = before


def _described(route: ShardedRoute, output: Any) -> Any:
    if type(output) is not Sharded:
        return None
    own = output.sharding
    is_contiguous = own.layout == Layout.contiguous(own.length, own.cp.size)
    return own.dim, own.length, route.is_causal or not is_contiguous


def _shardings(route: ShardedRoute, described: Any) -> Shardings:
    def sharding(dim: int, length: int, is_zigzag: bool) -> Sharding:
        part = Layout.zigzag(length, route.cp.size) if is_zigzag else length
        return Ranks.of(route.cp).owners(part).at(dim)

    return [each and sharding(*each) for each in described or ()]


def _sent(output: Any, shardings: Shardings) -> Any:
    def own(tensor: Tensor, sharding: Sharding | None) -> Tensor:
        if sharding is None:
            return full_tensors(tensor)
        part = local_part(tensor if type(tensor) is Sharded else full_tensors(tensor), sharding)
        # A schedule detaches its outputs in place, which it cannot do to a view.
        return (
            part.contiguous()
            if _torch.dispatch.base_of(part) is part
            else part.clone().contiguous()
        )

    if not shardings:
        return output
    parts = tuple(own(*pair) for pair in zip(_listed(output), shardings, strict=True))
    return parts[0] if isinstance(output, Tensor) else parts


def _listed(output: Any) -> list[Any]:
    return [output] if isinstance(output, Tensor) else list(output)


def _store(stage: Any) -> Any:
    group: Any = stage.group or dist.group.WORLD
    return group.get_group_store()


def _tell(stage: Any, subject: str, value: Any) -> None:
    _store(stage).set(f"seqweave/{subject}", json.dumps(value))


def _hear(stage: Any, subject: str) -> Any:
    """Once, so that a later pipeline over these ranks does not find it."""
    store, key = _store(stage), f"seqweave/{subject}"
    if not store.check([key]):
        return None
    value = json.loads(store.get(key))
    store.set(key, "null")
    return value
