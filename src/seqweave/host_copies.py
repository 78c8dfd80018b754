"""The host's copies of small device tensors, so that a model's layers share one wait for each.

A copy serves until its tensor changes. torch does not count every change: not a collective's, nor
one through `.data`, nor any to an inference tensor. So a copy serves only within the call of a
model in which it was made, and in backward, unless its reader asks for more.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seqweave import _torch

_CHANGED = "a mask or an index changed in place during a call in inference mode; make a new tensor"


class _Copy(NamedTuple):
    values: Tensor
    call: int
    version: int | None  # None for an inference tensor, which has a snapshot instead
    snapshot: Tensor | None


class _Calls:
    latest = 0
    running = 0


_copies = WeakIdKeyDictionary()  # what owns the memory -> {which of its elements: their copy}


def on_host(tensor: Tensor, across_calls: bool = False) -> Tensor:
    """The tensor's values on the CPU, which the caller must not write to."""
    if tensor.is_cpu or torch.compiler.is_compiling():
        return tensor.to("cpu")
    owner, elements = _place(tensor)
    copy, compact = _copies.get(owner, {}).get(elements), _compact(tensor, tensor)
    if copy is None or not _serves(copy, tensor, across_calls):
        remember(tensor, values := compact.to("cpu").expand(tensor.shape))
        return values
    if copy.snapshot is not None:
        _torch.dispatch.assert_async((compact.flatten() == copy.snapshot).all(), _CHANGED)
    return copy.values.view(compact.shape).expand(tensor.shape)


def remember(tensor: Tensor, values: Tensor) -> Tensor:
    """Note that `values`, on the host, are those of `tensor`, and return `tensor`."""
    if tensor.is_cpu or torch.compiler.is_compiling():
        return tensor
    owner, elements = _place(tensor)
    values, version, snapshot = _compact(values, tensor).flatten(), None, None
    if not tensor.is_inference():
        version = _torch.dispatch.version(tensor)
    elif _Calls.running:
        snapshot = _compact(tensor, tensor).flatten().clone()
    else:
        return tensor
    _copies.setdefault(owner, {})[elements] = _Copy(values, _Calls.latest, version, snapshot)
    return tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """To the device with no wait, which CUDA promises only for a copy from pinned memory."""
    if tensor.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling():
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


@_torch.compiler.never_compiled
def begin_call() -> None:
    if not torch.compiler.is_compiling():
        _Calls.latest += 1
        _Calls.running += 1


@_torch.compiler.never_compiled
def end_call() -> None:
    if not torch.compiler.is_compiling():
        _Calls.running = max(_Calls.running - 1, 0)


def _serves(copy: _Copy, tensor: Tensor, across_calls: bool) -> bool:
    recent = copy.call == _Calls.latest and (_Calls.running > 0 or _torch.autograd.in_backward())
    if copy.version is None:
        return recent
    return (recent or across_calls) and copy.version == _torch.dispatch.version(tensor)


def _place(tensor: Tensor) -> tuple[object, object]:
    """The same for views that differ only by `expand` or `unsqueeze`, as each layer's may."""
    steps = tuple(
        (n, s) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n != 1 and s
    )
    owner = tensor.untyped_storage() if tensor.is_inference() else _torch.dispatch.base_of(tensor)
    return owner, (tensor.dtype, tensor.storage_offset(), steps, tensor.numel() == 0)


def _compact(values: Tensor, like: Tensor) -> Tensor:
    """Without the repeats along the dimensions in which `like` is expanded."""
    return values[tuple(slice(None) if step else slice(1) for step in like.stride())]
