"""Rules for the tokens that a bool mask picks, such as an image's or the scored ones.

Each picked token stays on its rank. Counting them makes the host wait, as `x[mask]` always does.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import aliases, runs
from seqweave.sharded.redistribute import align
from seqweave.sharded.rulebook import Function, collective
from seqweave.sharded.rules.metadata import repeats_last
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, to_local


@collective("__getitem__")
def get_picked(function: Function, tensor: Tensor, index: Any) -> Any:
    first = index[0] if type(index) is tuple and index else index
    if not isinstance(first, Tensor):  # the common case, kept cheap
        return NotImplemented
    if (found := _picked(function, tensor, _lone_mask(index))) is None:
        return NotImplemented
    return from_local(to_local(tensor)[found[0]], found[1])


@collective("__setitem__")
def set_picked(function: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    mask = _lone_mask(index)
    if (found := _picked(function, tensor, mask)) is None:
        return NotImplemented
    if isinstance(value, Tensor):
        dims = tensor.dim() - mask.dim() + 1
        if value.dim() > dims:
            return NotImplemented
        one_each = value.dim() == dims and value.shape[0] == found[1].length
        if value.dim() == dims and not one_each and value.shape[0] != 1:
            return NotImplemented
        value = align(value, found[1] if one_each else None, function)
    aliases.note_write(tensor)
    return function(to_local(tensor), found[0], value)


@collective("masked_scatter")
def masked_scatter(function: Function, tensor: Tensor, mask: Tensor, source: Tensor) -> Any:
    """Where the mask picks whole tokens, so that `source` has a row for each."""
    if not isinstance(tensor, Sharded) or mask.dim() != tensor.dim():
        return NotImplemented
    features = tensor.size(-1)
    if isinstance(mask, Sharded) and mask.sharding.dim == mask.dim() - 1:
        return NotImplemented
    if mask.size(-1) != 1 and not (mask.size(-1) == features and repeats_last(mask)):
        return NotImplemented
    found = _picked(function, tensor, mask[..., 0])
    if found is None or math.prod(source.shape) != found[1].length * features:
        return NotImplemented
    if not isinstance(source, Sharded) or (
        (own := source.sharding.reshaped(source.shape, (found[1].length, features)))
        and own.dim == 0
    ):
        source = source.reshape(-1, features)
    else:
        source = align(source, None, function).reshape(-1, features)
    result = function(tensor.local, found[0][..., None], align(source, found[1], function))
    return from_local(result, tensor.sharding)


def _lone_mask(index: Any) -> Any:
    """The first item of an index whose others select everything."""
    if type(index) is not tuple:
        return index
    everything = (
        each is ... or (type(each) is slice and each == slice(None)) for each in index[1:]
    )
    return index[0] if index and all(everything) else None


def _picked(function: Function, tensor: Tensor, mask: Any) -> tuple[Tensor, Sharding] | None:
    """This rank's part of a mask over the leading dimensions, and the owners of what it picks."""
    if not (isinstance(tensor, Sharded) and isinstance(mask, Tensor) and mask.dtype == torch.bool):
        return None
    sharding, shape = tensor.sharding, mask.shape
    if torch.compiler.is_compiling() or mask.dim() <= sharding.dim:
        return None
    if shape != tensor.shape[: mask.dim()] or not math.prod(shape):
        return None
    whole = align(mask, None, function)
    flags, width = whole, 1
    while flags.dim() > sharding.dim + 1 and flags.stride(-1) == 0:  # do not count each feature
        flags, width = flags[..., 0], width * flags.size(-1)
    per_token = flags.reshape(math.prod(shape[: sharding.dim]), sharding.length, -1).sum(2) * width
    before = sharding.runs or ()
    ends = [end - 1 for end in accumulate(count for _, count in before)]
    totals = per_token.cumsum(1)[:, ends]
    counts = totals.diff(prepend=torch.zeros_like(totals[:, :1])).flatten().tolist()
    owners = [rank for rank, _ in before] * len(totals)
    picked = sharding.at(0).over(runs.join(zip(owners, counts, strict=True)))
    return (align(whole, sharding, function), picked) if picked.length else None
