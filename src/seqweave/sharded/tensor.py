"""A tensor that has the whole shape, and holds one rank's tokens.

It has no storage. The shard, with all the autograd history, is its attribute `local`, so backward
runs on plain tensors. `dispatch` gives it its behaviour.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.nested import replace
from seqweave.sharded.sharding import Sharding

_META, _STRIDED = torch.device("meta"), torch.strided
_make = _torch.dispatch.make_wrapper


class Wrapper(Tensor):
    """A tensor that stands for another, and has no storage.

    To C++ it is a meta tensor, so that code which gets past the rules cannot read it.
    """

    def unwrapped(self) -> Tensor:
        """What it stands for, which may be another wrapper."""
        raise NotImplementedError

    def like(self) -> Tensor:
        """A tensor with its dtype and device, for which no rank needs another."""
        raise NotImplementedError

    def first_look(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation for which it must not be unwrapped, or `NotImplemented`."""
        return NotImplemented


class Spec:
    """How a tensor is sharded, and how one device would lay it out in memory.

    One device's strides decide where it would copy and where it would view. A shard's own can
    mislead: `x[:, :-1]` has gaps, but only the last rank's shard shows them.
    """

    __slots__ = "offset", "shape", "sharding", "strides"

    def __init__(
        self, sharding: Sharding, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> None:
        self.sharding, self.shape = sharding, torch.Size(shape)
        self.strides, self.offset = tuple(strides), offset


class Sharded(Wrapper):
    __slots__ = "local", "spec"
    local: Tensor
    spec: Spec

    # Models ask these all the time, so they skip the dispatcher.
    sharding: Sharding = property(attrgetter("spec.sharding"))  # type: ignore[assignment]
    shape = property(attrgetter("spec.shape"))
    ndim = property(attrgetter("local.ndim"))
    dtype = property(attrgetter("local.dtype"))
    device = property(attrgetter("local.device"))

    def size(self, dim: int | None = None) -> Any:
        return self.spec.shape if dim is None else self.spec.shape[dim]

    def dim(self) -> int:
        return self.local.ndim

    def like(self) -> Tensor:
        return self.local


def spec_of(
    sharding: Sharding, shape: Sequence[int], strides: Sequence[int], offset: Any = 0
) -> Spec:
    """The same object each time, so that it can be part of an operation's signature."""
    if sharding.owners.ranks.in_graph:
        return Spec(sharding, shape, strides, offset)
    key = tuple(shape), tuple(strides), offset
    if (spec := sharding.specs.get(key)) is None:
        spec = sharding.specs[key] = Spec(sharding, *key)
    return spec


def wrap(local: Tensor, spec: Spec) -> Sharded:
    # With no offset or memory format. Keywords would take a fifth longer.
    tensor: Any = _make(Sharded, spec.shape, spec.strides, None, None, local.dtype, _STRIDED, _META)
    tensor.local, tensor.spec = local, spec
    return tensor


def from_local(local: Tensor, sharding: Sharding, order: Sequence[int] | None = None) -> Tensor:
    """A new tensor, of which `local` is this rank's shard. A sequence of no tokens stays plain.

    `order` lists the dimensions from the outermost in memory. By default it is the shard's, unless
    some rank has too few tokens to tell.
    """
    if sharding.length == 0:
        return local
    if order is None:
        plain = sharding.owners.is_thin or local.is_contiguous()
        order = range(local.ndim) if plain else memory_order(local)
    shape = resized(local.shape, sharding.dim, sharding.length)
    if not is_dense(local, order):  # so that each view of the whole is a view of the shard too
        local = unpermuted(local.permute(*order).contiguous(), order)
    return wrap(local, spec_of(sharding, shape, _dense_strides(shape, order)))


def view_of(local: Tensor, sharding: Sharding, whole: Tensor) -> Tensor:
    """A view of a sharded tensor. `whole` is the same view in a dry run."""
    if sharding.length == 0:
        return local
    return wrap(local, spec_of(sharding, whole.shape, whole.stride(), whole.storage_offset()))


def to_local(tensor: Any) -> Any:
    """A sharded tensor's shard. Anything else stays as it is."""
    return tensor.local if type(tensor) is Sharded else tensor


def data_of(tensor: Any) -> Any:
    """The tensor that has the memory. A guidance branch's shard is itself sharded."""
    while type(tensor) is Sharded:
        tensor = tensor.local
    return tensor


def is_outer(tensor: Any) -> bool:
    return type(tensor) is Sharded and tensor.sharding.owners.ranks.is_outer


class Inner(Wrapper):
    """A tensor that is sharded within a guidance branch, and so is whole to the outer rules."""

    value: Sharded

    def __new__(cls, value: Sharded) -> Inner:
        self: Any = _make(cls, value.shape, value.spec.strides, dtype=value.dtype, device=_META)
        self.value = value
        return self

    def unwrapped(self) -> Tensor:
        return self.value

    def like(self) -> Tensor:
        return self.value.local


def dry_run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call it on whole tensors with no data, so that torch finds the shapes, strides or error."""
    with _torch.dispatch.without_dispatch_modes() if _hides() else contextlib.nullcontext():
        args, kwargs = replace((args, kwargs), Sharded, empty_whole)
        return function(*args, **kwargs)


def _hides() -> bool:
    """A graph's symbolic sizes need its modes. A checkpoint's must not see a dry run."""
    return _torch.dispatch.is_observed() and not torch.compiler.is_compiling()


def empty_whole(tensor: Sharded, device: torch.device = _META) -> Tensor:
    """Laid out as on one device."""
    spec = tensor.spec
    reach = sum([(n - 1) * step for n, step in zip(spec.shape, spec.strides, strict=True)])
    memory = torch.empty(
        spec.offset + torch.sym_max(reach + 1, 0), dtype=tensor.dtype, device=device
    )
    return memory.as_strided(spec.shape, spec.strides, spec.offset)


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory. One of size 1, or expanded, keeps its place."""
    shape, strides = tensor.shape, tensor.stride()
    moving = [dim for dim in range(len(shape)) if shape[dim] != 1 and strides[dim] != 0]
    ordered = iter(sorted(moving, key=lambda dim: -strides[dim]))
    return [next(ordered) if dim in moving else dim for dim in range(len(shape))]


def unpermuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Undo `permute(order)`."""
    return tensor.permute([order.index(dim) for dim in range(len(order))])


def is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    if isinstance(order, range) or not tensor.numel():
        return tensor.is_contiguous()
    found = zip(tensor.shape, tensor.stride(), _dense_strides(tensor.shape, order), strict=True)
    return all(size == 1 or step == wanted for size, step, wanted in found)


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return strides


def resized(shape: Sequence[int], dim: int, size: int) -> torch.Size:
    sizes = list(shape)
    sizes[dim] = size
    return torch.Size(sizes)


def share_storage(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()
