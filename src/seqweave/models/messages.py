"""Python values on their way from one rank to others, each of which has its own device."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.sharded.tensor import Wrapper


def is_callback(value: Any) -> bool:
    """Or a streamer. A model or a tokenizer can be called too, but is data."""
    if isinstance(value, (nn.Module, type)) or hasattr(type(value), "__len__"):
        return False
    return callable(value) or (hasattr(type(value), "put") and hasattr(type(value), "end"))


def dumps(value: Any, name_of: Callable[[Any], Any] = lambda _: None) -> bytes:
    """`name_of` gives a name for each object that the receiver has already, and else None."""

    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(name_of)
        reducer_override = staticmethod(_on_own_device)

    try:
        Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"a value cannot be sent to the other ranks: {error}. Set up what needs a local "
            "function, such as a hook or a step cache, on all ranks beforehand"
        ) from error
    return stream.getvalue()


def loads(message: bytes, named: Callable[[Any], Any] = lambda _: None) -> Any:
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(named)

    return Unpickler(io.BytesIO(message)).load()


def _on_own_device(value: Any) -> Any:
    if isinstance(value, Wrapper):
        raise ValueError("a sharded tensor, such as a model's cache, cannot be sent to other ranks")
    if isinstance(value, torch.Generator):
        return _generator, (value.device.type, value.get_state())
    if isinstance(value, torch.device) and value.index is not None:
        return torch.device, (value.type,)
    if type(value) is Tensor and (value.grad_fn or not (value.is_cpu or value.is_meta)):
        return _tensor, (value.detach().cpu(), value.device.type, value.requires_grad)
    return NotImplemented


def _generator(device: str, state: Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)


def _tensor(values: Tensor, device: str, requires_grad: bool) -> Tensor:
    return values.to(device).requires_grad_(requires_grad)
