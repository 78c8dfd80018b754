"""One-process float64 attention, written apart from the library, and a comparison against it."""

import math

import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqweave as sw

EXACT = {"atol": 1e-10, "rtol": 1e-9}


def reference(query, key, value, mask=None, scale=None, softcap=None, sinks=None):
    """`mask` is a bool or additive tensor. Returns the output and the LSE."""
    query, key, value = (tensor.double().transpose(1, 2) for tensor in (query, key, value))
    repeats = query.size(1) // key.size(1)
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    sink = scores.new_full((), -math.inf) if sinks is None else sinks.double()[:, None, None]
    scores = torch.cat([scores, sink.expand(*scores.shape[:3], 1)], -1)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return (weights[..., :-1] @ value).transpose(1, 2), scores.detach().logsumexp(-1)


def causal(queries, keys=None):
    keys = queries if keys is None else keys
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def inputs(length, keys=None, *, batch=2, heads=4, kv_heads=2, size=8, value_size=None, dtype=None):
    keys = length if keys is None else keys
    shapes = (length, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size or size)
    return [torch.randn(batch, *shape, dtype=dtype or torch.float64) for shape in shapes]


def configs(ranks, methods=("p2p",)):
    """Every way to factor the ranks into the three degrees."""
    return [
        sw.ContextParallelConfig(ulysses, ring, ranks // ulysses // ring, method)
        for ulysses in range(1, ranks + 1)
        for ring in range(1, ranks + 1)
        if ranks % (ulysses * ring) == 0
        for method in methods
    ]


def contexts(ranks, methods=("p2p",)):
    return [sw.ContextParallel(config) for config in configs(ranks, methods)]


def gradient(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def summed(tensor):
    tensor = tensor.clone()
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def compare(
    cp, tensors, layout, kv_layout=None, *, dense=None, close=EXACT, attend=sw.attention, **keywords
):
    """Shard whole tensors, attend, and check output, LSE and gradients. All ranks share a seed.

    `dense` is the reference's own statement of the mask. Each rank has its own upstream gradient,
    as the objective is the sum of the ranks' losses.
    """
    keys_at = cp.positions(kv_layout or layout)
    positions = cp.positions(layout), keys_at, keys_at
    sinks = keywords.pop("sinks", None)
    whole = [tensor.double().clone().requires_grad_() for tensor in tensors]
    shards = [t[:, at].clone().requires_grad_() for t, at in zip(tensors, positions, strict=True)]
    own_sinks, whole_sinks = (
        None if sinks is None else sinks.clone().requires_grad_() for _ in "12"
    )
    shared = {name: keywords[name] for name in ("scale", "softcap") if name in keywords}
    expected, expected_lse = reference(*whole, dense, sinks=whole_sinks, **shared)

    out, lse = attend(
        *shards,
        cp=cp,
        layout=layout,
        kv_layout=kv_layout,
        sinks=own_sinks,
        return_lse=True,
        **keywords,
    )
    assert out.dtype == tensors[0].dtype and not lse.requires_grad
    assert_close(out.double(), expected[:, positions[0]], **close)
    assert_close(lse.double(), expected_lse[:, :, positions[0]], **close)

    upstream = torch.randn(cp.size, *expected.shape, dtype=out.dtype)[cp.rank][:, positions[0]]
    out.backward(upstream)
    spread = torch.zeros_like(expected).index_copy(1, positions[0], upstream.double())
    expected.backward(summed(spread) if cp.size > 1 else spread)
    for name, shard, tensor, at in zip("qkv", shards, whole, positions, strict=True):
        spread = torch.zeros_like(tensor).index_copy(1, at, shard.grad.double())
        total = summed(spread) if cp.size > 1 else spread
        assert_close(total, gradient(tensor), **close, msg=lambda text, n=name: f"d{n}: {text}")
    if sinks is not None:
        total = summed(own_sinks.grad) if cp.size > 1 else own_sinks.grad
        assert_close(total.double(), whole_sinks.grad.double(), **close)
    return out
