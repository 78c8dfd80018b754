"""PyTorch's fused flash kernel for the CPU."""

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.backends import hardware
from seqweave.backends.protocol import Backend, Options, Request, at_least_float32, heads_first

_WIDEST_VECTOR = 16  # floats
_FAR_APART = 2048  # bytes from one key of a head to the next; such rows evict each other from cache
_WORTH_COPYING = 512  # queries that read each key


class CpuFlash(Backend):
    name = "cpu_flash"
    takes_bias = broadcasts_bias = True

    def refusal(self, request: Request) -> str | None:
        if (platform := hardware.of(request.device).platform) != "cpu":
            return f"it runs on the CPU, not on {platform}"
        if request.head_size != request.value_size:
            return "it needs one head size for keys and values"
        if request.scale <= 0:
            return "it needs a positive scale"  # its causal form gives NaN otherwise
        return None

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # In 16 bits the kernel misses the 1 ULP bound, and on AVX2 its backward is 9 times slower.
        return at_least_float32(dtype)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        bias = options.bias
        if bias is None and key.size(1) < _WIDEST_VECTOR:
            # With so few keys and no bias, the kernel takes a row of NaN for a hidden one.
            bias = query.new_zeros(1, 1, 1, key.size(1))
        out, lse = _torch.kernels.cpu_flash_attention(
            *_operands(query, key, value),
            is_causal=options.causal,
            attn_mask=bias,
            scale=options.scale,
        )
        return out.transpose(1, 2), lse

    def backward(
        self,
        grad_out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = _torch.kernels.cpu_flash_attention_backward(
            grad_out.transpose(1, 2),
            *_operands(query, key, value),
            out.transpose(1, 2),
            lse,
            dropout_p=0.0,
            is_causal=options.causal,
            attn_mask=options.bias,
            scale=options.scale,
        )
        grad_query, grad_key, grad_value = heads_first(*grads)
        return grad_query, grad_key, grad_value


def _operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the kernel's order of dimensions, with each head's K/V in one run if that pays."""
    query, key, value = heads_first(query, key, value)
    _, heads, rows, _ = query.shape
    if heads * rows >= _WORTH_COPYING * key.size(1):
        key, value = (
            each.contiguous() if each.stride(2) * each.itemsize >= _FAR_APART else each
            for each in (key, value)
        )
    return query, key, value
