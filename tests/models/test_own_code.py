"""Models that are not transformers': their layouts, and their own calls of attention."""

import copy
import functools
import sys
import types
from unittest import mock

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing import assert_close

import seqweave as sw
from tests import usage
from tests.models.transformers.models import CLOSE, assert_same_gradients, tokens
from tests.zoo.gpt import GPT, causal

RING = sw.ContextParallelConfig(ring_degree=4)
pytestmark = pytest.mark.ranks(4)


def twins(attend=None, cp=None, **options):
    alone = GPT(attend) if attend else GPT()
    sw.enable_parallelism(model := copy.deepcopy(alone), cp, **options)
    return model, alone


def assert_same_step(model, alone, ids):
    with usage.no_gathers():
        got, expected = model(ids, ids), alone(ids, ids)
    assert_close(got[1], expected[1], **CLOSE)
    (got[1] + expected[1]).backward()
    assert_same_gradients(model, alone)


def busiest(cp, call):
    with torch.no_grad(), cp.record() as record:
        call()
    pairs = cp.unshard(torch.tensor([[sum(each.pairs for each in record.kernel_calls)]]))
    return pairs.max() / pairs.float().mean()


@pytest.mark.parametrize(
    "compiled", ["no", pytest.param("whole", marks=pytest.mark.slow), "blocks"]
)
def test_a_causal_model_is_balanced_from_its_second_call(compiled):
    cp, ids = sw.ContextParallel(RING), tokens(128, 1)
    model, alone = twins(cp=cp, sharded_outputs=True)
    for each in {"whole": [model], "blocks": model.blocks}.get(compiled, ()):
        each.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(model, alone, ids)
    assert busiest(cp, lambda: model(ids)) <= 1.05
    assert_same_step(model, alone, ids)


def test_a_layout_is_a_hint_and_the_embedding_and_head_run_on_shards():
    cp, ids, seen = sw.ContextParallel(RING), tokens(128, 1), []
    model, alone = twins(cp=cp, layout=sw.Layout.striped(128, 4, 2))
    for each in (model.embed, model.head):
        each.register_forward_hook(lambda _, __, out: seen.append(out.local.size(1)))
    assert busiest(cp, lambda: model(ids)) <= 1.05 and seen == [32, 32]
    for length in (128, 29):
        assert_same_step(model, alone, tokens(length, 1))


@pytest.mark.parametrize("config", [None, RING], ids=["automatic", "ring"])
def test_whole_samples_send_nothing_unless_a_strategy_is_stated(config):
    cp = sw.ContextParallel(config)
    with cp.record() as record:
        assert_same_step(*twins(cp=cp), tokens(29, 8))
    assert any(each.operation == "forward" for each in record.transfers) == bool(config)


FLASH = """
import torch

def _attend(q, k, v, scale, causal, window, softcap):
    k, v = (each.repeat_interleave(q.size(-2) // each.size(-2), -2) for each in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.size(-1) ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(k.size(-3)) - torch.arange(q.size(-3))[:, None] - k.size(-3) + q.size(-3)
    left, right = (n if n >= 0 else 10**6 for n in window)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    return torch.einsum("...hqk,...khd->...qhd", scores.masked_fill(hidden, -1e9).softmax(-1), v)

def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None,
):
    out = _attend(q, k, v, softmax_scale, causal, window_size, softcap)
    return out if alibi_slopes is None else out * alibi_slopes

def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False):
    return _attend(*qkv.unbind(2), softmax_scale, causal, (-1, -1), 0)

def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False,
    window_size=(-1, -1),
):
    sizes = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    parts = zip(q.split(sizes[0]), k.split(sizes[1]), v.split(sizes[1]))
    return torch.cat([_attend(*each, None, causal, window_size, 0) for each in parts])

def flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
    return flash_attn_varlen_func(q, *kv.unbind(1), cu_seqlens_q, cu_seqlens_k, 0, 0)
"""
ENDS = torch.tensor([0, 7, 7, 29, 40, 58], dtype=torch.int32)
HALVED = torch.tensor([0, 3, 3, 15, 20, 29], dtype=torch.int32)


def flat(*tensors):
    return [each.flatten(0, 1) for each in tensors]


CALLS = {
    "window and softcap": lambda f, q, k, v: f.flash_attn_func(
        q, k[:, :, :2], v[:, :, :2], 0.0, 0.3, window_size=(5, 2), softcap=0.5
    ),
    "packed": lambda f, *x: f.flash_attn_qkvpacked_func(torch.stack(x, 2), causal=True),
    "documents": lambda f, *x: f.flash_attn_varlen_func(
        *flat(*x), ENDS, ENDS.clone(), 22, 22, True, (4, -1)
    ).view_as(x[0]),
    "packed documents": lambda f, q, *x: f.flash_attn_varlen_kvpacked_func(
        *flat(q, torch.stack(x, 2)), ENDS, ENDS, 22, 22
    ).view_as(q),
    "fewer queries": lambda f, q, *x: f.flash_attn_varlen_func(
        q[0], *flat(*x), HALVED, ENDS, 12, 22, True
    ).expand_as(q),
}


def stand_in():
    """flash-attn's interface, computed densely."""
    module = types.ModuleType("flash_attn")
    exec(FLASH, vars(module))
    return module


@pytest.mark.parametrize("name", CALLS)
def test_calls_of_flash_attn_become_ours(name):
    flash, cp = stand_in(), sw.ContextParallel(RING)
    with mock.patch.dict(sys.modules, flash_attn=flash):
        model, alone = twins(lambda *x: CALLS[name](flash, *x), cp)
    with cp.record() as record:
        assert_same_step(model, alone, tokens(29))
    assert record.kernel_calls


@pytest.mark.parametrize(
    "name", [pytest.param("window and softcap", marks=pytest.mark.slow), "packed documents"]
)
def test_calls_of_flash_attn_compile(name):
    flash = stand_in()
    with mock.patch.dict(sys.modules, flash_attn=flash):
        model, alone = twins(lambda *x: CALLS[name](flash, *x), RING)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(model, alone, tokens(29))


def test_flash_attn_kept_in_a_partial():
    flash, cp = stand_in(), sw.ContextParallel(RING)
    flash.causal = functools.partial(flash.flash_attn_func, causal=True)
    with mock.patch.dict(sys.modules, flash_attn=flash):
        model, alone = twins(lambda *x: flash.causal(*x), cp)
    with cp.record() as record:
        assert_same_step(model, alone, tokens(29))
    assert record.kernel_calls


def test_an_argument_that_is_not_understood_leaves_the_call_to_flash_attn():
    flash, ids = stand_in(), tokens(29)
    with mock.patch.dict(sys.modules, flash_attn=flash):
        model, alone = twins(lambda *x: flash.flash_attn_func(*x, alibi_slopes=torch.tensor(3.0)))
    with pytest.warns(UserWarning, match="seqweave gathers"):
        assert_close(model(ids), alone(ids), **CLOSE)


def test_torchs_varlen_attn_which_has_no_cpu_kernel():
    def attend(*x):
        return varlen.varlen_attn(*flat(*x), ENDS, ENDS, 22, 22, window_size=(4, 0)).view_as(x[0])

    flash, (model, alone) = stand_in(), twins(attend)
    for block in alone.blocks:
        block.attention.attend = lambda *x: CALLS["documents"](flash, *x)
    assert_same_step(model, alone, tokens(29))


class Flex(torch.nn.Module):
    compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)

    def forward(self, *tensors):
        documents = torch.arange(40) // 13

        def visible(b, h, i, j):
            return (documents[i] == documents[j]) & (j <= i + h + b)

        mask = create_block_mask(visible, len(tensors[0]), 4, 40, 40, "cpu", BLOCK_SIZE=4)
        heads_first = (each.transpose(1, 2) for each in tensors)
        out, _ = Flex.compiled(*heads_first, block_mask=mask, return_aux=AuxRequest())
        return out.transpose(1, 2)


@pytest.mark.parametrize(("config", "batch"), [(None, 2), (RING, 2), (None, 4)])
@torch.no_grad()
def test_a_compiled_flex_attention_in_a_class_keeps_to_the_strategy(config, batch):
    cp, ids = sw.ContextParallel(config), tokens(40, batch)
    model, alone = twins(Flex(), cp)
    with cp.record() as record, usage.no_gathers():
        assert_close(model(ids), alone(ids), **CLOSE)
    assert any(each.contents == "key and value" for each in record.transfers) == bool(config)


@torch.no_grad()
def test_flex_attention_follows_a_batch_of_whole_samples_that_grows():
    torch.compiler.reset()
    model, alone = twins(Flex())
    for ids in tokens(40, 8), tokens(40, 12):
        with usage.no_gathers():
            assert_close(model(ids), alone(ids), **CLOSE)


def test_a_model_that_gathers_across_samples_is_then_split_by_tokens():
    cp = sw.ContextParallel()
    model, alone = twins(
        lambda *x: torch.stack(
            [causal(*[t[None] for t in each])[0] for each in zip(*x, strict=True)]
        ),
        cp,
    )
    with pytest.warns(UserWarning, match="seqweave gathers"):
        model(tokens(29, 4))
    with cp.record() as record:
        assert_same_step(model, alone, tokens(29, 4))
    assert record.kernel_calls
