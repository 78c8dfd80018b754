"""A tensor that is built only if something reads it, such as a `[batch, 1, queries, keys]` mask.

Attention takes a mask's structure instead. Any other operation gets the tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seqweave import _torch
from seqweave.attention import attention
from seqweave.encoding import handle_of
from seqweave.masks.mask import Mask
from seqweave.ops.attention.op import TRACED
from seqweave.sharded import aliases
from seqweave.sharded.rules.attention_calls import as_call
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, Wrapper

_FAINT = 2.0**-30  # makes any score round to nothing in a softmax


@dataclass(eq=False)
class Contents:
    build: Callable[[], Any]
    structure: Mask | None = None
    has_blind_rows: bool = False  # rows that may see no key
    sharding: Sharding | None = None  # that of what `build` gives
    source: Contents | None = None  # of which this is a view
    stamp: aliases.Stamp | None = None

    @cached_property
    def value(self) -> Any:
        with aliases.counting_versions():
            value = self.build()
        self.stamp = aliases.stamp(value) if isinstance(value, Tensor) else None
        return value

    @cached_property
    def handle(self) -> Tensor:
        return handle_of(self)

    def was_changed(self) -> bool:
        """In place, so that `structure` no longer holds."""
        if self.source is not None and self.source.was_changed():
            return True
        return self.stamp is not None and self.stamp != aliases.stamp(self.value)


class Lazy(Wrapper):
    contents: Contents
    example: Tensor  # of its dtype and device

    def __new__(cls, shape: Sequence[int], example: Tensor, contents: Contents) -> Lazy:
        self: Any = _torch.dispatch.make_wrapper(cls, shape, dtype=example.dtype, device="meta")
        self.contents, self.example = contents, example
        return self

    @property
    def structure(self) -> Mask | None:
        return None if self.contents.was_changed() else self.contents.structure

    def unwrapped(self) -> Tensor:
        return self.contents.value

    def like(self) -> Tensor:
        return self.example

    def first_look(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.structure is None:
            return NotImplemented
        if function is scaled_dot_product_attention:
            return _sdpa(*args, **kwargs)
        if function in TRACED:
            return as_call(_attention, *args)
        if function is attention:
            return _attention(*args, **kwargs) if kwargs["mask"] is self else NotImplemented
        return self._still_lazy(function, args[1:], kwargs) if args[0] is self else NotImplemented

    def _still_lazy(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a move, a cast among floats, or the last rows: what wrappers and decoders ask."""
        old, shape, like = self.contents, list(self.shape), self.example
        sharding, structure = old.sharding, old.structure
        assert structure is not None
        if function in (Tensor.to, Tensor.detach, Tensor.contiguous):
            like = function(like, *args, **kwargs)
            floats = like.is_floating_point() and self.is_floating_point()
            if like.dtype != self.dtype and not floats:
                return NotImplemented
        elif function is not Tensor.__getitem__ or (rows := _last_rows(args[0], shape)) is None:
            return NotImplemented
        elif rows != shape[2]:
            # A function counts rows from the first.
            if sharding is not None or structure.structure().spec != structure.spec:
                return NotImplemented
            shape[2] = rows
        new = replace(
            old, build=lambda: function(old.value, *args, **kwargs), source=old, stamp=None
        )
        return Lazy(shape, like, new)


def _last_rows(index: Any, shape: list[int]) -> int | None:
    """How many rows the index keeps, if it drops only some first rows."""
    if not isinstance(index, tuple) or len(index) != 4:
        return None
    if not all(isinstance(each, slice) for each in index):
        return None
    kept = [each.indices(size) for each, size in zip(index, shape, strict=True)]
    for dim, (start, stop, step) in enumerate(kept):
        if stop != shape[dim] or step != 1 or (start != 0 and dim != 2):
            return None
    return shape[2] - kept[2][0]


def _attention(query: Tensor, key: Tensor, value: Tensor, *, mask: Any, **options: Any) -> Any:
    if not isinstance(mask, Lazy) or mask.shape != (query.size(0), 1, query.size(1), key.size(1)):
        return NotImplemented
    additive = mask.is_floating_point() and options.get("sinks") is None
    if not (additive and mask.contents.has_blind_rows):
        return attention(query, key, value, mask=mask.structure, **options)
    if options.get("return_lse") or options.get("is_causal") or options.get("joint"):
        return NotImplemented
    out, lse = attention(query, key, value, mask=mask.structure, **{**options, "return_lse": True})
    blind = lse.transpose(1, 2)[..., None] == -torch.inf
    return torch.where(blind, _of_equal_scores(query, key, value, options).to(out.dtype), out)


def _of_equal_scores(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """What a row gets if an additive mask hides all its keys, and so rounds their scores away.

    That is the mean value. Autograd knows nothing of the rounding, so queries and keys still get
    the softmax's gradient at equal scores. Attention with very faint scores has the same one.
    """
    mean = value.mean(1, keepdim=True).repeat_interleave(query.size(2) // value.size(2), dim=2)
    if not (torch.is_grad_enabled() and (query.requires_grad or key.requires_grad)):
        return mean
    dtype = torch.bfloat16 if query.dtype == torch.float16 else query.dtype  # for its range
    scale, softcap = options.get("scale"), options.get("softcap")
    faint = attention(
        *(each.to(dtype) for each in (query, key, value.detach())),
        scale=(query.size(3) ** -0.5 if scale is None else scale) * _FAINT,
        softcap=softcap and softcap * _FAINT,
        backend=options.get("backend"),
    )
    return mean + (faint - faint.detach()) / _FAINT


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors = query, key, value
    if is_causal or Sharded not in map(type, tensors) or any(each.ndim != 4 for each in tensors):
        return NotImplemented
    if not enable_gqa and key.size(1) not in (1, query.size(1)):
        return NotImplemented
    heads_last = [each.transpose(1, 2) for each in tensors]
    out = _attention(*heads_last, mask=attn_mask, scale=scale, dropout_p=dropout_p)
    return out if out is NotImplemented else out.transpose(1, 2)
