"""aten's attention kernels."""

from __future__ import annotations

from seqweave._torch.names import private

cpu_flash_attention = private("torch:_scaled_dot_product_flash_attention_for_cpu")
cpu_flash_attention_backward = private(
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
)
cuda_flash_attention = private("torch:ops.aten._flash_attention_forward.default")
cuda_flash_attention_backward = private("torch:ops.aten._flash_attention_backward.default")
sdpa_flash = private("torch:ops.aten._scaled_dot_product_flash_attention.default")
sdpa_flash_backward = private("torch:ops.aten._scaled_dot_product_flash_attention_backward.default")
sdpa_efficient = private("torch:ops.aten._scaled_dot_product_efficient_attention.default")
sdpa_efficient_backward = private(
    "torch:ops.aten._scaled_dot_product_efficient_attention_backward.default"
)
sdpa_cudnn = private("torch:ops.aten._scaled_dot_product_cudnn_attention.default")
sdpa_cudnn_backward = private("torch:ops.aten._scaled_dot_product_cudnn_attention_backward.default")

# torch's own, whatever has been assigned to `torch.nn.functional.scaled_dot_product_attention`.
BUILTIN_SDPA = private("torch:_C._nn.scaled_dot_product_attention")

# The functions of torch.nn.attention.flex_attention that walk a BlockMask's lists under vmap.
FLEX_LIST_FUNCTIONS = "_transpose_ordered", "_ordered_to_dense"
# The higher-order op in which `flex_attention` ends, eager or compiled.
flex_attention_op = private("torch._higher_order_ops:flex_attention")
