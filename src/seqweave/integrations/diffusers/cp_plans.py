"""diffusers' plans and its choice of backend. This imports diffusers only for one of its models."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from seqweave import _torch, hooks, scope
from seqweave.layouts.layout import Layout
from seqweave.models import inputs
from seqweave.models.blocks import find_blocks
from seqweave.models.frames import CallArguments, Frame, may_attend
from seqweave.models.manual.plans import Gather, Split, matching, steps_of
from seqweave.models.route import ShardedRoute
from seqweave.scope import Scope
from seqweave.sharded import entrances

_TESTED = "0.43"


# A class's plan splits these as they enter. Text stays whole until it joins them in attention,
# since text that is only attended to needs no communication.
_HINTED = "hidden_states", "timestep"


def is_model(model: nn.Module) -> bool:
    diffusers = sys.modules.get("diffusers")
    return diffusers is not None and isinstance(model, diffusers.ModelMixin)


def check_not_parallel(model: nn.Module) -> None:
    if is_model(model) and getattr(model, "_parallel_config", None) is not None:
        raise ValueError(
            f"{type(model).__name__} is parallel already, by diffusers' own enable_parallelism "
            "or parallel_config; load it without"
        )


def accepts(model: nn.Module) -> bool:
    return is_model(model) and bool(getattr(model, "_cp_plan", None))


def install(model: nn.Module, route: ShardedRoute, undo: contextlib.ExitStack) -> None:
    """Shard at the blocks, and earlier where the class's plan says that it can."""
    modules = hooks.modules_of(model)
    for pattern, entries in translated(model._cp_plan).items():
        named = entries.items() if isinstance(entries, Mapping) else ()
        splits = {name: each for name, each in named if name in _HINTED and type(each) is Split}
        for path in matching(pattern, modules) if splits else ():
            names = inputs.positional_names(modules[path])
            hooks.before(modules[path], _EarlySplit(route, names, splits).split, undo)
    route.shard_at_blocks(model, undo)


@dataclass(eq=False)
class _EarlySplit:
    route: ShardedRoute
    names: tuple[str, ...]
    splits: dict[str, Split]

    @_torch.compiler.never_compiled
    def split(self, module: nn.Module, args: Any, kwargs: Any) -> CallArguments:
        given = inputs.by_name(self.names, args, kwargs)
        for name, split in self.splits.items():
            value = given.get(name)
            fits = isinstance(value, Tensor) and split.expected_dims == value.dim() > split.dim
            if fits:
                given[name] = self.route.shard_tokens(
                    given[name], split.dim, 0 if split.dim else None
                )
        return tuple(given.values())[: len(args)], {name: given[name] for name in kwargs}


def translated(plan: Any) -> Any:
    """A plan with diffusers' kinds of entry replaced by ours."""
    if isinstance(plan, Mapping):
        return {key: translated(each) for key, each in plan.items()}
    if isinstance(plan, (list, tuple)):
        return [translated(each) for each in plan]
    if not type(plan).__module__.startswith("diffusers."):
        return plan
    try:
        if hasattr(plan, "gather_dim"):
            return Gather(plan.gather_dim)
        return Split(plan.split_dim, plan.expected_dims, plan.split_output)
    except AttributeError as error:
        raise _moved(f"the fields of {type(plan).__name__}") from error


@dataclass(eq=False)
class _StatedPlan:
    route: ShardedRoute
    layout: Layout | None

    @_torch.compiler.never_compiled
    def apply(self, entry: Split | Gather, tensor: Tensor, path: str) -> Tensor:
        if isinstance(entry, Gather):
            return entrances.gathered(tensor)
        fits = self.layout is not None and self.layout.length == tensor.size(entry.dim)
        return self.route.shard(tensor, entry.dim, self.layout if fits else None)


def install_plan(
    route: ShardedRoute, plan: Any, layout: Layout | None, undo: contextlib.ExitStack
) -> None:
    """Shard and gather where the caller says. As ever, that cannot change the result."""
    steps = steps_of(translated(plan), route.model, _StatedPlan(route, layout).apply)
    for module, step in steps.items():
        step.attach(module, undo)
    route.watch(find_blocks(route.model), undo)


def follow_backends(model: nn.Module, undo: contextlib.ExitStack, keep_flex: bool = False) -> None:
    """Run a backend that was chosen through diffusers as ours of the same name.

    With `keep_flex`, diffusers calls `flex_attention` itself, which has a rule.
    """
    if not is_model(model):
        return
    try:
        from diffusers.models import attention_dispatch

        registry = attention_dispatch._AttentionBackendRegistry
        native = attention_dispatch.AttentionBackendName.NATIVE
        registry.get_active_backend()
    except (ImportError, AttributeError) as error:
        raise _moved("its registry of attention backends") from error
    for path, module in _attention_layers(model).items():
        _BackendFrame(path, registry, native, keep_flex).attach(module, undo)


class _BackendFrame(Frame):
    """Steers a layer to the native backend, whose SDPA call is intercepted."""

    def __init__(self, path: str, registry: Any, native: Any, keep_flex: bool) -> None:
        super().__init__(path)
        self.registry, self.native, self.keep_flex = registry, native, keep_flex

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        outer = scope.state.scope
        own = getattr(module.processor, "_attention_backend", self.native)
        chosen = self.registry.get_active_backend()[0] if own is None else own
        if chosen == self.native or (self.keep_flex and chosen == "flex"):
            return outer, ()
        scope.assign(module.processor, "_attention_backend", self.native)
        ours_wins = own is None and outer.backend != "auto"
        backend = outer.backend if ours_wins else getattr(chosen, "value", chosen)
        return outer._replace(backend=backend, layer=self.layer), (own,)

    def exit(self, module: nn.Module, saved: Any) -> None:
        for own in saved:
            scope.assign(module.processor, "_attention_backend", own)


def _attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {path: each for path, each in may_attend(model).items() if hasattr(each, "processor")}


def _moved(what: str) -> ValueError:
    version = sys.modules["diffusers"].__version__
    return ValueError(
        f"diffusers {version} has moved {what}, which seqweave needs; "
        f"install diffusers {_TESTED}, with which it is tested"
    )
