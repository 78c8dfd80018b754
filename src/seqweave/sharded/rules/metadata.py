"""Rules for questions about a tensor, and for autograd's bookkeeping."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from seqweave.sharded.rulebook import Function
from seqweave.sharded.strides import in_memory, whole_strides
from seqweave.sharded.tensor import Sharded, mark, name_of, on_plain_shards, whole_shape


class NeedsMemoryError(ValueError):
    """Code asked for a sharded tensor's memory. The module that holds that code may try again."""


def of_shard(function: Function, *args: Any, **kwargs: Any) -> Any:
    """The shard's answer is the whole's."""
    return function(*args, **kwargs)


def new_tensor(function: Function, like: Sharded, data: Any, **options: Any) -> Any:
    return NotImplemented if isinstance(data, Sharded) else function(like, data, **options)


def unlike(function: Function, tensor: Tensor, other: Any) -> Any:
    """Hosts compare tensors with markers, such as None or a string."""
    marker = other is None or isinstance(other, str)
    return name_of(function) != "__eq__" if marker else NotImplemented


def shape(function: Function, tensor: Sharded, dim: int | None = None) -> Any:
    sizes = list(tensor.shape)
    sizes[tensor.sharding.dim] = tensor.sharding.length
    return torch.Size(sizes) if dim is None else sizes[dim]


def stride(function: Function, tensor: Sharded, dim: int | None = None) -> Any:
    return whole_strides(tensor) if dim is None else whole_strides(tensor)[dim]


def is_contiguous(function: Function, tensor: Sharded, **options: Any) -> bool:
    return function(in_memory(tensor), **options)


def repeats_last(tensor: Tensor) -> bool:
    """Whether it was expanded along its last dimension. An empty shard's strides cannot tell."""
    unsure = isinstance(tensor, Sharded) and 0 in tensor.sharding.layout.sizes
    return not unsure and tensor.stride(-1) == 0


def as_strided(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    """The gathered tensor is contiguous, so strides mean the same only if the whole was too."""
    return NotImplemented if is_contiguous(Tensor.is_contiguous, tensor) else refuse(function)


def memory(function: Function, tensor: Tensor) -> NoReturn:
    raise NeedsMemoryError(
        f"{name_of(function)} needs a tensor's own memory or history, and a sharded tensor has "
        "only a part; wrap the code that asks in seqweave.token_wise if it treats each token "
        "alone, and otherwise in an autograd.Function or torch.library.custom_op"
    )


def refuse(function: Function, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"{name_of(function)} needs a tensor's own memory or history, and a sharded tensor has "
        "only a part; use whole tensors there, or pass plan="
    )


def describe(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> str:
    """Without a gather, since often only one rank prints."""
    shape, sharding = list(whole_shape(tensor)), tensor.sharding
    return f"Sharded({shape}, {tensor.dtype}, dim={sharding.dim}, {sharding.layout})"


def deep_copy(function: Function, tensor: Sharded, memo: dict[int, Any]) -> Any:
    return mark(tensor.detach().clone().requires_grad_(tensor.requires_grad), tensor.sharding)


def backward(function: Function, *args: Any, **kwargs: Any) -> Any:
    """A reentrant checkpoint starts a backward pass from shards, with the shards' gradients."""
    given = args[0], kwargs.get("grad_tensors", kwargs.get("gradient"))
    tensors, gradients = ([each] if isinstance(each, Tensor) else each for each in given)
    if not isinstance(tensors, (list, tuple)) or not isinstance(gradients, (list, tuple)):
        return NotImplemented
    for tensor, gradient in zip(tensors, gradients, strict=True):
        if type(gradient) is not Tensor or gradient.shape != tensor.shape:
            return NotImplemented
    with torch.enable_grad():  # or the plain shards would have no history
        return on_plain_shards(function)(*args, **kwargs)
