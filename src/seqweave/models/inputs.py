"""Give all ranks the same whole inputs, or check that they have them."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.context import ContextParallel
from seqweave.encoding import integers
from seqweave.layouts.layout import Layout
from seqweave.nested import leaves, map_leaves
from seqweave.ops.same import same_op
from seqweave.sharded import gradients
from seqweave.sharded.tensor import Wrapper


def check_same_inputs(
    cp: ContextParallel,
    arguments: Mapping[str, Any],
    fields: bool = False,
    extras: Tensor | None = None,
    messages: Sequence[str] = (),
    sampler: Tensor | None = None,
) -> Tensor:
    """Raise `RankMismatchError` on all ranks, naming an argument that differs beyond rounding.

    Lists, tuples and dicts are searched for tensors, numbers and strings, and with `fields`
    dataclasses for tensors. Other objects compare by type. This can be traced, and does nothing
    with `check=False`.

    `extras` are up to 15 int64 on the CPU, which travel in the same handshake. The first few
    must be equal on all ranks: `messages` has one line for each, to raise. The others may differ.
    The result has every rank's, as `[ranks, extras]`, or with `check=False` only this rank's.
    For `sampler`, see `same_op`.
    """
    extras = integers([]) if extras is None else extras
    if cp.size == 1 or not cp.check:
        return extras[None]
    names, tensors, notes = [], [], []
    for name, argument in arguments.items():
        for leaf in leaves(argument, fields):
            if _is_number(leaf):  # as a tensor, a new value causes no recompile
                leaf = _as_tensor(leaf)
            if isinstance(leaf, Tensor) and not _is_shard(leaf):
                names.append(name)
                tensors.append(leaf.detach())
            else:
                plain = leaf is None or isinstance(leaf, (int, str))
                notes.append(f"{name}={repr(leaf) if plain else type(leaf).__name__}")
    texts = "\n".join(names), "\n".join(notes)
    return same_op(cp._handle, tensors, *texts, extras, "\n".join(messages), cp.size, sampler)


def broadcast(cp: ContextParallel, value: Any) -> Any:
    """`value` with the first rank's tensors and numbers. All else about it must agree.

    What is the first rank's already stays the same object, since a model may write to a cache.
    """
    own = [each for each in leaves(value, fields=True) if _travels(each)]
    tensors = [each if isinstance(each, Tensor) else _as_tensor(each) for each in own]
    if cp.size == 1 or not own:
        return value
    sizes = [size for each in tensors for size in each.shape]
    theirs = iter(_from_first(cp, torch.tensor([*sizes, 0], device="cpu")).tolist())
    firsts = []
    for each, tensor in zip(own, tensors, strict=True):
        shape = tuple(next(theirs) for _ in tensor.shape)
        if shape != tensor.shape:
            tensor = tensor.new_zeros(shape, requires_grad=tensor.requires_grad)
        first = _from_first(cp, tensor.detach())
        if not isinstance(each, Tensor):
            firsts.append(each if each == (number := first.item()) else number)
        elif cp.rank == 0 or each.equal(first):
            firsts.append(each)
        elif not gradients.needs_gradient(each):
            firsts.append(first)
        else:
            firsts.append(_standing_for(tensor, first))
    new = iter(firsts)
    return map_leaves(value, lambda each: next(new) if _travels(each) else each, fields=True)


def _standing_for(own: Tensor, first: Tensor) -> Tensor:
    """The first rank's values, whose gradient goes to this rank's tensor."""
    if not own.is_leaf and not torch.allclose(own, first, 1e-2, 1e-3 * float(first.abs().max())):
        raise ValueError(
            "broadcast_inputs got an input that this rank computed from other values than the "
            "first, so backward would give other gradients there; detach it, or seed them alike"
        )
    return gradients.linear(own, lambda _: first.detach(), Tensor.detach)


def _from_first(cp: ContextParallel, tensor: Tensor) -> Tensor:
    layout = Layout.from_sizes([1] + [0] * (cp.size - 1))
    return cp.unshard(tensor[None][: layout.sizes[cp.rank]], layout, dim=0)[0]


def _travels(value: Any) -> bool:
    return _is_number(value) or (isinstance(value, Tensor) and not _is_shard(value))


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and -(2**63) <= value < 2**63)


def _as_tensor(number: float) -> Tensor:
    dtype = torch.int64 if isinstance(number, int) else torch.float64
    return torch.tensor(number, dtype=dtype, device="cpu")


def _is_shard(value: Any) -> bool:
    """Another parallel model's output, or a stand-in for a tensor, which holds no whole data."""
    return isinstance(value, Wrapper)


def positional_names(module: nn.Module, method: str = "forward") -> tuple[str, ...]:
    """The names of a method's positional parameters. Call it ahead of time: it is not traced."""
    own = getattr(type(module), method, None)
    parameters = list(inspect.signature(own).parameters.values())[1:] if own else []
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, given the module's `positional_names`."""
    given = {names[i] if i < len(names) else f"args[{i}]": each for i, each in enumerate(args)}
    return {**given, **kwargs}
