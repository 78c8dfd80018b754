"""Stock architectures, and models that their users have changed."""

import functools
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close

import seqweave as sw
from tests.models.transformers.models import (
    CLOSE,
    assert_same_generation,
    assert_same_gradients,
    assert_same_step,
    packed,
    padded,
    pair,
    tiny,
    tokens,
)

MODEL_TYPES = """
    afmoe apertus arcee axk1 beam bitnet cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3
    diffllama ergo ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo flint gemma gemma2 gemma3_text
    glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2
    jetmoe kolibri1 laguna llama mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral
    ministral3 mistral mixtral nanochat olmo olmo2 olmo3 olmoe persimmon phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe seed_oss smollm3 solar_open starcoder2 vaultgemma youtu
"""


@pytest.mark.ranks(3)
@pytest.mark.parametrize("model_type", MODEL_TYPES.split())
def test_common_architectures_train_and_generate(model_type):
    alone, parallel = pair(model_type)
    assert_same_step(alone, parallel, {**packed(), "output_router_logits": True})
    inputs = padded()
    assert parallel(**inputs).logits.is_pending
    ids, mask = inputs["input_ids"][:, :19], inputs["attention_mask"][:, :19]
    assert_same_generation(alone, parallel, ids, attention_mask=mask, max_new_tokens=2)


class Shifting(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden + hidden.roll(1, dims=1))


class Scaling(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden / hidden.abs().max())


def shifting_linear(model):
    model.model.layers[0].mlp.up_proj.__class__ = Shifting


def scaling_linear(model):
    model.model.layers[0].mlp.up_proj.__class__ = Scaling


def patched_norm(model):
    model.model.norm.forward = lambda hidden: hidden.cumsum(1)


def patched_attention(model):
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states.flip(1), 0)


def replaced_attention(model):
    model.model.layers[1].self_attn = tiny().model.layers[0].self_attn


def not_causal(model):
    model.model.layers[0].self_attn.is_causal = False


def neftune(model):
    embedding = model.get_input_embeddings()
    embedding.neftune_noise_alpha = 5.0
    embedding.register_forward_hook(transformers.integrations.neftune.neftune_post_forward_hook)


def every_other_key(module, query, key, value, mask, **options):
    out = nn.functional.scaled_dot_product_attention(
        query, key[:, :, ::2], value[:, :, ::2], enable_gqa=True
    )
    return out.transpose(1, 2), None


def own_attention_function(model):
    transformers.AttentionInterface.register("every_other_key", every_other_key)
    model.set_attn_implementation("every_other_key")


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
@pytest.mark.parametrize(
    "change",
    [
        shifting_linear,
        scaling_linear,
        patched_norm,
        patched_attention,
        replaced_attention,
        not_causal,
        neftune,
        own_attention_function,
    ],
)
def test_a_change_before_or_after_enabling_gives_the_one_process_result(change):
    ids, alone = tokens(), tiny().train()
    change(alone)
    torch.manual_seed(1)
    expected = alone(ids, labels=ids, use_cache=False).loss
    expected.backward()
    for steps in ((change, sw.enable_parallelism), (sw.enable_parallelism, change)):
        parallel = tiny().train()
        for step in steps:
            step(parallel)
        torch.manual_seed(1 + dist.get_rank())  # noise is the first rank's
        loss = parallel(ids, labels=ids, use_cache=False).loss
        loss.backward()
        assert_close(loss, expected, **CLOSE)
        assert_same_gradients(parallel, alone)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_patched_eager_function_is_not_replaced():
    module = transformers.models.gemma2.modeling_gemma2
    patch = functools.wraps(module.eager_attention_forward)(functools.partial(every_other_key))
    with mock.patch.object(module, "eager_attention_forward", patch):
        assert_same_step(*pair("gemma2"), packed())


@pytest.mark.ranks(3)
def test_a_hook_gets_the_weights_of_eager_attention():
    def weighted(module, args, output):
        out, weights = output
        return output if weights is None else (out * weights.square().mean(), None)

    models = pair("gemma2")
    for model in models:
        model.model.layers[0].self_attn.register_forward_hook(weighted)
    assert_same_step(*models, packed())


@pytest.mark.ranks(3)
def test_a_patched_sdpa_is_not_replaced():
    def sharper(query, *args, sdpa=nn.functional.scaled_dot_product_attention, **kwargs):
        return sdpa(2 * query, *args, **kwargs)

    with mock.patch.object(nn.functional, "scaled_dot_product_attention", sharper):
        assert_same_step(*pair(), packed())


@pytest.mark.ranks(3)
def test_check_model_takes_no_cache_for_an_output():
    with mock.patch.object(transformers.Cache, "keeps_shards", False, create=True):  # as at first
        report = sw.check_model(tiny(), None, tokens())
    transformers.Cache.keeps_shards = True
    assert report.right and report.gathers == ()


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_mixing_outside_attention_is_right():
    for model_type, settings in (
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mamba", {}),
    ):
        alone, parallel = pair(model_type, **settings)
        inputs = padded()
        assert_close(parallel(**inputs).logits, alone(**inputs).logits, **CLOSE)
        assert_same_step(alone, parallel, inputs)


def test_asking_does_not_import_transformers():
    code = (
        "import sys, torch; from seqweave.integrations.transformers import accepts\n"
        "assert not accepts(torch.nn.ReLU()) and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.ranks(3)
def test_a_bare_decoder_and_other_heads():
    alone, parallel = pair(auto=transformers.AutoModel)
    ids = tokens()
    assert_close(parallel(ids).last_hidden_state, alone(ids).last_hidden_state, **CLOSE)
    alone, parallel = pair(auto=transformers.AutoModelForSequenceClassification)
    assert_same_step(alone, parallel, {"input_ids": ids, "labels": torch.tensor([0, 1])})
