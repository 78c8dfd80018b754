"""transformers' hybrid language models, against one process."""

import contextlib
import copy
import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import seqweave as sw
from tests.models.recurrent import stand_ins
from tests.sweep import recurrent as recurrent_sweep
from tests.sweep.comparison import largest_error

transformers.logging.set_verbosity_error()
CLOSE = {"atol": 3e-5, "rtol": 1e-4}
DELTA, MAMBA_2, MAMBA_1 = "Qwen3_5ForCausalLM", "FalconH1ForCausalLM", "JambaForCausalLM"


def pair(name, cp=None, **settings):
    single = recurrent_sweep.build(name, **settings)
    model = copy.deepcopy(single)
    sw.enable_parallelism(model, cp)
    return model, single


def padded(length):
    """Two rows: one padded on the left, and one on the right."""
    ids = torch.randint(3, 200, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, :5] = mask[1, -4:] = 0
    scored = (mask * mask.roll(1, 1)).bool()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(scored, -100)}


@contextlib.contextmanager
def no_gathers():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*gather")
        yield


def step(model, inputs):
    model.train().zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, [each.grad for each in model.parameters() if each.grad is not None]


def assert_same_step(model, single, inputs):
    (loss, gradients), (expected_loss, expected) = step(model, inputs), step(single, inputs)
    assert_close(loss, expected_loss)
    assert largest_error(gradients, expected) < 1e-4


def generated(model, inputs, **options):
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(**inputs, **options, do_sample=False, pad_token_id=0)
    return output.sequences, output.logits


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", recurrent_sweep.BALANCED)
def test_loss_gradients_and_generated_tokens_with_no_gather(name, ranks):
    model, single = pair(name)
    inputs = padded(29)
    prompt = {key: inputs[key][:, :23] for key in ("input_ids", "attention_mask")}
    with no_gathers():
        assert_same_step(model, single, inputs)
        assert_close(generated(model, prompt), generated(single, prompt), **CLOSE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [DELTA, MAMBA_2, MAMBA_1])
def test_checkpointing_also_with_a_rank_that_holds_nothing(name, ranks):
    model, single = pair(name)
    for reentrant, length in (False, 13), (True, 13), (False, 2):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        ids = padded(length)["input_ids"][:1]
        with no_gathers():
            assert_same_step(model, single, {"input_ids": ids, "labels": ids, "use_cache": False})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [DELTA, MAMBA_2, "Lfm2ForCausalLM"])
def test_a_cache_carries_states_from_one_prompt_to_the_next(name, ranks):
    def continued(model):
        cache, logits = None, []
        for ids in padded(31)["input_ids"].split([3, 17, 10, 1], 1):
            output = model.eval()(ids, past_key_values=cache, use_cache=True)
            cache, logits = output.past_key_values, [*logits, output.logits]
        return logits, int(cache.layers[0].cumulative_length_linear), cache.layers[0].conv_states

    with torch.no_grad(), no_gathers():
        assert_close(*map(continued, pair(name)), **CLOSE)


@pytest.mark.ranks(3)
def test_backward_through_a_cache_that_the_second_call_overwrote(ranks):
    def gradients(model):
        first, second = padded(80)["input_ids"].split([41, 39], 1)
        output = model.train()(first, use_cache=True)
        logits = model(second, past_key_values=output.past_key_values, use_cache=True).logits
        (output.logits.square().mean() + logits.square().mean()).backward()
        return [each.grad for each in model.parameters() if each.grad is not None]

    found, expected = map(gradients, pair("NemotronHForCausalLM"))
    assert largest_error(found, expected) < 1e-4


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [DELTA, MAMBA_2])
def test_a_training_step_under_a_dispatch_mode(name, ranks):
    model, single = pair(name)
    with FlopCounterMode(display=False):
        assert_same_step(model, single, padded(13))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_cache_that_is_reordered_or_rolled_back(options, ranks):
    prompt = {"input_ids": torch.arange(3, 9).repeat(1, 4)}
    assert_close(*(generated(each, prompt, **options) for each in pair(DELTA)), **CLOSE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [DELTA, MAMBA_2, MAMBA_1])
def test_halos_and_states_do_not_grow_with_the_length(name, ranks):
    cp = sw.ContextParallel()
    model, sent = pair(name, cp)[0], []
    for length in 24, 240:
        with cp.record() as record:
            step(model, padded(length))
        sent.append(recurrent_sweep.halos_and_states(record))
    assert sent[0] == sent[1] > 0


def packed(lengths):
    """As `DataCollatorWithFlattening` packs them."""
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    documents = padded(sum(lengths))["input_ids"][0].split(lengths)
    return collate([{"input_ids": each.tolist()} for each in documents]) | {"use_cache": False}


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "kernel", "packs"),
    [
        (DELTA, "chunk_gated_delta_rule", True),
        ("KimiLinearForCausalLM", "chunk_kda", True),
        ("GraniteMoeHybridForCausalLM", "mamba_chunk_scan_combined", True),
        ("MambaForCausalLM", "selective_scan_fn", False),
    ],
)
def test_with_fused_kernels(name, kernel, packs, ranks):
    with stand_ins.installed(sys.modules[getattr(transformers, name).__module__]), no_gathers():
        # With two groups, or with padding, the fused layer and transformers' own differ.
        model, single = pair(name, **{"mamba_n_groups": 2} if "Granite" in name else {})
        step(model, padded(13))
        assert stand_ins.calls[kernel] and stand_ins.calls["causal_conv1d_fn"]
        assert_same_step(model, single, padded(17) | {"use_cache": False})
        if packs:
            assert_same_step(model, single, packed([3, 14, 2, 5]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [DELTA, MAMBA_2, MAMBA_1])
def test_sixteen_bits_err_as_one_process_does(name, ranks):
    ids = padded(41)["input_ids"]
    exact = recurrent_sweep.build(name)(ids).logits
    for autocast in True, False:
        errors = []
        for model in pair(name):
            with torch.autocast("cpu", enabled=autocast):
                output = (model if autocast else model.bfloat16())(ids, labels=ids)
                logits = model(ids).logits
            output.loss.backward()
            errors.append((logits - exact).abs().median())
        assert errors[0] <= 2 * errors[1]


@pytest.mark.ranks(3)
def test_a_spelling_that_the_rule_does_not_know_runs_the_functions_own_code(ranks):
    model, single = pair(DELTA)
    source = sys.modules[type(model).__module__]
    kernel = source.torch_chunk_gated_delta_rule

    def positional(query, key, value, g, beta, **keywords):
        return kernel(query, key, value, g, beta, 16, **keywords)

    with (
        mock.patch.object(source, "torch_chunk_gated_delta_rule", positional),
        pytest.warns(match="gathers"),
    ):
        assert_same_step(model, single, padded(19))


@pytest.mark.ranks(3)
def test_packing_that_one_process_refuses_is_refused(ranks):
    for model in pair(DELTA):
        inputs = packed([5, 9])
        del inputs["seq_idx"]
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            model(**inputs)


@pytest.mark.ranks(3)
def test_a_recurrence_with_no_rule_gathers_and_names_its_layer(ranks):
    model, single = pair("RwkvForCausalLM")
    ids = padded(9)["input_ids"]
    with pytest.warns(match=r"gathers the whole sequence .* in rwkv\.blocks\.0\.attention"):
        assert_same_step(model, single, {"input_ids": ids, "labels": ids})


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "name", [DELTA, "Mamba2ForCausalLM", pytest.param("MambaForCausalLM", marks=pytest.mark.slow)]
)
def test_a_block_compiles_whole(name, ranks):
    torch.compiler.reset()
    model, single = pair(name)
    model.base_model.layers[0].compile(backend="aot_eager")  # which may not read a tensor's value
    with no_gathers(), torch._dynamo.error_on_graph_break(True):
        assert_same_step(model, single, padded(11) | {"use_cache": False})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("draft", [{"prompt_lookup_num_tokens": 3}, {"use_mtp": True}], ids=str)
def test_qwen_drafts_tokens_without_a_gather(draft):
    from transformers.modeling_layers import MtpModel

    from tests.usage import no_gathers
    from tests.zoo import small_language_models

    def drafter(model, **_):
        torch.manual_seed(1)
        return MtpModel(model, 1).eval()

    alone = small_language_models.build("Qwen3_5ForCausalLM", 64).eval()
    alone.config.num_mtp_layers, alone.config.mtp_layer_types = 1, ["full_attention"]
    sw.enable_parallelism(model := copy.deepcopy(alone))
    ids = torch.randint(1, 9, (1, 90))
    with mock.patch.object(MtpModel, "from_pretrained", drafter), no_gathers():
        got, expected = (each.generate(ids, max_new_tokens=8, **draft) for each in (model, alone))
    assert torch.equal(got, expected)
