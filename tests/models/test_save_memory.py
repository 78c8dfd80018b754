"""`save_memory=True` on CPUs, where it tiles. tests/sim has the copies to the host."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave.models.costs import FlopCount, StepCost, peak_memory
from tests.models.transformers.models import CLOSE, assert_same_gradients, tiny, tokens
from tests.usage import no_gathers
from tests.zoo import denoisers, small_language_models
from tests.zoo.gpt import GPT, Block

pytestmark = pytest.mark.ranks(3)


def cost_of(cp, step):
    cost = StepCost()
    with peak_memory(cost, torch.device("cpu")), cp.record() as record, FlopCount(cost, record):
        step()
    return cost


def triplets(alone, cp):
    models = [copy.deepcopy(alone) for _ in range(2)]
    for saves, each in enumerate(models):
        sw.enable_parallelism(each, cp, save_memory=bool(saves))
    return *models, alone


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "phi3", "mixtral"])
def test_a_checkpointed_step_holds_less_for_little_arithmetic(kind):
    cp, ids, losses = sw.ContextParallel(), tokens(768, 1), []
    alone = tiny(kind, intermediate_size=112, head_dim=8).train()
    alone.activation_checkpointing_enable()
    models = triplets(alone, cp)

    def step(model):
        losses.append(model(ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()

    with no_gathers():
        usual, saving, _ = (cost_of(cp, lambda each=each: step(each)) for each in models)
    assert_close(losses[1], losses[2], **CLOSE)
    assert_same_gradients(*models[1:])
    assert saving.flops <= 1.2 * usual.flops and saving.memory < 0.8 * usual.memory, (saving, usual)


@torch.inference_mode()
def test_prefill():
    cp, ids = sw.ContextParallel(), tokens(384, 1)
    models = triplets(tiny(intermediate_size=1024), cp)
    usual, saving, _ = (cost_of(cp, lambda m=m: m(ids, logits_to_keep=1)) for m in models)
    assert saving.flops == usual.flops and saving.memory < 0.5 * usual.memory
    assert_close(models[1](ids).logits, models[2](ids).logits, **CLOSE)


def test_a_model_that_is_compiled_whole():
    torch.compiler.reset()
    ids, (_, model, alone) = torch.arange(45)[None], triplets(GPT(layers=1), None)
    model.compile(fullgraph=True, backend="aot_eager")
    for each in (model, alone):
        each(ids, ids)[1].backward()
    assert_same_gradients(model, alone)


def test_a_hybrid_model():
    alone = small_language_models.build("Qwen3_5MoeForCausalLM", 64).train()
    _, model, _ = triplets(alone, None)
    ids = tokens(90, 1)
    with no_gathers():
        for each in (model, alone):
            each(ids, labels=ids).loss.backward()
    assert_same_gradients(model, alone)


@pytest.mark.parametrize("build", [denoisers.wan, denoisers.flux])
def test_a_diffusion_model(build):
    alone, call = build()
    alone.enable_gradient_checkpointing()
    _, model, _ = triplets(alone, None)
    with no_gathers():
        outputs = [each(**call).sample for each in (model, alone)]
        sum(each.square().mean() for each in outputs).backward()
    assert_close(*outputs, **denoisers.CLOSE)
    assert_same_gradients(model, alone, close=denoisers.CLOSE)


class Unruly(nn.Module):
    """It writes in place, mixes tokens, and keeps a tensor."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, x):
        wide = self.up(x.tanh())
        first, second = wide[..., :32], wide[..., 32:]
        before = first + second
        wide.mul_(2)
        self.kept = self.down(x).sin()
        return self.down(before * nn.functional.silu(first)) + second.mean(1, keepdim=True)


@pytest.mark.parametrize(
    "then", ["nothing", "fsdp", pytest.param("compile", marks=pytest.mark.slow)]
)
def test_any_part_is_right(then):
    alone, ids = GPT(), tokens(50, 1)
    alone.blocks[1].mlp = Unruly()
    _, model, _ = triplets(alone, None)
    for each in (*model.blocks, model) if then == "fsdp" else ():
        fully_shard(each)
    for each in model.blocks if then == "compile" else ():
        each.compile(backend="aot_eager", fullgraph=True)
    losses = [each(ids, ids)[1] for each in (model, alone)]
    sum(losses).backward()
    assert_close(*losses, **CLOSE)
    assert_close(*[each.blocks[1].mlp.kept.sum() for each in (model, alone)], **CLOSE)
    assert_same_gradients(model, alone, lambda x: x.full_tensor() if then == "fsdp" else x)


def test_check_model_gives_a_tokens_bytes_and_the_longest_sequence():
    def report(length):
        return sw.check_model(GPT(), None, tokens(length, 2))

    short, long = report(120), report(240)
    assert len(long.bytes_per_token) == 3 and f"{long.longest_sequence:,} tokens" in str(long)
    assert 0.7 < long.bytes_per_token[0] / short.bytes_per_token[0] < 1.3
    # Two blocks save more than ten float32 tensors of 32 features each.
    assert 2 * 10 * 32 * 4 < long.bytes_per_token[0] < 10 * 2 * 10 * 32 * 4


class Gate(nn.Module):
    """It casts its input, so one device saves none of that, and then updates a statistic."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64).double(), nn.Linear(64, 32).double()
        self.switch, self.scale = nn.Linear(32, 1), torch.ones(32)

    def forward(self, x):
        out = self.down(self.up(x.double()).tanh()).float() * (self.switch(x + 0) > 0)
        out = out + self.scale
        self.scale.neg_().neg_()
        return out


class InPlace(Block):
    def forward(self, x):
        def body(x):
            x = x + self.attention(self.norm1(x))
            x += self.mlp(x)
            return self.norm2(x)

        return checkpoint(body, x, use_reentrant=False) if self.checkpoints else body(x)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_block_may_write_to_a_parts_input_afterwards(checkpoints):
    alone, ids = GPT(), tokens(50, 1)
    alone.blocks[1] = InPlace()
    alone.blocks[1].mlp, alone.blocks[1].checkpoints = Gate(), checkpoints
    _, model, _ = triplets(alone, None)
    for each in (model, alone):
        each(ids, ids)[1].backward()
    assert_same_gradients(model, alone)
    assert model.blocks[1].mlp.switch.weight.grad is None
