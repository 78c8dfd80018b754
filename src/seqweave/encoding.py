"""How layouts and masks cross the custom op: a spec, which names kinds, and tensors of values.

`torch.compile` specialises on the spec alone, so new lengths and boundaries cause no recompile.
"""

import ctypes
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Frozen(NamedTuple):
    """A hashable copy of a host tensor."""

    shape: tuple[int, ...]
    content: bytes

    def integers(self) -> list[int]:
        return memoryview(self.content).cast("q").tolist()


def freeze(tensor: Tensor) -> Frozen:
    tensor = tensor.contiguous()
    return Frozen(tuple(tensor.shape), ctypes.string_at(tensor.data_ptr(), tensor.nbytes))


def integers(values: Sequence[int]) -> Tensor:
    """As int64 on the host. A `SymInt` among them stays symbolic."""
    if any(isinstance(each, torch.SymInt) for each in values):  # `torch.tensor` may specialise it
        return torch.stack([torch.full((), n, dtype=torch.int64, device="cpu") for n in values])
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def handle_of(target: object) -> Tensor:
    """A tensor that stands for a Python object, and keeps it alive until the last backward."""
    number = secrets.randbits(63)  # so that a copy in another process names nothing else there
    _targets[number] = target
    with torch.inference_mode(False):
        handle = integers([number])
    handle.target = target  # type: ignore[attr-defined]
    return handle


def target_of(handle: Tensor) -> Any:
    return handle.target if hasattr(handle, "target") else _targets[int(handle)]
