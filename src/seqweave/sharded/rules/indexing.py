"""Rules for slices, and for indices of integers, slices, `None` and `...`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.dispatch import gather_first
from seqweave.sharded.recipes import Recipe
from seqweave.sharded.rulebook import Function, decomposition, recipe
from seqweave.sharded.rules.elementwise import dimensions
from seqweave.sharded.rules.stretches import moved, readable, spans
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, dry_run, view_of

_INTEGERS = int, torch.SymInt


@recipe("__getitem__")
def getitem(function: Function, tensor: Tensor, index: Any) -> Any:
    if not isinstance(tensor, Sharded) or not (items := _spelled_out(index, tensor.ndim)):
        return NotImplemented
    old, place = tensor.sharding, _place(items, tensor.sharding.dim)
    if not isinstance(tokens := items[place], slice):
        return NotImplemented
    whole = dry_run(function, tensor, tuple(items))
    start, stop = _bound(tokens.start, 0, old.length), _bound(tokens.stop, old.length, old.length)
    if (found := _cut(old, start, start if stop < start else stop, tokens.step or 1)) is None:
        return NotImplemented
    new, items[place] = found
    own, new = tuple(items), new.at(len([n for n in items[:place] if not isinstance(n, _INTEGERS)]))
    if new.length == 0:
        return tensor.local[own]
    return Recipe(new, run=lambda local: local[own], view=whole)


def _cut(old: Sharding, start: int, stop: int, step: int) -> tuple[Sharding, slice] | None:
    """The slice's sharding, and the slice of the shard."""
    if step == 1 or stop == start:
        if start == 0 and stop == old.length:
            return old, slice(None)
        found = old.cut(start, stop)
        return None if found is None else (found[0], slice(found[1], found[1] + found[0].owned))
    # It must stay a view, which it can where a rank holds one run.
    if len({rank for rank, _ in readable(old)}) < len(readable(old)):
        return None
    new = moved(old, -((start - stop) // step), lambda n: -((start - n) // step))
    first = sum(a for rank, a, _ in spans(new) if rank == old.cp.rank) * step + start
    offset = first - sum(a for rank, a, _ in spans(old) if rank == old.cp.rank)
    return new, slice(offset, offset + new.owned * step, step)


@decomposition("__getitem__")
def get_token(function: Function, tensor: Tensor, index: Any) -> Any:
    """One token, which is all that travels."""
    if not isinstance(tensor, Sharded) or not (items := _spelled_out(index, tensor.ndim)):
        return NotImplemented
    old, place = tensor.sharding, _place(items, tensor.sharding.dim)
    if isinstance(at := items[place], slice):
        return NotImplemented
    at += old.length if at < 0 else 0
    if not 0 <= at < old.length or (found := _cut(old, at, at + 1, 1)) is None:
        return NotImplemented
    items[place] = 0
    whole = dry_run(Tensor.narrow, tensor, old.dim, at, 1)
    one = view_of(tensor.local[(*[slice(None)] * old.dim, found[1])], found[0], whole)
    in_a_loop = 1 < at < old.length - 2  # over the tokens, as a rule, which gathers them all
    return gather_first(function, (one, tuple(items)), {}, "indexing" if in_a_loop else None)


@recipe("__getitem__")
def look_up(function: Function, table: Tensor, index: Any) -> Any:
    """A whole table's rows, by sharded indices."""
    if isinstance(table, Sharded) or not isinstance(index, Sharded):
        return NotImplemented
    if index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return Recipe(index.sharding).once(function, (table, index), {})  # it depends on the dtype


@decomposition("__setitem__")
def setitem(function: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    if not isinstance(tensor, Sharded) or not _spelled_out(index, tensor.ndim):
        return NotImplemented
    if not isinstance(value, (Tensor, int, float, complex)):
        return NotImplemented
    view = tensor[index]
    if not isinstance(value, Tensor):
        view.fill_(value)
    else:  # torch drops a value's leading dimensions of size 1
        extra = max(value.ndim - view.ndim, 0)
        view.copy_(value.reshape(value.shape[extra:]) if extra else value)
    return None


@decomposition("narrow")
def narrow(function: Function, tensor: Tensor, dim: int, start: int, length: int) -> Any:
    start, length = (int(each) if isinstance(each, Tensor) else each for each in (start, length))
    dry_run(function, tensor, dim, start, length)
    start += tensor.shape[dim] if start < 0 else 0
    return tensor[(*[slice(None)] * (dim % tensor.ndim), slice(start, start + length))]


@decomposition("chunk split split_with_sizes tensor_split")
def split_tokens(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    dims = dimensions(args[1] if len(args) > 1 else kwargs.get("dim", 0), tensor.ndim)
    if not isinstance(tensor, Sharded) or dims != [tensor.sharding.dim]:
        return NotImplemented
    lengths = [each.size(dims[0]) for each in dry_run(function, tensor, *args, **kwargs)]
    if sum(lengths) != tensor.sharding.length:  # tensor_split's parts may overlap
        return NotImplemented
    pieces, start = [], 0
    for length in lengths:
        pieces.append(tensor.narrow(dims[0], start, length))
        start += length
    return tuple(pieces)


def _place(items: list[Any], dim: int) -> int:
    return [n for n, item in enumerate(items) if item is not None][dim]


def _bound(end: Any, default: int, length: int) -> int:
    """One end of a slice. `slice.indices` would fix a symbolic length to its present value."""
    if end is None:
        return default
    end = end + length if end < 0 else end
    return 0 if end < 0 else length if end > length else end


def _spelled_out(index: Any, ndim: int) -> list[Any]:
    """A basic index with an item for every dimension. Empty for any other index."""
    items = list(index) if type(index) is tuple else [index]
    at, missing = [], ndim
    for n, item in enumerate(items):
        if item is ...:
            at.append(n)
        elif isinstance(item, slice):
            ends = item.start, item.stop, item.step
            items[n] = slice(*[int(each) if isinstance(each, Tensor) else each for each in ends])
            missing -= 1
        elif isinstance(item, _INTEGERS) and not isinstance(item, bool):
            missing -= 1
        elif item is not None:
            return []
    if missing < 0 or len(at) > 1:
        return []
    n = at[0] if at else len(items)
    return [*items[:n], *[slice(None)] * missing, *items[n + 1 :]]
