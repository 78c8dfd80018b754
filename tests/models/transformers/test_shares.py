"""With `sharded_outputs=True`, each rank does and holds little more than its share."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import seqweave as sw
from seqweave.models.costs import StepCost, peak_memory
from tests import usage
from tests.models.transformers.models import CLOSE, assert_same_gradients
from tests.sharded.test_opaque import fused
from tests.sweep.language import compare
from tests.zoo.small_language_models import build, inputs


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "name",
    [
        "LlamaForCausalLM",
        "MixtralForCausalLM",
        "GptOssForCausalLM",
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Qwen3VLForConditionalGeneration",
        "Llama4ForConditionalGeneration",
    ],
)
def test_a_class_is_right_and_balanced(name):
    result = compare(name, sw.ContextParallel(), 768)
    assert (result.verdict, result.has_image) == ("balanced", "Conditional" in name), result


class OwnNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size))

    def forward(self, hidden):
        return self.scale * hidden / hidden.norm(dim=-1, keepdim=True)


@pytest.mark.ranks(3)
def test_a_users_own_norm_and_log_probabilities_run_on_shards():
    alone, parallel = models = [build("LlamaForCausalLM", vocab_size=2048) for _ in "12"]
    for model in models:
        model.model.norm = model.model.layers[0].input_layernorm = OwnNorm(32)
    sw.enable_parallelism(parallel, sharded_outputs=True)
    ids, costs, scores = inputs(alone, 1536)["input_ids"], [], []
    for model in models:
        costs.append(StepCost())
        with peak_memory(costs[-1], model.device):
            logits = model(ids).logits[:, :-1]
            scores.append(logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2)))
            del logits
            scores[-1].mean().backward()
    assert_close(scores[1], scores[0], **CLOSE)
    assert_same_gradients(parallel, alone, close={"atol": 1e-3, "rtol": 1e-3})
    assert costs[1].memory < costs[0].memory / 2


@pytest.mark.ranks(3)
def test_fused_norms_and_a_fused_loss_keep_the_shares():
    norm = sw.token_wise(fused(lambda x, w: nn.functional.rms_norm(x, w.shape, w))).apply
    each_loss = fused(lambda x, labels: nn.functional.cross_entropy(x.mT, labels, reduction="none"))
    loss = sw.token_wise(each_loss).apply
    model = build("LlamaForCausalLM", vocab_size=2048)
    model.loss_function = lambda logits, labels, **_: loss(logits, labels).mean()
    for each in model.modules():
        if "RMSNorm" in type(each).__name__:
            each.forward = lambda x, each=each: norm(x, each.weight)
    ids = inputs(model, 768)["input_ids"]
    labels = ids.index_fill(1, torch.arange(400), -100)
    report = sw.check_model(model, None, ids, labels=labels, use_cache=False)
    assert report.right and report.gathers == (), report
    assert max(report.arithmetic) < 1.35 / 3 and max(report.memory) < 1.5 / 3, report


@pytest.mark.ranks(3)
def test_generation_holds_a_share_of_the_cache():
    settings = {"num_hidden_layers": 12, "head_dim": 64}
    alone, parallel = models = [build("LlamaForCausalLM", **settings).eval() for _ in "12"]
    sw.enable_parallelism(parallel)
    ids, costs = inputs(alone, 384)["input_ids"], [StepCost(), StepCost()]
    for model, cost in zip(models, costs, strict=True):
        with peak_memory(cost, model.device):
            model.generate(ids, max_new_tokens=3)
    assert costs[1].memory < costs[0].memory / 2


@pytest.mark.ranks(2)
def test_attention_is_counted_without_gradients():
    cp, heads = sw.ContextParallel(), torch.randn(1, 6, 2, 8)
    call = partial(sw.attention, heads, heads, heads, cp=cp, layout=sw.Layout.contiguous(12, 2))
    assert [usage.flops(cp, call) for _ in "123"] == [4 * 6 * 12 * 2 * 8] * 3
