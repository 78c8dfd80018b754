"""A `[batch, 1, queries, keys]` attention mask that is built only if something reads it.

Attention takes its structure. Any other operation gets what transformers would have built.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention

from seqweave import _torch
from seqweave.integrations.transformers.heads_first import attend, tokens_are_sharded
from seqweave.masks.mask import Mask
from seqweave.nested import replace
from seqweave.sharded.rulebook import spellings
from seqweave.sharded.tensor import as_shards

_QUESTIONS = frozenset(
    function
    for name in """
        shape size dim ndim numel __len__ __hash__ dtype is_floating_point device is_meta layout
        requires_grad grad_fn is_leaf
    """.split()  # noqa: SIM905
    for function in spellings(name)
)


class MaskContents:
    """What a lazy mask stands for. A blind row is one that may see no key.

    Without a structure it is just a tensor that is built late, as attention weights are.
    """

    def __init__(
        self,
        structure: Mask | None,
        has_blind_rows: bool,
        build: Callable[[], Any],
        source: MaskContents | None = None,
    ) -> None:
        self.structure, self.has_blind_rows = structure, has_blind_rows
        self._build, self._source = build, source
        self._built: Any = None
        self._version: int | None = None

    def built(self) -> Any:
        if self._built is None:
            self._built = built = self._build()
            if not is_dynamo_compiling() and isinstance(built, Tensor) and not built.is_inference():
                self._version = _torch.dispatch.version(built)
        return self._built

    def is_intact(self) -> bool:
        """Whether `structure` still holds, since the model may change the tensor in place."""
        unchanged = self._built is None or (
            self._version is not None and self._version == _torch.dispatch.version(self._built)
        )
        unchanged = unchanged and self.structure is not None
        return unchanged and (self._source is None or self._source.is_intact())

    def after(self, function: Any, args: Any, kwargs: dict[str, Any]) -> MaskContents:
        """Of the result of an operation that keeps the structure."""
        build = partial(self._apply, function, args, kwargs)
        return MaskContents(self.structure, self.has_blind_rows, build, self)

    def _apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(self.built(), *args, **kwargs)


class LazyMask(Tensor):
    contents: MaskContents
    _resolves_first = True  # before a sharded operand's rule, which would read the empty data

    @classmethod
    @_torch.compiler.never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inspected = not is_dynamo_compiling() and getattr(
            _torch.compiler.compiler_state, "compile_context", None
        )
        if inspected or _is_question(function):
            with as_shards():
                return function(*args, **kwargs)
        result = None
        if function is scaled_dot_product_attention:
            result = _sdpa(*args, **kwargs)
        elif args and isinstance(args[0], LazyMask):
            result = _still_lazy(function, args[0], args[1:], kwargs)
        if result is not None:
            return result
        args, kwargs = replace((args, kwargs), LazyMask, lambda mask: mask.contents.built())
        return function(*args, **kwargs)


def lazy_mask(
    shape: Sequence[int], dtype: torch.dtype, device: Any, contents: MaskContents
) -> Tensor:
    mask = torch.zeros((), dtype=dtype, device=device).expand(*shape).as_subclass(LazyMask)
    mask.contents = contents
    return mask


@_torch.compiler.assume_constant_result
def _is_question(function: Any) -> bool:
    return function in _QUESTIONS


def _still_lazy(function: Any, mask: LazyMask, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """For a move, a cast among floats, or the last rows: what wrappers and decoders ask."""
    if (structure := mask.contents.structure) is None:
        return None
    shape, like = list(mask.shape), torch.zeros((), dtype=mask.dtype, device=mask.device)
    if function is Tensor.to or function is Tensor.detach or function is Tensor.contiguous:
        like = function(like, *args, **kwargs)
        if like.dtype != mask.dtype and not (like.is_floating_point() and mask.is_floating_point()):
            return None
    elif function is Tensor.__getitem__:
        if (rows := _last_rows(args[0], shape)) is None:
            return None
        if rows != shape[2] and structure.structure().spec != structure.spec:
            return None  # a function counts rows from the first
        shape[2] = rows
    else:
        return None
    return lazy_mask(shape, like.dtype, like.device, mask.contents.after(function, args, kwargs))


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


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """For a layer that calls SDPA itself."""
    tensors = query, key, value
    if not (isinstance(attn_mask, LazyMask) and attn_mask.contents.is_intact()) or is_causal:
        return None
    # An additive mask gives a blind row equal weights, and not zeros.
    if attn_mask.is_floating_point() and attn_mask.contents.has_blind_rows:
        return None
    if any(each.dim() != 4 for each in tensors) or not tokens_are_sharded(*tensors):
        return None
    if attn_mask.shape != (query.size(0), 1, query.size(2), key.size(2)):
        return None
    if not enable_gqa and key.size(1) not in (1, query.size(1)):
        return None
    return attend(*tensors, scale, dropout_p, attn_mask.contents.structure).transpose(1, 2)
