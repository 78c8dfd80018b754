"""Rules for operations that move, cut or join tokens, and so change the sharding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave._torch.compiler import is_traced
from seqweave.sharded import runs
from seqweave.sharded.rulebook import Function
from seqweave.sharded.rules.elementwise import in_place
from seqweave.sharded.sharding import Part
from seqweave.sharded.strides import hides_gaps, in_memory, note_slice, reshape_copies
from seqweave.sharded.tensor import (
    Sharded,
    align,
    dry_run,
    gather_first,
    mark,
    resized,
    whole_shape,
)


def reshape(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    target = dry_run(function, tensor, *args, **kwargs)
    if type(tensor) is not Sharded:
        return tensor.reshape(target.shape)
    if target.dtype != tensor.dtype or 0 in target.shape:
        return NotImplemented
    if (new := tensor.sharding.reshaped(tensor.shape, target.shape)) is None:
        # Whether other owners would fit depends on the sizes, and a graph must serve them all.
        if is_traced() and not runs.is_static(tensor.sharding.length):
            return gather_first(function, (tensor, *args), kwargs)
        return NotImplemented
    result, old = tensor.reshape(resized(target.shape, new.dim, new.owned)), tensor.sharding
    unsure = is_traced() or old.owned < 2 or old.owners.cut_from  # as in `contiguous`
    if unsure and hides_gaps(tensor, result) and reshape_copies(tensor, target.shape):
        result = result.clone()
    return mark(result, new)


def contiguous(function: Function, tensor: Sharded, **options: Any) -> Any:
    result, own = function(tensor, **options), tensor.sharding
    unsure = is_traced() or own.owned < 2 or own.owners.cut_from  # spares the usual case a call
    if unsure and hides_gaps(tensor, result) and not in_memory(tensor).is_contiguous(**options):
        result = tensor.clone(memory_format=options.get("memory_format", torch.contiguous_format))
    return mark(result, own)


def transpose(function: Function, tensor: Sharded, dim0: int, dim1: int) -> Any:
    result, dim = function(tensor, dim0, dim1), tensor.sharding.dim
    dim0, dim1 = dim0 % tensor.ndim, dim1 % tensor.ndim
    return mark(result, tensor.sharding.at(dim1 if dim == dim0 else dim0 if dim == dim1 else dim))


def permute(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    result = function(tensor, *args, **kwargs)
    probe = torch.empty(resized((1,) * tensor.dim(), tensor.sharding.dim, 2), device="meta")
    return mark(result, tensor.sharding.at(list(function(probe, *args, **kwargs).shape).index(2)))


def expand(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = dry_run(function, tensor, *args, **kwargs).shape
    if not isinstance(tensor, Sharded):
        return tensor.expand(shape)
    new = tensor.sharding.at(tensor.sharding.dim + len(shape) - tensor.dim())
    if shape[new.dim] != new.length:
        return NotImplemented
    return mark(tensor.expand(resized(shape, new.dim, new.owned)), new)


def repeat(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    shape = dry_run(function, tensor, *args, **kwargs).shape
    old = tensor.sharding.at(tensor.sharding.dim + len(shape) - tensor.dim())
    new = old.over(*old.owners.parts * int(shape[old.dim] // old.length))
    return mark(function(tensor, *args, **kwargs), new)


def cat(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Along the tokens, whole parts are shared out evenly and the runs are joined."""
    lead = _lead(tensors)
    sharding = lead.sharding
    if dim not in (sharding.dim, sharding.dim - lead.ndim):
        aligned = _aligned(function, tensors, lead)
        return mark(function(aligned, dim), sharding) if aligned else NotImplemented
    if any(each.ndim != lead.ndim and each.shape != (0,) for each in tensors):
        return NotImplemented
    shards: list[Tensor] = []
    parts: list[Part] = []
    for each in tensors:
        if each.ndim != lead.ndim:  # torch skips an empty vector, as a new K/V cache is
            shards.append(each)
            continue
        if isinstance(each, Sharded) and each.sharding.dim == sharding.dim:
            own = each.sharding
        else:
            own = sharding.over(whole_shape(each)[dim])
        shards.append(align(each, own, function))
        parts += own.owners.parts if own.length != 0 else ()
    same = len(parts) == len(sharding.owners.parts)
    return mark(function(shards, dim), sharding if same else sharding.over(*parts))


def _lead(tensors: Sequence[Tensor]) -> Sharded:
    for each in tensors:
        if type(each) is Sharded:
            return each
    raise TypeError("no tensor of the list is sharded")


def stack(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = _lead(tensors)
    if not (parts := _aligned(function, tensors, lead)):
        return NotImplemented
    result, old = function(parts, dim), lead.sharding
    return mark(result, old.at(old.dim + 1 if dim % result.dim() <= old.dim else old.dim))


def _aligned(function: Function, tensors: Sequence[Tensor], lead: Sharded) -> list[Tensor]:
    """Empty unless all have the lead's tokens."""
    sharding = lead.sharding
    shards = list(tensors)
    for index, each in enumerate(tensors):
        if each.ndim != lead.ndim:
            return []
        if type(each) is not Sharded or each.sharding is not sharding:
            if whole_shape(each)[sharding.dim] != sharding.length:
                return []
            shards[index] = align(each, sharding, function)
    return shards


def split_tokens(
    function: Function, tensor: Sharded, dims: list[int], *args: Any, **kwargs: Any
) -> Any:
    old = tensor.sharding
    lengths = [each.size(old.dim) for each in dry_run(function, tensor, *args, **kwargs)]
    if sum(lengths) != old.length:  # tensor_split's parts may overlap
        return NotImplemented
    pieces, start = [], 0
    for length in lengths:
        pieces.append(_cut(tensor, start, start + length))
        start += length
    return NotImplemented if any(each is NotImplemented for each in pieces) else tuple(pieces)


def narrow(function: Function, tensor: Sharded, dim: int, start: int, length: int) -> Any:
    if isinstance(start, Tensor) or isinstance(length, Tensor):
        return NotImplemented
    dry_run(function, tensor, dim, start, length)
    if dim % tensor.dim() != tensor.sharding.dim:
        return mark(function(tensor, dim, start, length), tensor.sharding)
    start += tensor.sharding.length if start < 0 else 0
    return _cut(tensor, start, start + length)


def _cut(tensor: Sharded, start: int, stop: int) -> Any:
    old = tensor.sharding
    found = (old, 0) if start == 0 and stop == old.length else old.cut(start, stop)
    if found is None:
        return NotImplemented
    new, row = found
    piece = mark(tensor.narrow(old.dim, row, new.owned), new)
    if new is not old and new.length != 0:
        note_slice(piece)
    return piece


def last_features(function: Function, tensor: Tensor, index: Any) -> Any:
    """`x[..., a:b]`, which is by far the most common index."""
    fits = type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice
    if fits and type(tensor) is Sharded and tensor.sharding.dim < tensor.ndim - 1:
        return mark(tensor[index], tensor.sharding)
    return NotImplemented


def getitem(function: Function, tensor: Tensor, index: Any) -> Any:
    """Integers, slices, `None` and `...`; or a table's rows, looked up by sharded indices."""
    if not isinstance(tensor, Sharded):
        if isinstance(index, Sharded) and index.dtype in (torch.int32, torch.int64):
            return mark(tensor[index], index.sharding)
        return NotImplemented
    old = tensor.sharding
    if not (items := _spelled_out(index, tensor.dim())):
        return NotImplemented
    place = [n for n, item in enumerate(items) if item is not None][old.dim]
    tokens = items[place]
    if not isinstance(tokens, slice):  # one token, which is all that travels
        at = tokens + old.length if tokens < 0 else tokens
        one = _cut(tensor, at, at + 1) if 0 <= at < old.length else NotImplemented
        if one is NotImplemented:
            return NotImplemented
        items[place] = 0
        return gather_first(function, (one, tuple(items)), {}, quietly=True)
    if tokens.step not in (None, 1):
        return NotImplemented
    start, stop = _bound(tokens.start, 0, old.length), _bound(tokens.stop, old.length, old.length)
    items[place] = slice(None)
    dim = len([item for item in items[:place] if not isinstance(item, int)])
    result = mark(tensor[tuple(items)], old.at(dim))
    return (
        result
        if stop - start == old.length
        else _cut(result, start, start if stop < start else stop)
    )


def _bound(end: Any, default: int, length: int) -> int:
    """One end of a slice. `slice.indices` would fix a symbolic length to its present value."""
    if end is None:
        return default
    end = int(end) if isinstance(end, Tensor) else end
    end = end + length if end < 0 else end
    return 0 if end < 0 else length if end > length else end


def setitem(function: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    if not isinstance(tensor, Sharded) or not (items := _spelled_out(index, tensor.dim())):
        return NotImplemented
    if not isinstance([item for item in items if item is not None][tensor.sharding.dim], slice):
        return NotImplemented
    view = getitem(function, tensor, index)
    if not isinstance(view, Sharded) or getattr(value, "ndim", 0) > view.dim():
        return NotImplemented
    write = Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_
    return NotImplemented if in_place(write, view, value) is NotImplemented else None


def _spelled_out(index: Any, ndim: int) -> list[Any]:
    """A basic index with an item for every dimension. Empty for any other index."""
    items = list(index) if type(index) is tuple else [index]
    at, missing = [], ndim
    for n, item in enumerate(items):
        if item is ...:
            at.append(n)
        elif isinstance(item, (int, slice)) and not isinstance(item, bool):
            missing -= 1
        elif item is not None:
            return []
    if missing < 0 or len(at) > 1:
        return []
    n = at[0] if at else len(items)
    return [*items[:n], *[slice(None)] * missing, *items[n + 1 :]]
