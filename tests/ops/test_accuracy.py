import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import seqweave as sw
from tests.reference import causal, compare, contexts, inputs, reference

METHODS = ("p2p", "alltoall", "allgather")


def ulps(got, exact):
    """The largest error, in units of the last place of bfloat16 at the exact value."""
    return ((got.double() - exact).abs() / 2 ** (exact.abs().log2().floor() - 7)).max()


def relative(got, exact):
    return (got.double() - exact).norm() / exact.double().norm()


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_uniform_inputs_meet_the_bounds(ranks, compiled):
    torch.compiler.reset()
    attend = sw.attention
    if compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    length = 256 * ranks
    for dtype, is_causal in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        tensors = [torch.rand(2, length, 2, 32).to(dtype) for _ in "qkv"]
        whole = [tensor.double().requires_grad_() for tensor in tensors]
        out, _ = reference(*whole, causal(length) if is_causal else None)
        truths = out.detach(), *torch.autograd.grad(out.sum(), whole)
        close = {"atol": 2e-6, "rtol": 1e-5}
        if dtype == torch.bfloat16:
            close = {"atol": 1e-2, "rtol": 8e-3}
        layouts = sw.Layout.contiguous(length, ranks), sw.Layout.zigzag(length, ranks)
        for layout, method, backward in itertools.product(layouts, METHODS, (False, True)):
            config = sw.ContextParallelConfig(ring_degree=ranks, rotate_method=method)
            cp = sw.ContextParallel(config)
            shards = [cp.shard(tensor, layout).requires_grad_(backward) for tensor in tensors]
            with torch._dynamo.config.patch(recompile_limit=16):
                out = attend(*shards, cp=cp, layout=layout, is_causal=is_causal)
            results = [out, *torch.autograd.grad(out.sum(), shards)] if backward else [out]
            for name, got, truth in zip(("out", "dq", "dk", "dv"), results, truths, strict=False):
                assert_close(got.double(), cp.shard(truth, layout), **close)
                if dtype == torch.bfloat16 and name in ("out", "dv"):
                    assert ulps(got, cp.shard(truth, layout)) <= 1


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_errors_are_small_and_do_not_grow_with_the_ranks(ranks, dtype):
    def errors(cp, layout):
        shard = (lambda tensor: cp.shard(tensor, layout)) if cp else torch.clone
        shards = [shard(tensor).requires_grad_() for tensor in tensors]
        out = sw.attention(*shards, cp=cp, layout=layout)
        results = out, *torch.autograd.grad(out, shards, shard(upstream))
        pairs = zip(results, truths, strict=True)
        return torch.stack([relative(got, shard(truth)) for got, truth in pairs])

    for length in (128, 256):
        *tensors, upstream = (torch.randn(1, length, 4, 64).to(dtype) for _ in range(4))
        whole = [tensor.double().requires_grad_() for tensor in tensors]
        out, _ = reference(*whole)
        truths = out, *torch.autograd.grad(out, whole, upstream.double())
        for cp in contexts(ranks):
            ours = errors(cp, sw.Layout.contiguous(length, ranks))
            assert (ours < 2e-2).all() and (ours < 2 * errors(None, None)).all()


@pytest.mark.ranks(2, 3, 4)
def test_a_two_layer_bfloat16_model_follows_its_one_rank_run(ranks):
    def run(x, **keywords):
        for project, mix in layers:
            q, k, v = project(x).unflatten(-1, (3, 4, 16)).unbind(2)
            x = x + mix(sw.Attention(causal=True)(q, k, v, **keywords).flatten(2))
        return x

    layers = [[nn.Linear(64, width).bfloat16() for width in (192, 64)] for _ in range(2)]
    x, upstream = torch.randn(2, 2, 100, 64).bfloat16().unbind()
    expected = run(x.requires_grad_())
    (expected_grad,) = torch.autograd.grad(expected, x, upstream)
    layout = sw.Layout.zigzag(100, ranks)
    for cp in contexts(ranks):
        shard = cp.shard(x, layout)
        out = run(shard, cp=cp, layout=layout)
        (grad,) = torch.autograd.grad(out, shard, cp.shard(upstream, layout))
        assert_close(out, cp.shard(expected, layout), atol=5e-2, rtol=0)
        assert_close(grad, cp.shard(expected_grad, layout), atol=5e-2, rtol=0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("order", [1, -1])
def test_logits_far_apart_merge_without_overflow(ranks, order):
    query, key, value = inputs(6, heads=1, kv_heads=1, size=4, dtype=torch.float32)
    levels = torch.tensor([0, 0, 100, 100, 200, 200][::order])[:, None, None]
    tensors = query * 0.01 + 0.5, key + levels, value
    for cp in contexts(ranks):
        compare(cp, tensors, sw.Layout.contiguous(6, ranks), close={"atol": 2e-2, "rtol": 1e-4})
        out = sw.attention(*map(cp.shard, tensors), cp=cp)
        assert_close(out.double(), cp.shard(reference(*tensors)[0]), atol=1e-4, rtol=0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["auto", "math"])
def test_rows_that_see_nothing_at_first_or_at_all(ranks, backend):
    owner = torch.arange(12) // 4
    visible = owner[:, None] != owner  # a rank starts with its own keys
    visible[::3] = False
    for cp, mask in itertools.product(contexts(ranks), (visible, sw.BlockSparse(visible, 1))):
        layout = sw.Layout.contiguous(12, ranks)
        out = compare(cp, inputs(12), layout, mask=mask, dense=visible, scale=0.9, backend=backend)
        assert not cp.unshard(out, layout)[:, ::3].any()


@pytest.mark.ranks(3)
def test_equal_runs_are_bit_identical(ranks):
    tensors, mask = inputs(300, dtype=torch.float32), sw.Documents([7] * 20 + [160])
    layout = sw.Layout.balanced(300, ranks, mask)
    for cp in contexts(ranks):
        shards = [cp.shard(tensor, layout).requires_grad_() for tensor in tensors]
        runs = []
        for _ in range(2):
            out = sw.attention(*shards, cp=cp, layout=layout, mask=mask)
            runs.append((out, *torch.autograd.grad(out.square().sum(), shards)))
        assert all(map(torch.equal, *runs))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["auto", "math"])
@pytest.mark.parametrize("length", [6, 60, 402])
def test_nan_in_a_visible_input_reaches_the_output(ranks, backend, length):
    layout = sw.Layout.zigzag(length, ranks)
    for cp, poisoned, token in itertools.product(contexts(ranks), range(3), (0, length - 1)):
        for mask in (None, sw.Documents([length // 3] * 3)):
            tensors = inputs(length, batch=1, heads=2, dtype=torch.float32)
            tensors[poisoned][0, token, 1, 3] = torch.nan
            size = length // 3 if mask is not None else length
            parts = zip(*(tensor.split(size, 1) for tensor in tensors), strict=True)
            expected = torch.cat([reference(*part)[0] for part in parts], 1)
            shards = (cp.shard(tensor, layout) for tensor in tensors)
            out = sw.attention(*shards, cp=cp, layout=layout, mask=mask, backend=backend)
            reached = cp.shard(expected.isnan(), layout)
            assert out[reached].isnan().all()
            # As on one device, a NaN may also cross a mask within one kernel call.
            assert mask is not None or not out[~reached].isnan().any()
