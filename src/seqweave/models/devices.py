"""Move what `.to("cuda")` put on the first device, before this rank had selected its own."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.nested import find, map_leaves, replace
from seqweave.sharded.aliases import counting_versions

Copy = tuple[Tensor, Tensor, int]  # an input, its copy, and the copy's version

_MOVED = "_seqweave_moved"  # on a module: the first device, and this rank's
_HOOKS = "_hf_hook", "_diffusers_hook"  # accelerate's and diffusers', which move weights in calls
_OWN_FIELDS = frozenset(vars(nn.Module()))
_seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def move_to_own(
    cp: ContextParallel, modules: Sequence[nn.Module], sharded: Sequence[nn.Module]
) -> None:
    """All ranks call this together. If any has put weights on a third device, none moves."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        return
    if all(each in _seen for each in sharded):
        return  # one rank may enable a model again by itself
    first = torch.device(accelerator.type, 0)
    own = torch.device(accelerator.type, torch.accelerator.current_device_index())
    used = [_devices_of(module, own) for module in modules]
    placed = any(each.type == own.type for each in set().union(*used) - {first, own})
    operation = {"operation": "moving the weights to each rank's device"}
    anywhere = any(flag for flag, _ in cp._cp_group.agree(operation, None, (int(placed), 0)))
    error = None
    try:
        for module, devices in zip(modules, used, strict=True):
            if first in devices and own != first and not anywhere:
                _move(module, first, own)
    except (ValueError, RuntimeError, NotImplementedError) as cause:
        error = ValueError(
            "create seqweave.ContextParallel() first, and then load, move or offload the model: "
            f"{type(module).__name__} is on {first} and cannot move to {own}, as {cause}"
        )
    cp._cp_group.agree(operation, error)
    _seen.update(sharded)


@_torch.compiler.never_compiled
def inputs_follow(model: nn.Module, inputs: Any) -> tuple[Any, list[Copy]]:
    """If the model was moved, so are the inputs that were made beside it."""
    if (devices := getattr(model, _MOVED, None)) is None:
        return inputs, []
    copies: list[Copy] = []

    def follow(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or tensor.device != devices[0]:
            return tensor
        if torch.compiler.is_dynamo_compiling():
            return tensor.to(devices[1])
        if known := [copy for original, copy, _ in copies if original is tensor]:
            return known[0]
        with counting_versions():
            copy = tensor.to(devices[1])
        copies.append((tensor, copy, _torch.dispatch.version(copy)))
        return copy

    return map_leaves(inputs, follow, fields=True), copies


@_torch.compiler.never_compiled
def write_back(copies: list[Copy]) -> None:
    """The model may have changed an input in place."""
    for original, copy, version in copies:
        if _torch.dispatch.version(copy) != version:
            original.copy_(copy)


def _move(module: nn.Module, first: torch.device, own: torch.device) -> None:
    if first in _hooks_devices(module, own):
        raise ValueError("its offloading hooks are bound to that device")
    weights = {each.device for each in (*module.parameters(), *module.buffers())}
    if first in weights:
        if weights - {first, own}:
            raise ValueError("only a part of it is there")
        module.to(own)  # with the refusals of its library, as for some quantised weights
    for part in module.modules():
        vars(part).update(replace(_attributes(part), Tensor, partial(_moved, first, own)))
        vars(part)[_MOVED] = first, own
    if first in _devices_of(module, own):
        raise ValueError("it ignores .to()")
    getattr(torch.get_device_module(own), "empty_cache", lambda: None)()  # room for the first rank


def _moved(first: torch.device, own: torch.device, tensor: Tensor) -> Tensor:
    return tensor.to(own) if tensor.device == first else tensor


def _attributes(module: nn.Module) -> dict[str, Any]:
    """`Module.to` misses the tensors among these."""
    return {name: each for name, each in vars(module).items() if name not in _OWN_FIELDS}


def _devices_of(module: nn.Module, own: torch.device) -> set[torch.device]:
    others = find([_attributes(part) for part in module.modules()], Tensor)
    tensors = *module.parameters(), *module.buffers(), *others
    return {*(each.device for each in tensors), *_hooks_devices(module, own)}


def _hooks_devices(module: nn.Module, own: torch.device) -> Iterator[torch.device]:
    pending = [vars(part).get(name) for part in module.modules() for name in _HOOKS]
    while pending:
        hook = pending.pop()
        inner = getattr(hook, "hooks", ())
        pending += inner.values() if isinstance(inner, dict) else inner
        group = getattr(hook, "group", None)
        for device in (
            getattr(hook, "execution_device", None),
            getattr(group, "onload_device", None),
        ):
            if device is not None:
                yield (
                    torch.device(own.type, device) if type(device) is int else torch.device(device)
                )
