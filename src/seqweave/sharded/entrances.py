"""The markers at which a model's tensors become sharded, and whole again."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.call import current
from seqweave.layouts.layout import Layout
from seqweave.markers import marker
from seqweave.sharded import aliases, gradients, runs
from seqweave.sharded.deferred import Deferred, Origin
from seqweave.sharded.graph_pass import ranks_named
from seqweave.sharded.lazy import Lazy
from seqweave.sharded.redistribute import full_tensor, shard
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, Wrapper, is_outer, wrap

_UNEVEN = 1.25  # times an even share, from which a gather is worth its cost


def _same_shape(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.view_as(tensor)


def encoded(layout: Layout | int) -> Any:
    """A layout, or a length that is split evenly, as a marker takes it."""
    if isinstance(layout, Layout) and torch.compiler.is_dynamo_compiling():
        return layout.length, layout.sizes, layout.spec, layout.data
    return layout


def sharding_of(ranks: str, layout: Any, dim: int) -> Sharding:
    if isinstance(layout, (tuple, list)):
        layout = Layout(layout[0], tuple(layout[1]), layout[2], tuple(layout[3]))
    return ranks_named(ranks).owners(layout).at(dim)


@marker(_same_shape)
def enter(tensor: Tensor, ranks: str, layout: Any, dim: int, rebalance: bool = False) -> Tensor:
    """A sharded tensor that stands for this one, writes and all."""
    if torch.compiler.is_dynamo_compiling():  # which reads a marker only if there is no graph pass
        raise ValueError("this version of torch has moved what seqweave needs to compile a model")
    if isinstance(tensor, (Lazy, Deferred)) or _torch.distributed.is_dtensor(tensor):
        return tensor
    if is_outer(tensor) and tensor.sharding.owners.ranks is not ranks_named(ranks):  # type: ignore[attr-defined]
        assert isinstance(tensor, Sharded)
        if dim == tensor.sharding.dim:
            return tensor
        return wrap(enter(tensor.local, ranks, layout, dim, rebalance), tensor.spec)
    if isinstance(tensor, Sharded) and not (rebalance and _is_lopsided(tensor, dim)):
        return tensor
    source = tensor.unwrapped() if isinstance(tensor, aliases.Gathered) else tensor
    aliases.pull(source)
    sharding = sharding_of(ranks, layout, dim)
    copy = shard(full_tensor(source) if isinstance(source, Sharded) else source, sharding)
    aliases.link(aliases.Link(source, copy, weak=not aliases.links_of(source)), copy)
    if not (owner := sharding.owners.ranks).in_graph:
        owner.longest = max(owner.longest, sharding.length)
    return copy


@marker(_same_shape)
def enter_tokens(tensor: Tensor, ranks: str, dim: int, batch_dim: int | None) -> Tensor:
    """`enter`, for a model that no adapter knows: by samples, or in the layout for its mask."""
    if torch.compiler.is_dynamo_compiling():
        return enter(tensor, ranks, 0, dim)
    cp, call = ranks_named(ranks).cp, current.cell.value
    by_samples = call.splits_samples and not isinstance(tensor, Sharded)
    if by_samples and batch_dim is not None and tensor.size(batch_dim) % cp.size == 0:
        return enter(tensor, ranks, tensor.size(batch_dim), batch_dim)
    length = tensor.size(dim)
    balances = call.is_causal and length >= 2 * cp.size
    return enter(tensor, ranks, _zigzag(length, cp.size) if balances else length, dim, True)


@runs.cached_when_eager
def _zigzag(length: int, ranks: int) -> Layout:
    return Layout.zigzag(length, ranks)


def _is_lopsided(tensor: Sharded, dim: int) -> bool:
    """A reshape may have left few ranks with all the tokens, as when each holds a frame."""
    owners = tensor.sharding.owners
    if owners.ranks.in_graph or owners.is_as_hinted():
        return False
    even = math.ceil(tensor.size(dim) / owners.cp.size) / tensor.size(dim)
    return max(owners.counts) / owners.length >= _UNEVEN * even


@marker(_same_shape)
def leave(tensor: Tensor, ranks: str, keep_shards: bool = False) -> Tensor:
    """An ordinary tensor. The ranks' losses may differ, so backward takes their mean."""
    if isinstance(tensor, Deferred) and tensor.origin.is_head:
        return tensor
    while isinstance(tensor, Wrapper) and not isinstance(tensor, Sharded):
        tensor = tensor.unwrapped()
    aliases.pull(tensor)
    if keep_shards or getattr(tensor, "is_model_output", False):
        return tensor
    if isinstance(tensor, Sharded):
        tensor = full_tensor(tensor, average=True)
    elif tensor.grad_fn is not None:
        tensor = gradients.averaged(tensor, ranks_named(ranks).cp)
    if tensor.grad_fn is not None:
        tensor.is_model_output = True  # type: ignore[attr-defined]
    return tensor


@marker(_same_shape)
def gathered(tensor: Tensor) -> Tensor:
    """For the rest of the model, with no report."""
    aliases.pull(tensor)
    return full_tensor(tensor) if isinstance(tensor, Sharded) else tensor


@marker(_same_shape)
def defer(tensor: Tensor, is_head: bool, saves_memory: bool) -> Tensor:
    """Token-wise operations on the result are only noted."""
    if not isinstance(tensor, Sharded) or tensor.sharding.dim == tensor.ndim - 1:
        return tensor
    return Deferred.of(tensor, Origin(tensor.size(-1), is_head, saves_memory=saves_memory))


@marker(_same_shape)
def computed(tensor: Tensor) -> Tensor:
    return tensor.unwrapped() if isinstance(tensor, Deferred) else tensor
