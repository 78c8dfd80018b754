"""torch's common operations, by rule. An operation with no rule gathers its operands first."""

from __future__ import annotations

from functools import partial

from seqweave import _torch
from seqweave.attention import attention
from seqweave.sharded.rulebook import Function, rule
from seqweave.sharded.rules import (
    attention_calls,
    elementwise,
    metadata,
    products,
    reductions,
    shapes,
)
from seqweave.sharded.rules.elementwise import along
from seqweave.sharded.tensor import dry_run

_ARITHMETIC = """
    abs add addcdiv addcmul atan bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max
    clamp_min clip cos div erf exp exp2 expm1 floor floor_divide fmod leaky_relu lerp log log10
    log1p log2 logical_and logical_not logical_or masked_fill mul nan_to_num neg pow reciprocal relu
    remainder round rsqrt sigmoid sign sin sqrt square sub tanh true_divide trunc
"""

# Each name stands for the method, the attribute and the functions that torch has under it.
TABLE: list[tuple[Function, str]] = [
    (elementwise.pointwise, _ARITHMETIC),
    (elementwise.pointwise, "elu gelu hardswish hardtanh logsigmoid mish relu6 silu softplus"),
    (elementwise.pointwise, "eq ge gt le lt ne isfinite isinf isnan maximum minimum where"),
    (elementwise.pointwise, "complex conj imag polar real resolve_conj"),
    (elementwise.pointwise, "__eq__ __invert__ __and__ __or__ __xor__ __floordiv__ __pow__"),
    (elementwise.pointwise, "__rdiv__ __rpow__ __rsub__"),
    (elementwise.in_place, " ".join(f"{name}_" for name in _ARITHMETIC.split())),
    (elementwise.in_place, "copy_ fill_ zero_ __iand__ __ior__"),
    (elementwise.convert, "bfloat16 bool double float half int long cpu cuda to type type_as"),
    (elementwise.convert, "clone data detach empty_like full_like ones_like zeros_like"),
    (shapes.contiguous, "contiguous"),
    (elementwise.dropout, "dropout"),
    (elementwise.random_like, "rand_like randn_like"),
    (elementwise.random_fill, "normal_ uniform_"),
    (elementwise.lookup, "nn.functional.embedding"),
    (partial(elementwise.on_last, features=0), "view_as_real"),
    (elementwise.on_last, "view_as_complex"),
    (elementwise.linear, "linear"),
    (elementwise.normalization, "layer_norm rms_norm"),
    (along(0), "argmax argmin cumsum index_select log_softmax logsumexp prod softmax std var"),
    (along(0, across=reductions.total), "sum"),
    (along(0, across=reductions.mean), "mean"),
    (along(0, across=reductions.truth), "all any"),
    (along(0, across=reductions.extreme), "amax amin"),
    (reductions.max_or_min, "max min"),
    (along(0, default=0), "select unbind"),
    (along(0, default=-1), "argsort glu sort"),
    (along(1), "norm repeat_interleave roll vector_norm"),
    (along(1, default=1), "normalize"),
    (along(1, default=-1), "topk"),
    (along(1, default=0, across=shapes.split_tokens), "chunk split split_with_sizes tensor_split"),
    (shapes.reshape, "flatten reshape reshape_as squeeze unflatten unsqueeze view view_as"),
    (shapes.permute, "T mT movedim permute swapaxes t"),
    (shapes.transpose, "transpose"),
    (shapes.expand, "broadcast_to expand expand_as"),
    (shapes.repeat, "repeat tile"),
    (shapes.cat, "cat concat concatenate"),
    (shapes.stack, "stack"),
    (shapes.narrow, "narrow"),
    (shapes.getitem, "__getitem__"),
    (shapes.setitem, "__setitem__"),
    (products.matmul, "__matmul__ bmm matmul mm"),
    (products.add_product, "addmm baddbmm"),
    (products.einsum, "einsum"),
    (products.outer, "outer"),
    (attention_calls.sdpa, "scaled_dot_product_attention"),
    (attention_calls.multi_head, "multi_head_attention_forward"),
    (metadata.shape, "shape size"),
    (dry_run, "__len__ nelement numel"),
    (metadata.stride, "stride"),
    (metadata.is_contiguous, "is_contiguous"),
    (metadata.as_strided, "as_strided"),
    (metadata.of_shard, "device dim dtype element_size get_device layout ndim ndimension __hash__"),
    (metadata.of_shard, "is_complex is_cpu is_cuda is_floating_point is_inference"),
    (metadata.of_shard, "is_meta is_nested is_sparse"),
    (metadata.of_shard, "new_empty new_full new_ones new_zeros"),
    (metadata.new_tensor, "new_tensor"),
    (
        metadata.of_shard,
        f"{_torch.dispatch.TENSOR_HISTORY} grad grad_fn is_leaf output_nr register_hook",
    ),
    (metadata.of_shard, "requires_grad requires_grad= requires_grad_ retain_grad"),
    (metadata.describe, "__format__ __repr__"),
    (metadata.deep_copy, "__deepcopy__"),
    (metadata.backward, "autograd.backward backward"),
    (metadata.memory, "data_ptr untyped_storage"),
    (metadata.refuse, "autograd.grad data="),
]

for implementation, names in TABLE:
    rule(names)(implementation)
rule("__eq__ __ne__ ne")(metadata.unlike)
rule(attention)(attention_calls.attention)


def register_first() -> None:
    """After all other modules, so that the common case passes no rule on its way."""
    rule("__getitem__")(shapes.last_features)
