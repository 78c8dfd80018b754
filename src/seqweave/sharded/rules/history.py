"""Rules for autograd's own calls, which show a shard's gradient as a sharded tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.redistribute import full_tensors, local_part
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, to_local


@decomposition("requires_grad= requires_grad_ retain_grad detach_")
def on_shard(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    return None if function(tensor.local, *args, **kwargs) is None else tensor


@decomposition("grad")
def get_gradient(function: Function, tensor: Sharded) -> Any:
    return _as_sharded(tensor.local.grad, tensor)


@decomposition("grad=")
def set_gradient(function: Function, tensor: Tensor, gradient: Tensor | None) -> None:
    to_local(tensor).grad = _like(gradient, tensor)


@decomposition("register_hook")
def register_hook(function: Function, tensor: Sharded, hook: Function) -> Any:
    sharding: Sharding = tensor.sharding  # the tensor itself would keep its graph alive

    def on_gradient(rows: Tensor | None) -> Tensor | None:
        given = None if rows is None else from_local(rows, sharding)
        result = hook(given)
        return _part(given if result is None else result, sharding)

    return tensor.local.register_hook(on_gradient)


@decomposition("backward")
def backward(function: Function, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    torch.autograd.backward(tensor, gradient, **options)


@decomposition("autograd.backward")
def backward_from(
    function: Function, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any
) -> None:
    inputs = None if inputs is None else [to_local(each) for each in _listed(inputs)]
    function(*_roots(tensors, grad_tensors), inputs=inputs, **options)


@decomposition("autograd.grad")
def grad(
    function: Function, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any
) -> Any:
    if options.get("is_grads_batched"):
        raise ValueError("a sharded tensor takes no is_grads_batched; call autograd.grad for each")
    roots, gradients = _roots(outputs, grad_outputs)
    found = function(roots, [to_local(each) for each in _listed(inputs)], gradients, **options)
    return tuple(map(_as_sharded, found, _listed(inputs)))


def _roots(tensors: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    tensors = _listed(tensors)
    gradients = [None] * len(tensors) if gradients is None else _listed(gradients)
    own = []
    for tensor, gradient in zip(tensors, gradients, strict=True):
        if isinstance(tensor, Sharded) and gradient is None:
            if tensor.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            gradient = torch.ones_like(tensor)
        own.append(_like(gradient, tensor))
    return [to_local(each) for each in tensors], own


def _listed(values: Any) -> Sequence[Any]:
    return [values] if isinstance(values, Tensor) else list(values)


def _as_sharded(rows: Tensor | None, tensor: Any) -> Tensor | None:
    is_shard = rows is not None and isinstance(tensor, Sharded)
    return from_local(rows, tensor.sharding) if is_shard else rows  # type: ignore[arg-type]


def _like(gradient: Tensor | None, tensor: Any) -> Tensor | None:
    """The part of a gradient that goes with the tensor's data."""
    return (
        _part(gradient, tensor.sharding) if isinstance(tensor, Sharded) else full_tensors(gradient)
    )


def _part(gradient: Tensor | None, sharding: Sharding) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.ndim <= sharding.dim or gradient.shape[sharding.dim] != sharding.length:
        raise RuntimeError(f"a gradient of shape {list(gradient.shape)} does not fit its tensor")
    return local_part(gradient if type(gradient) is Sharded else full_tensors(gradient), sharding)
