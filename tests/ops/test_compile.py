from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from tests.reference import causal, compare, contexts, inputs, reference


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def same_document(lengths):
    number = torch.repeat_interleave(torch.tensor(lengths))
    return number[:, None] == number


def ring(ranks):
    return sw.ContextParallel(sw.ContextParallelConfig(ring_degree=ranks))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("built", ["inside", "outside"])
def test_new_lengths_compile_once(ranks, backend, built):
    def inside(q, k, v, length, cp, return_lse, **_):
        layout = sw.Layout.zigzag(length, cp.size)
        return sw.attention(q, k, v, cp=cp, layout=layout, is_causal=True, return_lse=return_lse)

    cp = ring(ranks)
    attend = compiled(inside if built == "inside" else sw.attention, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (131, 256, 256, 77):
            extra = {"length": length} if built == "inside" else {"is_causal": True}
            layout = sw.Layout.zigzag(length, ranks)
            compare(cp, inputs(length), layout, dense=causal(length), attend=attend, **extra)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("given", ["mask", "tensor", "list"])
def test_new_document_boundaries_compile_once(ranks, given):
    def step(q, k, v, documents):
        mask = documents if given == "mask" else sw.Documents(documents)
        layout = sw.Layout.balanced(q.size(1), cp.size, mask & sw.Causal())
        shards = [cp.shard(tensor, layout) for tensor in (q, k, v)]
        out = sw.attention(*shards, cp=cp, layout=layout, mask=mask, is_causal=True)
        return cp.unshard(out, layout)

    cp, step = ring(ranks), compiled(step, dynamic=True)
    steps = [[10, 30, 20], [45, 5, 10], [1, 1, 58], [20, 20, 37]]
    steps += [] if given == "list" else [[7] * 9, [30, 31]]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in steps:
            tensors = [t.requires_grad_() for t in inputs(sum(lengths), heads=4, kv_heads=2)]
            documents = {"mask": sw.Documents, "tensor": torch.tensor, "list": list}[given](lengths)
            out = step(*tensors, documents)
            expected, _ = reference(*tensors, same_document(lengths) & causal(sum(lengths)))
            assert_close(out, expected)
            got = cp.unshard(torch.autograd.grad(out.square().sum(), tensors[1])[0][None], dim=0)
            assert_close(got.mean(0), torch.autograd.grad(expected.square().sum(), tensors[1])[0])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("built", ["inside", "outside"])
def test_every_mask_compiles_under_every_strategy(ranks, built):
    def build():
        near = sw.SlidingWindow(3, 1) | sw.Spans([[(2, 9)], []]) | sw.BlockSparse(blocks, 8)
        thinned = sw.MaskFunction(lambda b, h, i, j: (i + j + h) % stride > 0)
        return bias & (near & sw.Documents([15, 6]) & sw.KeyPadding(valid) & thinned)

    def attend(*shards, mask, **keywords):
        return sw.attention(*shards, mask=build() if built == "inside" else mask, **keywords)

    blocks, valid = torch.rand(3, 3) < 0.4, torch.rand(2, 21) < 0.8
    bias, stride = torch.randn(4, 21, 21, dtype=torch.float64), torch.tensor(5)
    i, j = torch.arange(21)[:, None], torch.arange(21)
    spans = torch.stack([(i >= 2) & (i < 9) & (j >= 2) & (j < 9), i + j < 0])[:, None]
    twin = ((i - 3 <= j) & (j <= i + 1)) | spans | blocks[i // 8, j // 8]
    twin = twin & same_document([15, 6]) & valid[:, None, None]
    dense = torch.where(twin & ((i + j + torch.arange(4)[:, None, None]) % 5 > 0), bias, -torch.inf)
    attend = compiled(attend)
    for cp in contexts(ranks):
        extras = {"softcap": 3.0, "sinks": torch.randn(4, dtype=torch.float64), "mask": build()}
        compare(cp, inputs(21), sw.Layout.zigzag(21, ranks), dense=dense, attend=attend, **extras)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_joint_tokens_and_no_layout_compile(ranks, backend):
    def attend(q, k, v, *joint):
        out = sw.attention(q, k, v, cp=cp, joint=sw.Joint(*joint, strategy="rear"))
        return cp.unshard(out[:, :-3]), out[:, -3:]

    cp = ring(ranks)
    whole, joint = inputs(11), [tensor.requires_grad_() for tensor in inputs(3)]
    out = torch.cat(compiled(attend, backend=backend)(*map(cp.shard, whole), *joint), 1)
    expected, _ = reference(*(torch.cat(pair, 1) for pair in zip(whole, joint, strict=True)))
    assert_close(out, expected)
    got, wanted = (torch.autograd.grad(each.square().sum(), joint) for each in (out, expected))
    for ours, theirs in zip(got, wanted, strict=True):
        assert_close(cp.unshard(ours[None], dim=0).mean(0), theirs)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_unused_call_still_communicates(ranks, backend):
    def attend(q, k, v):
        out = sw.attention(q, k, v, cp=cp)
        return out if cp.rank == 0 else q + 1

    cp, whole = sw.ContextParallel(timeout=60), inputs(9)
    out = compiled(attend, backend=backend)(*map(cp.shard, whole))
    assert_close(out, cp.shard(reference(*whole)[0] if cp.rank == 0 else whole[0] + 1))


@pytest.mark.ranks(3)
def test_bad_input_raises_a_value_error_on_every_rank(ranks):
    cp = ring(ranks)
    q, k, v = inputs(6)
    with pytest.raises(ValueError, match="rank 1: query must be 4-D"):
        compiled(sw.attention)(q[0] if cp.rank == 1 else q, k, v, cp=cp)
    with pytest.raises(ValueError, match="needs layout="):
        compiled(sw.attention)(q, k, v, cp=cp, is_causal=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_dropout_replays_under_a_compiled_checkpoint(ranks, backend):
    cp = ring(ranks)
    q, k, _ = inputs(8, batch=1, heads=1, kv_heads=1)
    v = cp.shard(torch.eye(8, dtype=torch.float64)[None, :, None]).requires_grad_()
    attend = partial(sw.attention, cp=cp, dropout_p=0.5)
    step = compiled(lambda *x: checkpoint(attend, *x, use_reentrant=False), backend=backend)
    weights = step(cp.shard(q), cp.shard(k), v)
    weights.sum().backward()
    assert_close(cp.unshard(v.grad)[0, :, 0, 0], cp.unshard(weights.detach())[0, :, 0].sum(0))


def test_the_backend_context_is_traced():
    def attend(q, k, v):
        with sw.attention_backend("math"):
            return sw.Attention(causal=True, cp=cp)(q, k, v)

    cp, tensors = sw.ContextParallel(), inputs(9)
    with cp.record() as record:
        assert_close(compiled(attend)(*tensors), reference(*tensors, causal(9))[0])
    assert [call.backend for call in record.kernel_calls] == ["math"]


def traffic_and_saved(cp, attend, tensors, layout):
    shards, saved = [cp.shard(each, layout).requires_grad_() for each in tensors], []

    def note(tensor):
        saved.append(tensor.nbytes)
        return tensor

    with cp.record() as record:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = attend(*shards, cp=cp, layout=layout, is_causal=True)
        out.sum().backward()
    return record.bytes_sent, sum(saved)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("degrees", "backend"),
    [
        ((4, 1), "aot_eager"),
        pytest.param((2, 2), "aot_eager", marks=pytest.mark.slow),
        pytest.param(None, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_ulysses_sends_and_saves_what_eager_mode_does(ranks, degrees, backend):
    cp = sw.ContextParallel(degrees and sw.ContextParallelConfig(*degrees), cluster="8xH100")
    attend = compiled(sw.attention, backend=backend, dynamic=True)
    # In the last, a rank's query heads may need more K/V heads than there is room for.
    for length, heads, kv_heads in (64, 12, 4), (61, 12, 2), (37, 12, 3):
        tensors = inputs(length, heads=heads, kv_heads=kv_heads)
        layout = sw.Layout.zigzag(length, ranks)
        compare(cp, tensors, layout, dense=causal(length), attend=attend, is_causal=True)
        ours, eager = (traffic_and_saved(cp, f, tensors, layout) for f in (attend, sw.attention))
        assert ours[0] == eager[0] or kv_heads == 3
        assert ours[1] < 1.05 * eager[1] or kv_heads < 4


@pytest.mark.ranks(2)
def test_a_compiled_checkpoint_around_ulysses_saves_no_received_rows(ranks):
    def attend(x, **keywords):
        return sw.attention(x.sin(), x.cos(), x.tanh(), **keywords)

    cp = sw.ContextParallel(sw.ContextParallelConfig(ranks), cluster="8xH100")
    x, layout = inputs(64)[0], sw.Layout.contiguous(64, ranks)
    step = compiled(lambda x, **keywords: checkpoint(attend, x, use_reentrant=False, **keywords))
    _, saved = traffic_and_saved(cp, step, [x], layout)
    assert saved < 2.5 * cp.shard(x).nbytes  # its input, the output and the LSE


class Block(torch.nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        return torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


@pytest.mark.ranks(2)
def test_a_compiled_models_ulysses_sends_what_eager_mode_does(ranks):
    cp = sw.ContextParallel(sw.ContextParallelConfig(ranks), cluster="8xH100")
    model, x, found = torch.nn.Sequential(Block(32, 96)), torch.randn(1, 16, 32), []
    (expected,) = torch.autograd.grad(model(x).square().sum(), model[0].weight)
    sw.enable_parallelism(model, cp)
    for run in model, compiled(model):
        with cp.record() as record:
            (grad,) = torch.autograd.grad(run(x).square().sum(), model[0].weight)
        assert_close(grad, expected)
        found.append(sum(each.sent for each in record.transfers if "backward" in each.operation))
    assert found[0] == found[1] > 0


@pytest.mark.ranks(2)
def test_inductor_cannot_swap_two_exchanges():
    """It orders nodes by the memory that they need, which differs between the ranks."""
    from torch._inductor import config

    cp, layout, whole = sw.ContextParallel(), sw.Layout.contiguous(6, 2), torch.randn(2, 1, 6, 4)

    def last_first(nodes):
        return nodes[0].scheduler.topological_sort_schedule(nodes[::-1]) if cp.rank else nodes

    both = compiled(lambda *shards: [cp.unshard(x, layout) for x in shards], backend="inductor")
    with config.patch(
        _post_fusion_custom_pass=last_first, reorder_for_peak_memory=False, fx_graph_cache=False
    ):
        assert_close(both(*(cp.shard(each, layout) for each in whole)), list(whole))
