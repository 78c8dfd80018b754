"""Copies on the host of a call's small tensors, so that it waits for each of them only once."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seqweave._torch.dispatch import version
from seqweave.sharded.redistribute import full_tensors
from seqweave.sharded.tensor import Wrapper

_copies = WeakIdKeyDictionary()  # tensor -> (its version, its copy)


def on_host(tensor: Tensor) -> Tensor:
    """The tensor's values on the CPU."""
    if torch.compiler.is_compiling():
        return tensor.to("cpu")
    if isinstance(tensor, Wrapper):
        tensor = full_tensors(tensor)
    seen, copy = _copies.get(tensor, (None, None))
    if copy is None or seen != _changes(tensor):
        copy = tensor.to("cpu", copy=True)
        remember(tensor, copy)
    return copy


def remember(tensor: Tensor, copy: Tensor) -> Tensor:
    """Note that `copy` has the values of `tensor`, and return `tensor`."""
    if not torch.compiler.is_compiling():
        _copies[tensor] = _changes(tensor), copy
    return tensor


def forget() -> None:
    """Between calls, since inference tensors do not count their changes."""
    if not torch.compiler.is_compiling():
        _copies.clear()


def _changes(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version(tensor)
