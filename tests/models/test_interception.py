import copy

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from tests.models.models import (
    WIDTH,
    OwnAttention,
    SdpaAttention,
    Stack,
    assert_same_gradients,
    tokens,
    twins,
)
from tests.reference import EXACT, gradient, summed

KINDS = pytest.mark.parametrize("kind", [SdpaAttention, OwnAttention])
MODES = pytest.mark.parametrize("reentrant", [False, True])


def assert_on_shards(cp, layout, model, alone, run=None, **keywords):
    """`run` takes this rank's shard. Backward comes after it has returned."""
    model.zero_grad(), alone.zero_grad()
    x = tokens(layout.length)
    expected = alone(x, **keywords)
    found = cp.unshard((run or model)(cp.shard(x, layout), **keywords), layout)
    assert_close(found, expected, **EXACT)
    found.square().sum().backward(), expected.square().sum().backward()
    for each in model.parameters():  # as DDP would
        each.grad = summed(gradient(each)) / cp.size
    assert_same_gradients(model, alone)


@pytest.mark.ranks(3)
@KINDS
@pytest.mark.parametrize("compiled", [False, True])
def test_attention_inside_the_context_runs_on_shards(kind, compiled):
    cp, layout, model = sw.ContextParallel(), sw.Layout.zigzag(11, 3), Stack(kind)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    if compiled:
        run(cp.shard(tokens(11), layout))  # a graph of local attention must not be reused
    inside = sw.context_parallel(cp, layout)(run)
    assert_on_shards(cp, layout, model, copy.deepcopy(model), inside)


@pytest.mark.ranks(3)
def test_layouts_of_the_context():
    cp = sw.ContextParallel()
    query, key = torch.randn(2, 3, 7, 8).double(), torch.randn(2, 3, 10, 8).double()
    shard, expected = cp.shard(query, dim=2), scaled_dot_product_attention(query, key, key)
    with sw.context_parallel(cp):
        out = scaled_dot_product_attention(
            query=shard, key=cp.shard(key, dim=2), value=cp.shard(key, dim=2)
        )
        with pytest.raises(ValueError, match="needs layout="):
            scaled_dot_product_attention(shard, shard, shard, is_causal=True)
    assert_close(cp.unshard(out, dim=2), expected, **EXACT)

    layout = sw.Layout.contiguous(7, 3)
    with sw.context_parallel(cp, layout, kv_layout=sw.Layout.replicated(10, 3)):
        out = torch.ops.aten.scaled_dot_product_attention(shard, key, key)
        with pytest.raises(ValueError, match="pass this rank's shard"):
            scaled_dot_product_attention(query, key, key)
        with pytest.raises(ValueError, match="flex_attention ran without seqweave"):
            flex_attention(*[shard.float()] * 3)
    assert_close(cp.unshard(out, dim=2), expected, **EXACT)
    for wrong in [(None,), (cp, sw.Layout.zigzag(7, 2)), (cp, "zigzag")]:
        with pytest.raises(ValueError, match=r"must be|expected"), sw.context_parallel(*wrong):
            pass


@pytest.mark.ranks(3)
@KINDS
@MODES
def test_a_module_with_sharded_inputs_is_replayed_on_shards(kind, reentrant):
    cp, layout = sw.ContextParallel(), sw.Layout.zigzag(11, 3)
    model, alone = twins(Stack(kind, reentrant=reentrant), cp, layout=layout, sharded_inputs=True)
    assert_on_shards(cp, layout, model, alone)


@pytest.mark.ranks(3)
@KINDS
@MODES
def test_a_replay_out_of_reach_raises(kind, reentrant):
    cp, layout = sw.ContextParallel(), sw.Layout.zigzag(11, 3)
    model, x = Stack(kind, reentrant=reentrant), cp.shard(tokens(11), layout).requires_grad_()
    with (
        pytest.raises(ValueError, match="checkpoint whose replay"),
        sw.context_parallel(cp, layout),
    ):
        model(x)
    for context in (torch.no_grad, torch.inference_mode):
        with context(), sw.context_parallel(cp, layout):
            model(x)

    class Bypassing(nn.Sequential):
        def forward(self, x):
            heads = x.unflatten(-1, (4, -1))
            return checkpoint(self[0].attend, heads, heads, heads, None, use_reentrant=reentrant)

    if kind is SdpaAttention:  # the other kind attends in a module, which a replay enters again
        bypassing, _ = twins(Bypassing(kind(True)), cp, layout=layout, sharded_inputs=True)
        with pytest.raises(ValueError, match="checkpoint whose replay"):
            bypassing(x)


@pytest.mark.ranks(3)
@MODES
def test_a_compiled_function_in_an_eager_checkpoint_is_refused_too(reentrant):
    torch.compiler.reset()
    cp, x = sw.ContextParallel(), torch.randn(1, 2, 4, 8, requires_grad=True)
    attend = torch.compile(lambda x: scaled_dot_product_attention(x, x, x), backend="aot_eager")
    with pytest.raises(ValueError, match="checkpoint whose replay"), sw.context_parallel(cp):
        checkpoint(attend, x, use_reentrant=reentrant)


@pytest.mark.ranks(3)
@MODES
def test_a_context_inside_a_checkpoint_is_replayed(reentrant):
    cp, layout, model = sw.ContextParallel(), sw.Layout.zigzag(11, 3), Stack()

    def run(shard):
        inside = sw.context_parallel(cp, layout)(model)
        return checkpoint(inside, shard.requires_grad_(), use_reentrant=reentrant)

    assert_on_shards(cp, layout, model, copy.deepcopy(model), run)


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 8, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2).double()


@pytest.mark.ranks(3)
def test_torchs_own_transformer_layers():
    cp, layout = sw.ContextParallel(), sw.Layout.zigzag(11, 3)
    model, alone = twins(encoder(), cp, layout=layout, sharded_inputs=True)
    hidden = torch.ones(11, 11, dtype=torch.bool).triu(1)
    padding = torch.arange(11) >= torch.tensor([[11], [4]])
    for keywords in [
        {},
        {"mask": hidden, "is_causal": True, "src_key_padding_mask": padding},
        {"mask": torch.randn(8, 11, 11).double()},
    ]:
        assert_on_shards(cp, layout, model, alone, **keywords)

    x = tokens(11)
    with torch.no_grad():  # as for the fused path, which never calls SDPA
        expected = alone.eval()(x)
        with sw.context_parallel(cp, layout):
            outputs = [alone(cp.shard(x, layout))]
        outputs.append(model.eval()(cp.shard(x, layout)))
        with sw.context_parallel(cp, layout):
            compiled = torch.compile(alone, fullgraph=True, backend="aot_eager")
            outputs.append(compiled(cp.shard(x, layout)))
    for each in outputs:
        assert_close(each, cp.shard(expected, layout), **EXACT)


@pytest.mark.ranks(3)
def test_multihead_attention_is_right_or_refused():
    cp, layer = (
        sw.ContextParallel(),
        nn.MultiheadAttention(8, 2, kdim=4, vdim=6, bias=False).double(),
    )
    whole = [torch.randn(shape).double() for shape in [(7, 8), (10, 4), (10, 6)]]
    shards = [cp.shard(each, dim=0) for each in whole]
    with sw.context_parallel(cp):
        out, _ = layer(*shards, need_weights=False)
        with pytest.raises(ValueError, match="need_weights=False"):
            layer(*shards)
    assert_close(cp.unshard(out, dim=0), layer(*whole)[0], **EXACT)
