"""`generate` and the sharded cache."""

import copy
import random

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers import DynamicCache

import seqweave as sw
from tests.models.transformers.models import (
    CLOSE,
    assert_same_generation,
    padded,
    pair,
    tiny,
    tokens,
)
from tests.reference import contexts, summed


@pytest.mark.ranks(3)
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_every_strategy_gives_the_one_process_tokens(model_type):
    inputs = padded()
    ids, mask = inputs["input_ids"][:, :19], inputs["attention_mask"][:, :19]
    for cp in contexts(3):
        assert_same_generation(*pair(model_type, cp), ids, attention_mask=mask, max_new_tokens=8)


@pytest.mark.ranks(3)
def test_the_cache_is_shared_out_evenly_and_never_moves():
    for cp in contexts(3):
        alone, parallel = pair("gemma2", cp)
        sent = []
        for length in (23, 92):
            cache = assert_same_generation(alone, parallel, tokens(length), max_new_tokens=7).cache
            windowed, full = (torch.tensor(layer.keys.sharding.owned) for layer in cache.layers)
            assert cache.get_seq_length() == summed(full) == length + 6
            assert full <= (length + 6) / 3 * 9 / 8 + 1 and summed(windowed) == 4
            with cp.record() as record:
                parallel(tokens(1), cache=cache)
            sent.append(summed(torch.tensor(record.bytes_sent)))
        assert sent[0] == sent[1]


@pytest.mark.ranks(3)
def test_a_short_prompt_grows_into_an_even_cache_of_few_runs():
    alone, parallel = pair(num_hidden_layers=1)
    found = assert_same_generation(alone, parallel, tokens(1), max_new_tokens=120)
    sharding = found.cache.layers[0].keys.sharding
    assert sharding.owned <= 40 * 9 / 8 + 1 and len(sharding.runs) < 40


@pytest.mark.ranks(3)
def test_decoding_methods():
    alone, parallel = pair("gemma2")
    ids = tokens(batch=1)
    for keywords in (
        {"num_beams": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 9},
        {"assistant_model": tiny("llama"), "max_new_tokens": 10},
    ):
        assert_same_generation(alone, parallel, ids, **keywords)
    assert_same_generation(alone, parallel, ids.repeat(1, 2), prompt_lookup_num_tokens=4)
    assert_same_generation(alone, parallel, ids[:, :1])
    assert_same_generation(alone, parallel, None, inputs_embeds=torch.randn(2, 11, 32))


@pytest.mark.ranks(3)
def test_all_ranks_sample_what_the_first_would_alone():
    alone, parallel = pair()
    ids, keywords = tokens(), {"do_sample": True, "max_new_tokens": 10}
    torch.manual_seed(5)
    expected, after = alone.generate(ids, **keywords), torch.get_rng_state()
    own = torch.manual_seed(5 + dist.get_rank()).get_state()
    assert torch.equal(parallel.generate(ids, **keywords), expected)
    assert torch.equal(torch.get_rng_state(), own if dist.get_rank() else after)
    torch.manual_seed(5)  # ranks that were in step stay so
    parallel.generate(ids, **keywords)
    assert torch.equal(torch.get_rng_state(), after)


@pytest.mark.ranks(3)
@torch.no_grad()
def test_a_cache_grows_and_is_cropped_by_any_amounts():
    alone, parallel = pair("gemma2", max_position_embeddings=1024)
    ids, cache, chance = tokens(0), DynamicCache(), random.Random(0)
    for length in [40, *chance.choices([1, 2, 5, 33, 34], k=16)]:
        ids = torch.cat([ids, tokens(length)], dim=1)
        logits = parallel(ids[:, -length:], cache=cache).logits
        assert_close(logits, alone(ids).logits[:, -length:], **CLOSE)
        if cache.is_recording_past(0):
            removed = chance.randrange(length + 1)
            cache.crop(-removed)
            ids = ids[:, : ids.size(1) - removed]
        cache.activate_past_recording()
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        parallel(ids).cache.crop(-20)
    cache.reset()
    assert_close(parallel(ids, cache=cache).logits, alone(ids).logits, **CLOSE)


@pytest.mark.ranks(3)
@torch.no_grad()
def test_a_prefix_is_reused_whether_whole_or_sharded():
    alone, parallel = pair("gemma2")
    ids = tokens(60)
    expected = alone(ids).logits
    for model in (alone, parallel):
        prefix = model(ids[:, :20]).cache
        for stop in (21, 60):
            logits = parallel(ids[:, 20:stop], past_key_values=copy.deepcopy(prefix)).logits
            assert_close(logits, expected[:, 20:stop], **CLOSE)


@pytest.mark.ranks(3)
def test_a_static_cache_and_a_sharded_one_in_a_plain_model():
    alone, parallel = pair()
    ids = tokens()
    assert_same_generation(alone, parallel, ids, cache_implementation="static")
    logits = alone(ids[:, 20:], cache=parallel(ids[:, :20]).cache).logits
    assert_close(logits, alone(ids).logits[:, 20:], **CLOSE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("enable_first", [True, False])
def test_generation_under_cpu_offload(enable_first):
    alone, parallel = tiny(), tiny()
    steps = sw.enable_parallelism, lambda model: accelerate.cpu_offload(model, torch.device("cpu"))
    for step in steps if enable_first else steps[::-1]:
        step(parallel)
    assert_same_generation(alone, parallel, tokens())


@pytest.mark.ranks(3)
def test_max_time_is_refused():
    with pytest.raises(ValueError, match="max_time"):
        pair()[1].generate(tokens(), max_time=1.0)
