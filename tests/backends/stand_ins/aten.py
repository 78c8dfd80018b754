"""CPU kernels for PyTorch's GPU attention ops. The dispatcher holds calls to the real schemas."""

import math
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.functional import pad

from tests.backends.stand_ins.core import (
    HALF,
    Flash,
    attend,
    band,
    calls,
    dense_lse,
    dropper,
    gradients,
    listed_blocks,
    negative_is_unlimited,
    readable,
    require,
    spread,
)


def _spare(count):
    return [torch.empty(0) for _ in range(count)]


def _flash(platform, a):
    require(platform == "cuda", "windows or varlen, which only CUDA has in this form")
    window = negative_is_unlimited(a.window_size_left, a.window_size_right)
    offsets, longest = (a.cum_seq_q, a.cum_seq_k), (a.max_q, a.max_k)
    return Flash((a.query, a.key, a.value), offsets, longest, a.scale, a.is_causal, window)


def _flash_attention_forward(platform, a):
    return *_flash(platform, a).forward(dropper(a.dropout_p)), *_spare(3)


def _flash_attention_backward(platform, a):
    require(a.rng_state.dtype == torch.uint64 and a.rng_state.shape == (2,), "an odd rng_state")
    drop = dropper(a.dropout_p, a.rng_state.view(torch.int64))
    return _flash(platform, a).backward(a.grad_out, a.out, a.logsumexp, drop)


def _sdpa_flash(a):
    require(not a.dropout_p, "dropout")
    inputs = [each.transpose(1, 2) for each in (a.query, a.key, a.value)]
    return Flash(inputs, (None, None), None, a.scale, a.is_causal, (None, None))


def _scaled_dot_product_flash_attention(platform, a):
    out, lse = _sdpa_flash(a).forward()
    return out.transpose(1, 2), lse, None, None, a.query.size(2), a.key.size(2), *_spare(3)


def _scaled_dot_product_flash_attention_backward(platform, a):
    _unpacked(a)
    grads = _sdpa_flash(a).backward(a.grad_out.transpose(1, 2), a.out.transpose(1, 2), a.logsumexp)
    return tuple(grad.transpose(1, 2) for grad in grads)


def _unpacked(a):
    require(a.cum_seq_q is None and a.cum_seq_k is None, "offsets, which select varlen")
    require((a.max_q, a.max_k) == (a.query.size(2), a.key.size(2)), "other tiles' lengths")


def _bias(a, dtypes):
    """Checks what the efficient and cuDNN kernels share. Their causal form is anchored top left."""
    readable(a.query, a.key, a.value, dtypes=dtypes)
    shape = *a.query.shape[:3], a.key.size(2)
    if a.attn_bias is None:
        return band(*shape[2:], None, 0 if a.is_causal else None, 0)
    readable(a.query, a.attn_bias, dtypes=dtypes)
    require(a.attn_bias.shape == shape and not a.is_causal, "a bias that must broadcast")
    return a.attn_bias.float()


def _efficient_bias(a):
    require(a.query.size(1) == a.key.size(1), "grouped heads")
    return _bias(a, (*HALF, torch.float32))


def _lse_padding(platform, a):
    return -a.query.size(2) % 32 if platform == "cuda" else 0


def _scaled_dot_product_efficient_attention(platform, a):
    drop = dropper(a.dropout_p)
    out, lse = attend(a.query, a.key, a.value, a.scale, _efficient_bias(a), empty=0, drop=drop)
    lse = pad(lse, (0, _lse_padding(platform, a)), value=math.inf)
    return out, lse if a.compute_log_sumexp else lse[..., :0], *_spare(2)


def _scaled_dot_product_efficient_attention_backward(platform, a):
    batch, heads, queries, _ = a.query.shape
    dense_lse(a.logsumexp, (batch, heads, queries + _lse_padding(platform, a)))
    require(a.logsumexp[..., queries:].isposinf().all(), "an LSE that is not padded with +inf")
    require(a.out.stride(2) == heads * a.out.size(3), "an output that is not stored BSHD")
    require(a.grad_input_mask == [True, True, True, False], "another set of gradients")
    given = a.query, a.key, a.value, a.out, a.logsumexp[..., :queries]
    drop = dropper(a.dropout_p, (a.philox_seed, a.philox_offset))
    return *gradients(a.grad_out_, *given, a.scale, _efficient_bias(a), drop=drop), None


def _cudnn_bias(platform, a):
    require(platform == "cuda" and a.key.size(2) > 1, "one key")
    require(a.query.size(2) > 1, "one query")
    require(not a.dropout_p, "dropout")
    return _bias(a, HALF)


def _scaled_dot_product_cudnn_attention(platform, a):
    out, lse = attend(a.query, a.key, a.value, a.scale, _cudnn_bias(platform, a))
    lse = lse[..., None] if a.compute_log_sumexp else None
    return out, lse, None, None, a.query.size(2), a.key.size(2), *_spare(3)


def _scaled_dot_product_cudnn_attention_backward(platform, a):
    _unpacked(a)
    dense_lse(a.logsumexp, (*a.query.shape[:3], 1))
    fresh = torch.empty(a.out.transpose(1, 2).shape).transpose(1, 2).stride()
    require(a.out.stride() == a.grad_out.stride() == fresh, "strides that its plan cache omits")
    given = a.query, a.key, a.value, a.out, a.logsumexp[..., 0]
    return gradients(a.grad_out, *given, a.scale, _cudnn_bias(platform, a))


def by_name(op, kernel):
    """A kernel for the op that gets its arguments as one namespace, with defaults filled in."""

    def implementation(*positional, **keywords):
        arguments = op._schema.arguments
        defaults = {each.name: each.default_value for each in arguments}
        given = dict(zip(defaults, positional, strict=False))
        bound = SimpleNamespace(**defaults | given | keywords)
        calls[op.__name__.removesuffix(".default")] += 1
        return kernel(bound)

    return implementation


def install(library, platform):
    for kernel in (
        _flash_attention_forward,
        _flash_attention_backward,
        _scaled_dot_product_flash_attention,
        _scaled_dot_product_flash_attention_backward,
        _scaled_dot_product_efficient_attention,
        _scaled_dot_product_efficient_attention_backward,
        _scaled_dot_product_cudnn_attention,
        _scaled_dot_product_cudnn_attention_backward,
    ):
        op = getattr(torch.ops.aten, kernel.__name__).default
        library.impl(op, by_name(op, partial(kernel, platform)), "CPU")


def flex_attention(
    query,
    key,
    value,
    score_mod=None,
    block_mask=None,
    scale=None,
    enable_gqa=False,
    return_lse=False,
    kernel_options=None,
    *,
    return_aux=None,
):
    """Differentiable in its output and its LSE, like the real one."""
    calls["flex_attention"] += 1
    require(min(query.size(3), value.size(3)) >= 16, "a head size below 16")
    require(enable_gqa or query.size(1) == key.size(1), "grouped heads")
    require(return_aux.lse and not return_lse, "no request for the LSE")
    key, value = (t.repeat_interleave(query.size(1) // key.size(1), 1) for t in (key, value))
    scores = query.float() @ key.float().mT * scale
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *indices)
    if block_mask is not None:
        require(block_mask.shape[2:] == scores.shape[2:], "a block mask for other lengths")
        size, tiles = block_mask.BLOCK_SIZE, kernel_options or {}
        require(size[0] % tiles.get("BLOCK_M", 128) == 0, "tiles that do not divide the blocks")
        if query.requires_grad and torch.is_grad_enabled():
            require(size == (128, 128) and block_mask.q_indices is not None, "no backward")
        partial, full = (
            spread(listed_blocks(counts.contiguous(), lists.contiguous()), size, *scores.shape[2:])
            for counts, lists in (
                (block_mask.kv_num_blocks, block_mask.kv_indices),
                (block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
            )
        )
        require(not (partial & full).any(), "a block in both lists")
        calls["flex_pairs"] += int((partial | full).expand_as(scores).sum())
        scores = scores.masked_fill(~(full | partial & block_mask.mask_mod(*indices)), -math.inf)
    blind = (scores * math.log2(math.e)).isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    out = scores.softmax(-1).masked_fill(blind, 0) @ value.float()
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return out.to(query.dtype), SimpleNamespace(lse=lse, max_scores=None)
