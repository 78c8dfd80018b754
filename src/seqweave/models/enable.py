"""Parallelise a whole model from outside, and undo it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from seqweave import hooks, patches
from seqweave.integrations import (
    kernels,  # noqa: F401  (it fills the table)
    pipelining,
    trainers,
    transformers,
)
from seqweave.integrations.diffusers import cp_plans, pipelines, spatial
from seqweave.layouts.layout import Layout
from seqweave.models import devices
from seqweave.models.contexts import Contexts, contexts_of
from seqweave.models.guidance import Guidance
from seqweave.models.manual.forward_pass import check_layout
from seqweave.models.manual.planned import Planned
from seqweave.models.manual.wiring import Wiring
from seqweave.models.route import UNDO, ShardedRoute, is_parallel
from seqweave.sharded import graph_pass, interception, library_functions

# Each has `accepts(model)` and `install(model, route, undo)`. The first that accepts gives hints.
_ADAPTERS: list[Any] = [
    cp_plans,
    spatial,
    transformers,
]


def enable_parallelism(
    target: Any,
    cp: Any = None,
    *,
    config: Any = None,
    plan: Mapping[str, Any] | None = None,
    layout: Layout | None = None,
    sharded_inputs: bool = False,
    sharded_outputs: bool = False,
    components: str | Sequence[str] | None = None,
    broadcast_inputs: bool = False,
    cfg_degree: int = 1,
    save_memory: bool = False,
) -> None:
    """Make each rank compute its share of a model's tokens.

    All ranks then call the model with the same whole inputs, and get the one-device result.
    After `backward()` every rank has one device's gradients, with or without DDP or FSDP.

    Args:
        target: A module, a diffusers pipeline, a `Trainer` or an `Accelerator`.
        cp: A `ContextParallel`, or a config (ours or diffusers'). By default, all ranks. A config
            that is smaller than the world makes groups of neighbours, each with its own inputs.
        config: Another name for `cp`.
        plan: Module paths with their `Split` and `Gather` entries. Except in diffusers, the
            model then runs on plain shards, so its tokens may mix only in attention.
        layout: The layout of a plan's splits, or of sharded inputs. Without either, a hint for
            sequences of its length.
        sharded_inputs: The caller hands in plain shards, and gets shards back. Tokens may then
            mix only in attention.
        sharded_outputs: Outputs stay sharded, and gather only when an operation needs it. All
            ranks must then use them alike.
        components: The names of the parts of a pipeline to shard, or "all".
        broadcast_inputs: Give every rank the first rank's inputs and random state, instead of
            comparing them.
        cfg_degree: With 2, each guidance branch of a denoiser gets half of the ranks. A config's
            degrees then describe one branch.
        save_memory: Trade time for length. MLPs and norms run in tiles, what backward needs waits
            in the CPU's memory, and attention takes the schedule that holds least.

    Raises:
        ValueError: The target is parallel already, has no place to shard, or the arguments clash.
    """
    if cp is not None and config is not None:
        raise ValueError("config is another name for cp; pass one of them")
    cp = config if cp is None else cp
    manual = plan is not None or sharded_inputs
    if cfg_degree != 1 and (manual or sharded_outputs or trainers.accepts(target)):
        raise ValueError(
            "cfg_degree does not go with a trainer, a plan, or sharded inputs or outputs"
        )
    if trainers.accepts(target):
        enable = partial(enable_parallelism, plan=plan, layout=layout, components=components)
        enable = partial(enable, sharded_inputs=sharded_inputs, sharded_outputs=sharded_outputs)
        enable = partial(enable, broadcast_inputs=broadcast_inputs, save_memory=save_memory)
        return trainers.install(target, cp, enable, disable_parallelism)
    if manual and (sharded_outputs or broadcast_inputs or save_memory):
        raise ValueError(
            "save_memory, sharded_outputs and broadcast_inputs do not go with plan= or "
            "sharded_inputs=True"
        )
    if plan is not None and sharded_inputs:
        raise ValueError("a plan splits whole inputs, so pass plan= or sharded_inputs, not both")
    models = pipelines.models_of(target, components)
    for each in models:
        if is_parallel(each):
            raise ValueError(
                f"{type(each).__name__}, or a part of it, is parallel already; "
                "call disable_parallelism first"
            )
        cp_plans.check_not_parallel(each)
    contexts = contexts_of(cp, cfg_degree, models[0])
    check_layout(layout, contexts.branch)
    if save_memory and contexts.branch.size == 1:
        warnings.warn("save_memory=True does nothing on one rank", stacklevel=2)
    devices.move_to_own(contexts.whole, pipelines.every_model_of(target), models)
    denoisers = pipelines.models_of(target) if contexts.pair else ()
    with contextlib.ExitStack() as on_failure:
        for each in models:
            undo = hooks.undo_stack(each, UNDO)
            on_failure.callback(undo.close)
            undo.contexts, cp = contexts, contexts.branch if each in denoisers else contexts.whole
            if sharded_inputs:
                Wiring(cp, layout).install(each, undo)
            elif plan is not None and not cp_plans.is_model(each):
                Planned(each, cp, layout, plan).install(each, undo)
            else:
                options = sharded_outputs, broadcast_inputs, layout, save_memory and cp.size > 1
                undo.route = ShardedRoute(each, cp, *options)
                _install(undo.route, plan, contexts if each in denoisers else None, undo)
            cp_plans.follow_backends(each, undo, keep_flex=not sharded_inputs)
        if not isinstance(target, nn.Module) and contexts.whole.size > 1:
            pipelines.follow_calls(target, contexts.whole if broadcast_inputs else None)
        on_failure.pop_all()
    return None


def disable_parallelism(model: Any) -> None:
    """Undo `enable_parallelism`. What is not parallel is left as it is.

    Args:
        model: Whatever `enable_parallelism` took, or a module with parallel parts.

    Raises:
        ValueError: It is no module, pipeline, `Trainer` or `Accelerator`.
    """
    if trainers.accepts(model):
        return trainers.remove(model)
    for module in [module for each in pipelines.every_model_of(model) for module in each.modules()]:
        if undo := vars(module).get(UNDO):
            undo.close()
    return pipelines.restore_calls(model)


def _install(
    route: ShardedRoute, plan: Any, branches: Contexts | None, undo: contextlib.ExitStack
) -> None:
    model, layout = route.model, route.layout
    guidance = branches and Guidance(route, branches)
    if guidance:
        guidance.split_batches(undo)
    undo.callback(route.lease.release)
    if route.save_memory:
        route.cp._save_memory(1)
        undo.callback(route.cp._save_memory, -1)
    adapter = next((each for each in _ADAPTERS if each.accepts(model)), None)
    if plan is not None:
        cp_plans.install_plan(route, plan, layout, undo)
    elif adapter is None:
        route.shard_at_blocks(model, undo)
        route.shard_at_embeddings(undo)
    else:
        adapter.install(model, route, undo)
    if route.cp.size > 1 or guidance:
        patches.once(interception.patch_torch)
        patches.once(pipelining.patch_stages)
        graph_pass.admit_markers()
        library_functions.intercept(model)
    route.wrap(model, "forward", undo)
    if guidance:
        guidance.pair_calls(undo)
