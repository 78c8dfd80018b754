"""Which parts of a diffusers pipeline to shard, and how its ranks get the same call."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import hooks
from seqweave.context import ContextParallel
from seqweave.integrations.diffusers import spatial
from seqweave.models import generators, inputs
from seqweave.models.steps import Step
from seqweave.nested import leaves

_DENOISERS = "transformer", "unet", "controlnet"  # parts of their names
_ORIGINAL = "_seqweave_class"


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


def broadcast_calls(pipeline: Any, cp: ContextParallel) -> None:
    """Give every rank the first rank's call, or each would step its own latents.

    Python looks `__call__` up on the class, so the pipeline gets a subclass of the same name.
    """
    restore_calls(pipeline)
    kind = type(pipeline)

    @functools.wraps(kind.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        own = {key: each for key, each in given.items() if not all(map(_is_data, leaves(each)))}
        with Step(cp):
            given = {**_from_first(cp, {key: given[key] for key in given if key not in own}), **own}
            generators.Generators(leaves(own)).adopt_first(cp._cp_group)
        args = tuple(given.pop(key) for key in sorted(key for key in given if isinstance(key, int)))
        return kind.__call__(self, *args, **given)

    members = {"__call__": call, "__module__": kind.__module__, _ORIGINAL: kind}
    pipeline.__class__ = type(kind.__name__, (kind,), members)


def restore_calls(pipeline: Any) -> None:
    if kind := vars(type(pipeline)).get(_ORIGINAL):
        pipeline.__class__ = kind


def _is_data(value: Any) -> bool:
    """Callbacks and generators stay each rank's own. Arrays and pictures have this interface."""
    plain = value is None or isinstance(value, (Tensor, str, int, float))
    return plain or hasattr(type(value), "__array_interface__")


def _from_first(cp: ContextParallel, value: Any) -> Any:
    packed = io.BytesIO()
    torch.save(value if cp.rank == 0 else None, packed)
    first = inputs.broadcast(cp, torch.frombuffer(packed.getbuffer(), dtype=torch.uint8))
    if cp.rank == 0:
        return value

    def on_own_device(storage: Any, location: str) -> Any:
        return torch.serialization.default_restore_location(storage, location.partition(":")[0])

    return torch.load(io.BytesIO(first.numpy()), on_own_device, weights_only=False)
