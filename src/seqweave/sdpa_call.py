"""One call of `scaled_dot_product_attention`, run by `seqweave.attention`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch, scope
from seqweave.attention import attention
from seqweave.backends.registry import ALIASES, available_backends, takes_tensor_masks
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Causal, KeyPadding, Mask, MaskFunction
from seqweave.ops.refusal import refuse

# SDPA's kernels as backends, from the fastest to the most general.
_KERNELS = {
    "_native_flash": torch.backends.cuda.flash_sdp_enabled,
    "_native_cudnn": torch.backends.cuda.cudnn_sdp_enabled,
    "_native_efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "_native_math": torch.backends.cuda.math_sdp_enabled,
}


def sharded_sdpa(
    cp: ContextParallel | None,
    layout: Layout | None,
    kv_layout: Layout | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """After the first three, the arguments are SDPA's, with its meanings.

    Tensors are shards, `[..., heads, local length, head size]`. `attn_mask` is in global positions,
    and `is_causal` is aligned top-left. With `cp=None` the call is local, whatever the scope.
    """
    dims, fewest = max(query.ndim, key.ndim, value.ndim), min(query.ndim, key.ndim, value.ndim)
    if fewest < 2:
        raise ValueError("SDPA's query, key and value need at least 2 dimensions")
    if fewest < max(dims, 4):
        query, key, value = (_with_dims(each, max(dims, 4)) for each in (query, key, value))
    heads = query.shape[-3], key.shape[-3], value.shape[-3]
    if heads[0] == 1 or heads[1] != heads[2]:  # these broadcast, and form no groups
        query, key, value = (_with_heads(each, max(heads)) for each in (query, key, value))
    elif not enable_gqa and heads[1] not in (1, heads[0]):
        raise ValueError(f"SDPA got {heads[0]} query and {heads[1]} K/V heads without enable_gqa")
    batch = query.shape[:-3]
    if dims > 4 or not batch == key.shape[:-3] == value.shape[:-3]:
        batch = torch.broadcast_shapes(batch, key.shape[:-3], value.shape[:-3])
        query, key, value = (_one_batch(each, batch) for each in (query, key, value))
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    queries = query.size(1) if layout is None else layout.length
    keys_layout = layout if kv_layout is None else kv_layout
    keys = key.size(1) if keys_layout is None else keys_layout.length
    mask: Any = attn_mask
    if isinstance(attn_mask, Tensor):
        mask = _with_dims(attn_mask, len(batch) + 3)
        mask = _one_batch(mask, batch) if len(batch) > 1 else mask
    dense = isinstance(mask, Tensor)
    padding = dense and mask.dtype == torch.bool and mask.shape[1:] == (1, 1, keys)
    around = scope.state.scope
    backend = _backend(
        around, (dense and not padding) or dropout_p > 0 or (is_causal and queries != keys)
    )
    # Every kernel takes a KeyPadding, but to make one the host must wait for the device.
    if padding and (mask.is_cpu or not takes_tensor_masks(backend)):
        mask = KeyPadding(mask[:, 0, 0].expand(query.size(0), keys))
    if is_causal:
        causal = Causal() if queries == keys else MaskFunction(_top_left)
        mask = causal if mask is None else causal & mask

    # The scope's defaults are not this call's, but can reach it only through what it leaves open.
    closed = cp is not None and layout is not None and around.router is None
    with (
        nullcontext()
        if closed
        else scope.entered(scope.Scope(layer=around.layer, stream=around.stream))
    ):
        out = attention(
            query,
            key,
            value,
            cp=cp,
            layout=layout,
            kv_layout=kv_layout,
            mask=mask,
            scale=scale,
            dropout_p=dropout_p,
            backend=backend,
        )
    out = out.transpose(1, 2).unflatten(0, batch) if dims > 4 else out.transpose(1, 2)
    return out.reshape(out.shape[-dims:]) if dims < 4 else out


def _top_left(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return column <= row


def _with_dims(tensor: Tensor, dims: int) -> Tensor:
    return tensor[(None,) * (dims - tensor.dim())] if tensor.dim() < dims else tensor


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    have = tensor.size(-3)
    return tensor if have == heads else tensor.repeat_interleave(heads // have, -3)


def _one_batch(tensor: Tensor, batch: torch.Size) -> Tensor:
    return tensor.expand(*batch, *tensor.shape[-3:]).flatten(0, -4)


def _backend(around: scope.Scope, general: bool) -> str:
    """The backend that keeps to `sdpa_kernel()`. A `general` call has a dense mask or dropout."""
    allowed = _allowed_kernels()
    if len(allowed) == len(_KERNELS) or _names(around.backend) <= _names(*allowed):
        return around.backend
    if around.backend not in ("auto", "native") or not allowed:
        refuse(
            f"backend {around.backend!r} was chosen{around.where}, but sdpa_kernel() allows only "
            f"{list(allowed)}; drop one of the two choices"
        )
        return around.backend
    return _best_of(allowed, general)


@_torch.compiler.assume_constant_result
def _allowed_kernels() -> tuple[str, ...]:
    return tuple([name for name, enabled in _KERNELS.items() if enabled()])


@_torch.compiler.assume_constant_result
def _best_of(allowed: tuple[str, ...], general: bool) -> str:
    available = available_backends() if len(allowed) > 1 else []
    usable = [name for name in allowed if _names(name).intersection(available)]
    return (usable or allowed)[-1 if general else 0]


def _names(*choices: str) -> set[str]:
    """The backends that these names or aliases stand for."""
    return {name for choice in choices for name in ALIASES.get(choice, (choice,))}
