"""Tensor parallelism: a DTensor of which each context rank holds only its own tokens.

`DTensor.from_local` of a sharded tensor gives a `Distributed`, and its `to_local` a sharded tensor
again. In between, the recipes run on a real DTensor of this rank's tokens.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqweave import _torch
from seqweave.call import report_gather
from seqweave.nested import find, replace
from seqweave.sharded.dispatch import try_rules
from seqweave.sharded.other_groups import holds_same_tokens, overlaps, refuse_own_ranks
from seqweave.sharded.redistribute import full_tensor, name_of
from seqweave.sharded.rulebook import RULES, Function, Kind, decomposition, writes_first
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, Wrapper, from_local, resized


class Distributed(Wrapper):
    sharded: Sharded  # whose shard is a DTensor

    def __new__(cls, sharded: Sharded) -> Distributed:
        self: Any = _torch.dispatch.make_wrapper(
            cls, sharded.shape, sharded.spec.strides, dtype=sharded.dtype, device="meta"
        )
        self.sharded = sharded
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Plans ask `isinstance(x, DTensor)` to learn whether a tensor is distributed already."""
        return sys.modules["torch.distributed.tensor"].DTensor

    def like(self) -> Any:
        return self.sharded.local

    @property
    def device_mesh(self) -> Any:
        return self.like().device_mesh

    @property
    def placements(self) -> Any:
        return self.like().placements

    def redistribute(self, *args: Any, **options: Any) -> Tensor:
        # Unfinished, its result would be one more subclass under ours. Only a stream waits.
        own = self.like().redistribute(*args, **{**options, "async_op": False})
        return _wrapped(from_local(own, self.sharded.sharding))

    def to_local(self, **options: Any) -> Tensor:
        sharding = self.sharded.sharding
        chunks = _chunks(self.device_mesh, self.placements, sharding.dim)
        if chunks > 1:  # sequence parallelism: each chunk must be split as every other is
            whole = self.shape
            folded = (*whole[: sharding.dim], chunks, sharding.length // chunks)
            found = None
            if sharding.length % chunks == 0:
                found = sharding.reshaped(whole, (*folded, *whole[sharding.dim + 1 :]))
            if found is None or found.dim != sharding.dim + 1:
                return self._gathered().to_local(**options)
            sharding = found.at(sharding.dim)
        return from_local(self.like().to_local(**options), sharding)

    def full_tensor(self, **options: Any) -> Tensor:
        return from_local(self.like().full_tensor(**options), self.sharded.sharding)

    def unwrapped(self) -> Tensor:
        report_gather("a DTensor")
        return self._gathered()

    def _gathered(self) -> Any:
        mesh, wanted, sharding = self.device_mesh, self.placements, self.sharded.sharding
        replicate = sys.modules["torch.distributed.tensor"].Replicate()
        uncut = [replicate if each.is_shard(sharding.dim) else each for each in wanted]
        own = self.like().redistribute(mesh, uncut).to_local()
        whole = full_tensor(from_local(own, sharding)).contiguous()  # type: ignore[arg-type]
        like = torch.empty(self.shape, device="meta")
        whole = self.like().from_local(whole, mesh, uncut, shape=like.shape, stride=like.stride())
        return whole.redistribute(mesh, wanted)

    def first_look(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if function is Tensor.register_hook:  # as FSDP does, which does not read the gradient
            return self.like().register_hook(lambda rows: _hooked(args[1], rows, self.sharded))
        if all(type(each) in (Distributed, Sharded) for each in find((args, kwargs), Wrapper)):
            given, named = replace((args, kwargs), Distributed, lambda each: each.sharded)
            if function is Tensor.type_as:
                function, given = Tensor.to, (given[0], given[1].dtype)
            recipes = [each for each in RULES.get(function, ()) if each.kind is Kind.RECIPE]
            if find(given, Sharded) and (
                (result := try_rules(recipes, function, given, named)) is not NotImplemented
            ):
                return replace(result, Sharded, _wrapped)
        if writes_first(function, kwargs) and type(args[0]) is Distributed:
            raise ValueError(
                f"{name_of(function)} changes a DTensor of sharded tokens in place; call "
                "to_local() first, or use the form that returns a new tensor"
            )
        return NotImplemented


def _wrapped(tensor: Any) -> Tensor:
    nests = isinstance(tensor, Sharded) and _torch.distributed.is_dtensor(tensor.local)
    return Distributed(tensor) if nests else tensor


def _hooked(hook: Function, rows: Tensor, like: Sharded) -> Tensor | None:
    result = hook(_wrapped(from_local(rows, like.sharding)))
    if result is not None and type(result) is not Distributed:
        raise ValueError("a hook on a DTensor of sharded tokens must keep those tokens sharded")
    return None if result is None else result.like()


def _chunks(mesh: Any, placements: Sequence[Any], dim: int) -> int:
    """Into how many the mesh cuts that dimension."""
    return math.prod([mesh.size(at) for at, each in enumerate(placements) if each.is_shard(dim)])


@decomposition("torch:_FromTorchTensor")
def distribute(
    apply: Function,
    tensor: Sharded,
    mesh: Any,
    placements: Sequence[Any],
    run_check: bool,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    *rest: Any,
) -> Any:
    sharding: Sharding = tensor.sharding
    if overlaps(_torch.distributed.ranks_of_mesh(mesh), sharding.cp):
        refuse_own_ranks()
    if not all([holds_same_tokens(mesh.get_group(at), sharding) for at in range(mesh.ndim)]):  # noqa: C419
        return NotImplemented
    if (chunks := _chunks(mesh, placements, sharding.dim)) > 1:
        sharding = sharding.over(*sharding.owners.parts * chunks)
    own = tensor.local
    if shape is not None:
        if shape[sharding.dim] != sharding.length:
            return NotImplemented
        own, shape = own.contiguous(), resized(shape, sharding.dim, sharding.owned)
        strides = torch.empty(shape, device="meta").stride()
    own = apply(own, mesh, placements, run_check, shape, strides, *rest)
    return _wrapped(from_local(own, sharding))


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **options: Any
) -> Any:
    """Where the mesh cuts only the heads, each of its ranks attends with its own."""
    if attn_mask is not None or any(type(each) is not Distributed for each in (query, key, value)):
        return NotImplemented
    mesh, placements, heads = query.device_mesh, query.placements, query.ndim - 3
    chunks = _chunks(mesh, placements, heads)
    if not all(each.is_replicate() or each.is_shard(heads) for each in placements):
        return NotImplemented
    if not key.placements == value.placements == placements or key.size(heads) % chunks:
        return NotImplemented
    shards: Any = [*(each.to_local() for each in (query, key, value)), attn_mask]
    out = functional.scaled_dot_product_attention(*shards, *args, **options)
    return query.like().from_local(out, mesh, placements)
