"""Batches whose samples are given to the ranks whole, and biases that are learned."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import seqweave as sw
from tests import usage
from tests.models.transformers.models import (
    CLOSE,
    assert_same_step,
    packed,
    pair,
    tokens,
)

pytestmark = pytest.mark.ranks(3)


def batch(*lengths):
    ids, valid = tokens(40, len(lengths)), torch.arange(40) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": valid, "labels": ids.masked_fill(~valid, -100)}


def attention_bytes(cp, call):
    with cp.record() as record, usage.no_gathers():
        call()
    return sum(each.sent for each in record.transfers if each.operation == "forward")


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "mixtral", "gpt2"])
def test_short_samples_send_nothing(kind):
    cp = sw.ContextParallel()
    models = pair(kind, cp)
    rows = [[7, 1, 15], [12, 11], [23], [3, 20], [11, 12], [5, 5, 13]]
    for inputs in (batch(*[40] * 6), batch(40, 31, 35, 38, 33, 37), packed(*rows)):
        assert attention_bytes(cp, lambda x=inputs: assert_same_step(*models, x)) == 0


def test_one_long_sample_among_short_ones_is_still_split():
    cp = sw.ContextParallel()
    inputs = batch(40, 3, 2, 3, 4, 2)
    assert attention_bytes(cp, lambda: assert_same_step(*pair("llama", cp), inputs)) > 0


@torch.no_grad()
def test_the_cache_of_such_a_batch_serves_later_calls():
    ids, found = tokens(80, 3), []
    for model in pair():
        with usage.no_gathers():
            cache = model(ids[:, :39]).cache
            found.append([model(part, cache=cache).logits for part in (ids[:, 39:40], ids[:, 40:])])
    assert_close(*found, **CLOSE)


def test_each_sample_drops_other_weights():
    _, model = pair(attention_dropout=0.5)
    logits = model.train()(tokens(23, 1).repeat(3, 1)).logits
    assert not any(torch.allclose(logits[a], logits[b]) for a, b in [(0, 1), (1, 2), (0, 2)])


def t5(kind, **options):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 4}
    return transformers.AutoConfig.for_model(
        kind, vocab_size=50, decoder_start_token_id=0, **sizes, **{"dropout_rate": 0.0} | options
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_a_learned_bias_and_its_gradient_stay_sharded_by_rows(kind, attention):
    build = transformers.AutoModelForSeq2SeqLM.from_config
    alone, cp, seen = build(t5(kind), attn_implementation=attention), sw.ContextParallel(), []
    sw.enable_parallelism(model := copy.deepcopy(alone), cp)
    table = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias
    table.register_forward_hook(lambda _, __, bias: seen.append(bias.local.shape))
    inputs = batch(40, 29) | {"labels": tokens(17)}
    with usage.no_gathers():
        assert_same_step(alone, model, inputs)
    assert seen[0] == (14 if cp.rank == 0 else 13, 40, 4)
    flops = [usage.flops(cp, lambda each=each: each(**inputs)) for each in (model, alone)]
    assert flops[0] < 1.15 * flops[1] / 3


def test_a_learned_bias_goes_with_dropout():
    model = transformers.AutoModelForSeq2SeqLM.from_config(t5("t5", dropout_rate=0.1)).train()
    sw.enable_parallelism(model, cp := sw.ContextParallel())
    with usage.no_gathers():
        model(**batch(40, 29)).loss.backward()
    draws = cp.unshard(torch.rand(1, 1))
    assert (draws == draws[0, 0]).all()


@pytest.mark.parametrize("causal", [False, True])
def test_attention_gives_an_additive_mask_its_gradient(causal):
    cp, layout = sw.ContextParallel(), sw.Layout.zigzag(17, 3)
    tensors = [torch.randn(2, 17, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    bias, upstream = torch.randn(4, 17, 17, requires_grad=True), torch.randn(2, 17, 4, 8)
    shards = [cp.shard(each, layout) for each in tensors]
    out = sw.attention(*shards, cp=cp, layout=layout, mask=bias, is_causal=causal)
    got = torch.autograd.grad(out, [*tensors, bias], cp.shard(upstream, layout))
    query, key, value = (each.repeat_interleave(4 // each.size(2), 2) for each in tensors)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5 + bias
    scores = scores.masked_fill(torch.ones(17, 17).triu(1).bool() & causal, -torch.inf)
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)
    assert_close(out, cp.shard(expected, layout), **CLOSE)
    for each in got:
        torch.distributed.all_reduce(each)
    assert_close(got, torch.autograd.grad(expected, [*tensors, bias], upstream), **CLOSE)
