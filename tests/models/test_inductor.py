"""Hosts' models under Inductor with `fullgraph=True`, forward and backward."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import seqweave as sw
from tests.models.models import twins
from tests.models.transformers.models import assert_same_step, packed, tiny, tokens
from tests.sweep import diffusion as sweep
from tests.zoo import small_language_models

pytestmark = pytest.mark.ranks(2)
in_both_ways = pytest.mark.parametrize("compiled", ["whole", "blocks"])


def test_one_block_that_fills_a_cache():
    torch.compiler.reset()
    alone, parallel = (tiny(num_hidden_layers=1) for _ in "12")
    sw.enable_parallelism(parallel)
    parallel.model.layers[0].compile(fullgraph=True)
    ids = tokens(23)
    with torch.no_grad():
        found, expected = (each(ids).logits for each in (parallel, alone))
    assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@in_both_ways
@pytest.mark.parametrize(
    "name",
    [
        "WanTransformer3DModel",
        "FluxTransformer2DModel",
        "HunyuanVideoTransformer3DModel",
        "SD3Transformer2DModel",
    ],
)
def test_a_diffusion_transformer(name, compiled):
    result = sweep.compare(name, sw.ContextParallel(), compiled)
    assert result.verdict.startswith("matches") and not result.gathers, result


@pytest.mark.slow
@in_both_ways
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma4ForCausalLM"])
def test_a_language_model(name, compiled):
    torch.compiler.reset()
    settings = {"initializer_range": 0.2} | ({"sliding_window": 5} if "Gemma" in name else {})
    alone, parallel = (small_language_models.build(name, **settings) for _ in "12")
    sw.enable_parallelism(parallel, sharded_outputs=True)
    for each in [parallel] if compiled == "whole" else parallel.model.layers:
        each.compile(fullgraph=True)
    assert_same_step(alone, parallel, packed())


class FlexAttention(torch.nn.Linear):
    def forward(self, x):
        tensors = super().forward(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        out = flex_attention(*tensors, lambda s, b, h, i, j: s * (1 + b) + h * (i - j) / 9)
        return out.transpose(1, 2).flatten(2)


@pytest.mark.slow
@torch.no_grad()
def test_flex_attention_by_heads_and_by_samples():
    torch.compiler.reset()
    parallel, alone = twins(torch.nn.Sequential(FlexAttention(32, 96)))
    parallel.compile(fullgraph=True)
    for batch in 1, 2, 4:
        x = torch.randn(batch, 21, 32)
        assert_close(parallel(x), alone(x))
