"""Which parts of a diffusers pipeline to shard, and each of its calls as one request."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from seqweave import hooks, patches
from seqweave.context import ContextParallel
from seqweave.encoding import freeze
from seqweave.integrations.diffusers import spatial
from seqweave.models import generators, inputs, messages
from seqweave.models.model_steps import Step, request
from seqweave.models.route import UNDO, contexts_in, route_of
from seqweave.nested import leaves

_DENOISERS = "transformer", "unet", "controlnet"  # parts of their names
_BROADCAST = "_seqweave_broadcast"  # on a parallel pipeline


def models_of(target: Any, components: str | Sequence[str] | None = None) -> list[nn.Module]:
    """A module out of any wrappers, or a pipeline's `components`: by default, its denoisers."""
    if isinstance(target, nn.Module):
        if components is not None:
            raise ValueError(
                f"components= was given, but {type(target).__name__} is not a pipeline"
            )
        return [hooks.unwrapped(target)]
    parts = _modules(target)
    if components is None or components == "all":
        names = [name for name in parts if any(kind in name for kind in _DENOISERS)]
        if components == "all":
            names += [name for name, part in parts.items() if spatial.is_autoencoder(part)]
        if not names:
            raise ValueError(
                f"{type(target).__name__} has no denoiser loaded (no transformer or unet); load "
                f"one, or name what to shard with components= (loaded: {_listed(parts)})"
            )
    else:
        names = list(components) if isinstance(components, (list, tuple, set)) else [components]  # type: ignore[list-item]
        if not names or not all(isinstance(name, str) and name in parts for name in names):
            raise ValueError(
                f'components must be "all", or names from {_listed(parts)}; got {components!r}'
            )
    # A pipeline holds several ControlNets in a module that only calls them in turn.
    found = [net for name in names for net in getattr(parts[name], "nets", [parts[name]])]
    return list(dict.fromkeys(hooks.unwrapped(each) for each in found))


def every_model_of(target: Any) -> list[nn.Module]:
    return [target] if isinstance(target, nn.Module) else list(_modules(target).values())


def _modules(pipeline: Any) -> dict[str, nn.Module]:
    # A class exists only once its module is imported, and importing these takes seconds.
    homes = {
        "DiffusionPipeline": sys.modules.get("diffusers.pipelines.pipeline_utils"),
        "ModularPipeline": sys.modules.get("diffusers.modular_pipelines.modular_pipeline"),
    }
    if not any(isinstance(pipeline, getattr(home, name, ())) for name, home in homes.items()):
        raise ValueError(
            f"expected an nn.Module or a diffusers pipeline, got {type(pipeline).__name__}"
        )
    parts = pipeline.components.items()
    return {name: hooks.unwrapped(part) for name, part in parts if isinstance(part, nn.Module)}


def _listed(parts: dict[str, nn.Module]) -> str:
    return ", ".join(sorted(parts)) or "nothing"


def follow_calls(pipeline: Any, broadcast: ContextParallel | None) -> None:
    """Make each call one request. Over `broadcast`, every rank makes the first rank's.

    Python looks `__call__` up on the class, so that is patched. Other pipelines pass through.
    """
    vars(pipeline)[_BROADCAST] = broadcast or vars(pipeline).get(_BROADCAST)
    kind = type(pipeline)
    if not hasattr(original := kind.__call__, _BROADCAST):

        @functools.wraps(original)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _BROADCAST not in vars(self):
                return original(self, *args, **kwargs)
            return _request(self, functools.partial(original, self), args, kwargs)

        vars(call)[_BROADCAST] = True
        patches.patch(kind, "__call__", call)


def restore_calls(pipeline: Any) -> None:
    vars(pipeline).pop(_BROADCAST, None)


def parallel_parts(target: Any) -> list[nn.Module]:
    """With the ControlNets that a pipeline holds in a list."""
    parts = [net for each in every_model_of(target) for net in getattr(each, "nets", [each])]
    return [each for each in map(hooks.unwrapped, parts) if UNDO in vars(each)]


def _request(pipeline: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    parts, cp = parallel_parts(pipeline), vars(pipeline)[_BROADCAST]
    for route in filter(None, map(route_of, parts)):
        if route.guidance:
            route.guidance.begin_request()
    try:
        with request(contexts := contexts_in(parts)):
            if cp in contexts:
                args, kwargs = _from_first(cp, args, kwargs)
            return call(*args, **kwargs)
    except Exception:
        # The ranks may have got to different steps, and a step cache is only reset at the end.
        getattr(pipeline, "maybe_free_model_hooks", lambda: None)()
        raise


def _from_first(cp: ContextParallel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Callbacks stay each rank's own."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    own = {key: each for key, each in given.items() if any(map(messages.is_callback, leaves(each)))}
    data = {key: each for key, each in given.items() if key not in own}
    with Step(cp):
        message = bytearray(messages.dumps(data if cp.rank == 0 else None))
        first = inputs.broadcast(cp, torch.frombuffer(message, dtype=torch.uint8))
        generators.Generators().adopt_first(cp._cp_group)
    given = (messages.loads(freeze(first).content) if cp.rank else data) | own
    args = tuple(given.pop(key) for key in sorted(key for key in given if isinstance(key, int)))
    return args, given
