"""aten's attention kernels."""

from __future__ import annotations

from typing import Any

import torch
import torch._higher_order_ops
import torch.utils.checkpoint
from torch import Tensor


def cpu_flash_attention(*tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return torch._scaled_dot_product_flash_attention_for_cpu(*tensors, **options)


_aten = torch.ops.aten
cpu_flash_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cuda_flash_attention = _aten._flash_attention_forward.default
cuda_flash_attention_backward = _aten._flash_attention_backward.default
sdpa_flash = _aten._scaled_dot_product_flash_attention.default
sdpa_flash_backward = _aten._scaled_dot_product_flash_attention_backward.default
sdpa_efficient = _aten._scaled_dot_product_efficient_attention.default
sdpa_efficient_backward = _aten._scaled_dot_product_efficient_attention_backward.default
sdpa_cudnn = _aten._scaled_dot_product_cudnn_attention.default
sdpa_cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward.default

# torch's own, whatever has been assigned to `torch.nn.functional.scaled_dot_product_attention`.
BUILTIN_SDPA = torch._C._nn.scaled_dot_product_attention

# The functions of torch.nn.attention.flex_attention that walk a BlockMask's lists under vmap.
FLEX_LIST_FUNCTIONS = "_transpose_ordered", "_ordered_to_dense"


def flex_attention_op() -> Any:
    """The higher-order op in which `flex_attention` ends, eager or compiled."""
    return torch._higher_order_ops.flex_attention
