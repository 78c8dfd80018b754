"""A model's own calls of flash-attn 2 and 3, and of torch's `varlen_attn`, as calls of ours.

Their arguments are read by name, since each version has them in other places.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave import limits
from seqweave.attention import attention
from seqweave.host_copies import on_host
from seqweave.masks.mask import Causal, Documents, Mask, MaskFunction, SlidingWindow
from seqweave.sharded.library_functions import kernel_rule
from seqweave.sharded.redistribute import full_tensors
from seqweave.sharded.rulebook import DeclinedError, Function, Kind

_PACKAGES = "flash_attn", "flash_attn_interface", "flash_attn_3"
_FORMS = "func", "kvpacked_func", "qkvpacked_func"
_NAMES = {  # torch's, as flash-attn has them
    "query": "q",
    "key": "k",
    "value": "v",
    "cu_seq_q": "cu_seqlens_q",
    "cu_seq_k": "cu_seqlens_k",
    "scale": "softmax_scale",
}
# These size or tune a kernel, or allow what we always do.
_IDLE = "max_seqlen max_seqlen_q max_seqlen_k max_q max_k num_splits pack_gqa sm_margin enable_gqa"


def _keys(prefix: str) -> list[str]:
    return [f"{package}:{prefix}_{form}" for package in _PACKAGES for form in _FORMS]


@kernel_rule(*_keys("flash_attn"), tokens=("args", 1), kind=Kind.DECOMPOSITION)
def batched(function: Function, *args: Any, **kwargs: Any) -> Any:
    given = _Given(function, args, kwargs)
    tensors, window = given.tensors(2), given.window()
    return attention(*tensors, mask=_band(*window), **given.options())


@kernel_rule(
    *_keys("flash_attn_varlen"), "torch:varlen_attn", tokens=("args", 0), kind=Kind.DECOMPOSITION
)
def packed(function: Function, *args: Any, **kwargs: Any) -> Any:
    given = _Given(function, args, kwargs)
    tensors, window = given.tensors(1), given.window()
    both = given.pop("cu_seqlens", None)
    ends, key_ends = given.pop("cu_seqlens_q", both), given.pop("cu_seqlens_k", both)
    if ends is None or key_ends is None:
        return NotImplemented
    mask = _documents(ends, key_ends, len(tensors[0]), len(tensors[1]), window)
    return attention(*[each[None] for each in tensors], mask=mask, **given.options()).squeeze(0)


class _Given(dict[str, Any]):
    """The arguments that differ from their defaults. The call is declined if any is left unread."""

    def __init__(self, function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        signature = inspect.signature(function)
        if "return_lse" in signature.parameters:  # flash-attn 4, which returns a pair
            raise DeclinedError
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            named = value if parameter.kind is parameter.VAR_KEYWORD else {name: value}
            for key, each in named.items():
                if each is not None and (isinstance(each, Tensor) or each != parameter.default):
                    self[_NAMES.get(key, key)] = each

    def tensors(self, packed_dim: int) -> tuple[Tensor, ...]:
        if "qkv" in self:
            return self.pop("qkv").unbind(packed_dim)
        keys = self.pop("kv").unbind(packed_dim) if "kv" in self else (self.pop("k"), self.pop("v"))
        return self.pop("q"), *keys

    def window(self) -> tuple[int, int]:
        """The keys before and after a query's own that it sees."""
        left, right = (limits.TOKENS if n < 0 else n for n in self.pop("window_size", (-1, -1)))
        return left, 0 if self.pop("causal", False) else right

    def options(self) -> dict[str, Any]:
        found = {
            "scale": self.pop("softmax_scale", None),
            "dropout_p": self.pop("dropout_p", 0.0),
            "softcap": self.pop("softcap", None) or None,
        }
        if torch.are_deterministic_algorithms_enabled():
            self.pop("deterministic", None)
        if self.keys() - _IDLE.split():
            raise DeclinedError
        return found


def _band(left: int, right: int) -> Mask | None:
    if left < limits.TOKENS or 0 < right < limits.TOKENS:
        return SlidingWindow(left, right)
    return None if right else Causal()


def _documents(
    ends: Tensor, key_ends: Tensor, queries: int, keys: int, window: tuple[int, int]
) -> Mask | None:
    """Rows past the last document, which the kernels leave unset, form one more."""
    is_shared, compiling = ends is key_ends, torch.compiler.is_compiling()
    ends, key_ends = full_tensors((ends, key_ends))
    if not compiling:
        on_cpu = on_host(ends), on_host(key_ends)
        is_shared = torch.equal(*on_cpu)
        if [each.tolist() for each in on_cpu] == [[0, queries], [0, keys]]:
            return _band(*window)
    if not (is_shared and queries == keys):
        return MaskFunction(partial(_sees, ends, key_ends, window))
    own = on_host(ends).long()
    documents = Documents(own.diff(prepend=own.new_zeros(1), append=own.new_full((1,), keys)))
    return documents if (band := _band(*window)) is None else documents & band


def _sees(
    ends: Tensor,
    key_ends: Tensor,
    window: tuple[int, int],
    _: Any,
    __: Any,
    row: Tensor,
    key: Tensor,
) -> Tensor:
    """In each document, the queries are the last tokens."""
    own, theirs = (
        torch.bucketize(at.contiguous(), limit, right=True)
        for at, limit in ((row, ends), (key, key_ends))
    )
    last = own.clamp(max=len(ends) - 1)
    ahead = key - (row + key_ends[last] - ends[last])
    return (own == theirs) & (own < len(ends)) & (-window[0] <= ahead) & (ahead <= window[1])
