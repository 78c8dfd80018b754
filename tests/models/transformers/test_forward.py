"""Whole inputs give the one-process outputs."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import seqweave as sw
from tests.models.transformers.models import (
    CLOSE,
    VOCABULARY,
    assert_same_step,
    packed,
    padded,
    pair,
    tokens,
)
from tests.reference import causal, contexts, summed


def assert_same_output(alone, parallel, *args, **kwargs):
    expected, found = alone(*args, **kwargs), parallel(*args, **kwargs)
    assert type(found) is type(expected) and list(found) == list(expected)
    assert_close(*({**each, "cache": None} for each in (found, expected)), **CLOSE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "gpt_oss"])
def test_every_strategy_with_each_mask(model_type):
    """Gemma 2 has softcap and gpt-oss sinks. Both have one windowed and one full layer."""
    for cp in contexts(3):
        alone, parallel = pair(model_type, cp)
        ids = tokens()
        for inputs in ({"input_ids": ids, "labels": ids}, padded(), packed()):
            assert_same_step(alone, parallel, inputs)
        assert_same_output(alone.eval(), parallel.eval(), ids, labels=ids)


@pytest.mark.ranks(4)
def test_hybrid_strategies():
    for cp in contexts(4):
        assert_same_step(*pair("qwen3", cp), packed())


@pytest.mark.ranks(3)
def test_packed_documents_match_each_document_alone():
    alone, parallel = pair("mistral")
    inputs = packed([7, 1, 15])
    apart = [alone(ids).logits for ids in inputs["input_ids"].split([7, 1, 15], dim=1)]
    assert_close(parallel(**inputs).logits, torch.cat(apart, dim=1), **CLOSE)
    # One row of positions serves a batch, and with a cache transformers does not read packing.
    inputs["input_ids"] = inputs["labels"] = tokens()
    for use_cache in (False, True):
        assert_same_output(alone, parallel, **{**inputs, "use_cache": use_cache})


@pytest.mark.ranks(3)
def test_any_length():
    alone, parallel = pair()
    for length in (2, 3, 4, 7):
        ids = tokens(length)
        assert_same_step(alone, parallel, {"input_ids": ids, "labels": ids})
        assert_same_output(alone.eval(), parallel.eval(), ids[:, 1:], use_cache=False)


@pytest.mark.ranks(3)
def test_work_is_even_and_hidden_pairs_are_skipped():
    cp = sw.ContextParallel(sw.ContextParallelConfig(ring_degree=3))
    alone, parallel = pair("llama", cp)
    ids = tokens(96, batch=1)

    def products(model):
        with FlopCounterMode(display=False) as counter:
            model(ids)
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    assert 3 * products(parallel) == products(alone)
    for inputs, pairs in (({"input_ids": ids}, 96 * 97 // 2), (packed([32] * 3), 3 * 32 * 33 // 2)):
        with cp.record() as record:
            parallel(**inputs)
        own = torch.tensor(sum(call.pairs for call in record.kernel_calls))
        assert summed(own) == 2 * 4 * pairs and own < 1.1 * 2 * 4 * pairs / 3  # layers, heads


@pytest.mark.ranks(3)
def test_training_gathers_no_logits_and_generation_only_the_last_row():
    cp = sw.ContextParallel()
    _, parallel = pair("llama", cp)
    ids = tokens()

    def gathered(**keywords):
        with cp.record() as record:
            output = parallel(ids, **keywords)
        return output, sum(t.received for t in record.transfers if t.operation == "unshard")

    assert gathered(logits_to_keep=1)[1] <= 2 * VOCABULARY * 4  # batch, bytes
    parallel.train()
    output, received = gathered(labels=ids)
    assert output.logits.is_pending and received <= 2 * 2 * 4  # peers, a sum and a count
    assert gathered()[0].logits.shape == (2, 23, VOCABULARY)


@pytest.mark.ranks(3)
def test_the_arguments_of_the_loss():
    alone, parallel = pair()
    ids = tokens()
    one_label = torch.full_like(ids, -100).index_fill(1, torch.tensor(11), 3)  # ranks have none
    for keywords in (
        {"labels": one_label},
        {"labels": ids, "num_items_in_batch": 100},
        {"labels": ids, "shift_labels": tokens()},
        {"labels": ids, "ignore_index": int(ids[0, 5])},
        {"labels": ids[:, -4:], "logits_to_keep": 4},
    ):
        assert_same_step(alone, parallel, {"input_ids": ids, **keywords})
    for model in (alone, parallel):
        model.loss_function = lambda logits, labels, **_: logits.cumsum(1).square().mean().sqrt()
    assert_same_step(alone, parallel, {"input_ids": ids, "labels": ids})


@pytest.mark.ranks(3)
def test_outputs_are_whole():
    alone, parallel = pair("mixtral")
    ids = tokens()
    for kept in (1, 5, 20, 99, torch.tensor([3, 0, 17]), ids > 25):
        assert_same_output(alone, parallel, ids, logits_to_keep=kept)
    extras = {"output_hidden_states": True, "output_router_logits": True}
    assert_same_output(alone, parallel, **padded(), **extras)
    assert_same_step(alone, parallel, {**padded(), **extras})
    assert_same_output(alone.eval().model, parallel.eval().model, ids)
    keywords = {"labels": ids, "return_dict": False, "use_cache": False}
    assert_close(parallel(ids, **keywords), alone(ids, **keywords), **CLOSE)


@pytest.mark.ranks(3)
def test_other_inputs():
    alone, parallel = pair("gpt2")
    ids = tokens()
    assert_same_output(alone, parallel, ids, None, padded()["attention_mask"], tokens())
    dense = (torch.rand(2, 1, 23, 23) < 0.5) | torch.eye(23, dtype=torch.bool)
    for mask in (dense, torch.randn(2, 1, 23, 23).masked_fill(~causal(23), torch.finfo().min)):
        assert_same_output(alone, parallel, ids, attention_mask=mask)


@pytest.mark.ranks(3)
def test_embeddings_stay_untouched_and_get_their_gradient():
    ids, gradients = tokens(), []
    values = torch.randn(2, 23, 32)
    for model in pair():
        leaf = values.clone().requires_grad_()
        embeddings = 2 * leaf
        model(inputs_embeds=embeddings, labels=ids).loss.backward()
        assert torch.equal(embeddings, 2 * values)
        gradients.append(leaf.grad)
    assert_close(gradients[1], gradients[0], **CLOSE)


@pytest.mark.ranks(3)
def test_rotary_frequencies_that_depend_on_the_last_position():
    long = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_type": "longrope"}
    for rope in ({"rope_type": "dynamic"}, {**long, "original_max_position_embeddings": 21}):
        rope = {**rope, "factor": 4.0, "rope_theta": 100.0}
        alone, parallel = pair(rope_parameters=rope, max_position_embeddings=21)
        for length in (23, 12):
            assert_same_output(alone, parallel, tokens(length))


@pytest.mark.ranks(3)
def test_attention_weights_a_dict_of_masks_and_no_causality():
    alone, parallel = pair("gemma2")
    ids = tokens()
    masks = {"full_attention": None, "sliding_attention": torch.randn(2, 1, 23, 23)}
    for keywords in ({"output_attentions": True}, {"attention_mask": masks}, {"is_causal": False}):
        assert_same_output(alone, parallel, ids, **keywords)


@pytest.mark.ranks(3)
def test_a_large_gathered_output_warns_of_the_option():
    ids = tokens()
    limit = mock.patch("seqweave.models.route._LARGE_OUTPUT", 2 * 23 * VOCABULARY * 4 - 1)
    with limit, pytest.warns(UserWarning, match="sharded_outputs=True"):
        assert type(pair()[1](ids).logits) is torch.Tensor


@pytest.mark.ranks(3)
def test_errors_reach_every_rank_and_leave_the_model_usable():
    alone, parallel = pair()
    ids = tokens()
    with pytest.raises(ValueError, match="exactly one of input_ids"):
        parallel(ids, inputs_embeds=torch.ones(2, 23, 32))
    with pytest.raises(RuntimeError, match="23"):
        parallel(ids, position_ids=torch.arange(22)[None])
    other = ids.clone()
    other[1, 20] += dist.get_rank() == 1
    with pytest.raises(sw.RankMismatchError, match="input_ids"):
        parallel(other)
    with pytest.raises(sw.RankMismatchError, match="labels"):
        parallel(ids, labels=other)
    assert_same_output(alone, parallel, ids)


@pytest.mark.ranks(3)
def test_a_copy_is_a_parallel_model_of_its_own():
    alone, parallel = pair()
    twin = copy.deepcopy(parallel)
    torch.nn.init.zeros_(parallel.model.norm.weight)
    assert_same_step(alone, twin, packed())
    sw.disable_parallelism(twin)
    assert_same_output(alone.eval(), twin.eval(), **packed())
    assert parallel.train()(**packed()).logits.is_pending
