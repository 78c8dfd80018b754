"""Rules for operations that reshape, permute or join tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.recipes import Recipe
from seqweave.sharded.rulebook import Function, decomposition, recipe
from seqweave.sharded.sharding import Part, Sharding
from seqweave.sharded.tensor import Sharded, dry_run, resized, share_storage

RESHAPES = "flatten ravel reshape squeeze unflatten unsqueeze view"


def reshaped(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> tuple[Tensor, bool]:
    """The result in a dry run, and whether one device would copy to make it.

    `view` counts as `reshape`: the strides of a kernel's result may differ from one device's.
    """

    def run(whole: Tensor) -> tuple[Tensor, bool]:
        shaped = function(whole.new_empty(whole.shape), *args, **kwargs)
        result = whole.reshape(shaped.shape) if shaped.dtype == whole.dtype else shaped
        return result, not share_storage(result, whole)

    return dry_run(run, tensor)


@recipe(RESHAPES)
def reshape(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Sharded) or torch.dtype in map(type, (*args, *kwargs.values())):
        return NotImplemented
    whole, copies = reshaped(function, tensor, *args, **kwargs)
    if 0 in whole.shape or (new := tensor.sharding.reshaped(tensor.shape, whole.shape)) is None:
        return NotImplemented
    shape = tuple(resized(whole.shape, new.dim, new.owned))
    if copies:
        return Recipe(new, run=lambda local: _dense_copy(local).view(shape), view=whole)
    return Recipe(new, run=lambda local: local.reshape(shape), view=whole)


@decomposition(RESHAPES, priority=-1)
def reshape_of_copy(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A gathered tensor has no gaps, so it would give a view where one device copies."""
    if not isinstance(tensor, Sharded) or torch.dtype in map(type, (*args, *kwargs.values())):
        return NotImplemented
    whole, copies = reshaped(function, tensor, *args, **kwargs)
    return _dense_copy(tensor).view(whole.shape) if copies else NotImplemented


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@decomposition("reshape_as view_as")
def reshape_as(function: Function, tensor: Tensor, other: Tensor) -> Any:
    return tensor.view(other.shape) if function is Tensor.view_as else tensor.reshape(other.shape)


@decomposition("expand_as")
def expand_as(function: Function, tensor: Tensor, other: Tensor) -> Any:
    return tensor.expand(other.shape)


@recipe("contiguous")
def contiguous(
    function: Function, tensor: Sharded, memory_format: Any = torch.contiguous_format
) -> Any:
    if tensor.is_contiguous(memory_format=memory_format):
        return Recipe(tensor.sharding, run=lambda local: local)
    whole = dry_run(function, tensor, memory_format=memory_format)
    return Recipe(tensor.sharding, run=lambda x: x.clone(memory_format=memory_format), view=whole)


@recipe("T mT moveaxis movedim permute swapaxes swapdims t transpose")
def permute(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    whole = dry_run(function, tensor, *args, **kwargs)

    def marked(whole: Tensor) -> Tensor:
        return function(
            whole.new_empty(resized([1] * whole.ndim, tensor.sharding.dim, 2)), *args, **kwargs
        )

    return Recipe(tensor.sharding.at(dry_run(marked, tensor).shape.index(2)), view=whole)


@recipe("broadcast_to expand")
def expand(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Sharded):
        return NotImplemented
    whole = dry_run(function, tensor, *args, **kwargs)
    new = tensor.sharding.at(tensor.sharding.dim + whole.ndim - tensor.ndim)
    if whole.shape[new.dim] != new.length:
        return NotImplemented
    shape = tuple(resized(whole.shape, new.dim, new.owned))
    return Recipe(new, run=lambda local: local.expand(shape), view=whole)


@recipe("repeat tile")
def repeat(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Sharded) or any(isinstance(each, Tensor) for each in args):
        return NotImplemented
    shape = dry_run(function, tensor, *args, **kwargs).shape
    old = tensor.sharding.at(tensor.sharding.dim + len(shape) - tensor.ndim)
    return Recipe(old.over(*old.owners.parts * int(shape[old.dim] // old.length)))


@recipe("cat concat concatenate")
def cat(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Along the tokens, whole parts are shared out evenly and the runs are joined."""
    lead = _lead(tensors)
    sharding = lead.sharding
    if dim not in (sharding.dim, sharding.dim - lead.ndim):
        if not _alike([each for each in tensors if each.shape != (0,)], lead):
            return NotImplemented
        return Recipe(sharding, lambda each: sharding if each.ndim == lead.ndim else None)
    if any(each.ndim != lead.ndim and each.shape != (0,) for each in tensors):
        return NotImplemented

    def part(tensor: Tensor) -> Sharding | None:
        if tensor.ndim != lead.ndim:  # torch skips an empty vector, as a new K/V cache is
            return None
        own = tensor.sharding if isinstance(tensor, Sharded) else None
        if own and own.owners.ranks is sharding.owners.ranks and own.dim == sharding.dim:
            return own
        return sharding.over(tensor.shape[dim])

    parts: list[Part] = []
    for own in map(part, tensors):
        parts += own.owners.parts if own is not None and own.length != 0 else ()
    return Recipe(
        sharding if len(parts) == len(sharding.owners.parts) else sharding.over(*parts), part
    )


@recipe("stack")
def stack(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = _lead(tensors)
    old = lead.sharding
    if not _alike(tensors, lead):
        return NotImplemented
    return Recipe(
        old.at(old.dim + 1 if dim % (lead.ndim + 1) <= old.dim else old.dim), lambda _: old
    )


def _lead(tensors: Sequence[Tensor]) -> Sharded:
    return next(each for each in tensors if isinstance(each, Sharded))


def _alike(tensors: Sequence[Tensor], lead: Sharded) -> bool:
    """Whether all have the lead's tokens."""
    dim, length = lead.sharding.dim, lead.sharding.length
    return all(each.ndim == lead.ndim and each.shape[dim] == length for each in tensors)
