"""Gradients equal one device's, under what people train with."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import seqweave as sw
from tests.models.transformers.models import (
    VOCABULARY,
    assert_same_generation,
    assert_same_gradients,
    assert_same_step,
    packed,
    padded,
    pair,
    tiny,
    tokens,
    whole,
)
from tests.zoo import small_language_models


def fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": fsdp}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("enable_first", [True, False])
def test_data_parallel_wrappers(wrapper, enable_first):
    alone, model, inputs = tiny("gpt_oss").train(), tiny("gpt_oss").train(), padded()
    if enable_first:
        sw.enable_parallelism(model)
    wrapped = WRAPPERS[wrapper](model)
    if not enable_first:
        sw.enable_parallelism(wrapped)
    output = wrapped(**inputs)
    assert output.logits.is_pending
    (output.loss + alone(**inputs).loss).backward()
    assert_same_gradients(model, alone, whole)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_data_by_context_mesh(wrapper):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context"))
    alone, model = pair("gemma2", sw.ContextParallel(mesh=mesh["context"]))
    model.train().activation_checkpointing_enable()
    batches = packed([7, 16]), packed([3, 9, 7])
    wrapped = WRAPPERS[wrapper](model)
    wrapped(**batches[mesh["data"].get_local_rank()]).loss.backward()
    (sum(alone(**batch).loss for batch in batches) / 2).backward()
    assert_same_gradients(model, alone, whole)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_replay_their_own_call(reentrant):
    models, batches = pair("gemma2"), (packed(), padded(31))
    for model in models:
        model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
        losses = [model(**batch).loss for batch in batches]
        for loss in losses:
            loss.backward()
    assert_same_gradients(*models[::-1])


class TokenTable(torch.nn.Module):
    def __init__(self, ids):
        super().__init__()
        self.table, self.ids = torch.nn.Embedding(VOCABULARY, 32), ids

    def forward(self, hidden):
        return hidden + self.table(self.ids)


@pytest.mark.ranks(3)
def test_a_replay_shards_an_embedding_inside_a_layer_as_its_forward_did():
    inputs, models = packed(), (tiny(), tiny())
    table = TokenTable(inputs["input_ids"])
    for model in models:
        model.model.layers[0].mlp = copy.deepcopy(table)
    sw.enable_parallelism(models[1])
    models[1].activation_checkpointing_enable({"use_reentrant": False})
    assert_same_step(*models, inputs)


@pytest.mark.ranks(3)
def test_the_checkpoint_wrapper_of_torch():
    alone, parallel = pair()
    layers = parallel.model.layers
    sw.disable_parallelism(parallel)
    layers[1] = checkpoint_wrapper(layers[1])  # one is wrapped after enabling, and one before
    sw.enable_parallelism(parallel)
    layers[0] = checkpoint_wrapper(layers[0])
    assert_same_step(alone, parallel, packed())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["Llama4ForCausalLM", "Qwen3NextForCausalLM"])
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_checkpoints_of_experts_and_recurrences(name):
    alone, parallel = models = [small_language_models.build(name) for _ in "12"]
    sw.enable_parallelism(parallel)
    for model in models:
        model.activation_checkpointing_enable({"use_reentrant": False})
    assert_same_step(alone, parallel, small_language_models.inputs(alone, 50, batch=2))


@pytest.mark.ranks(3)
def test_a_flop_counter_sees_a_share_of_forward_and_backward():
    models, counts = pair(), []
    inputs = packed([96])
    for model in models:
        with FlopCounterMode(display=False) as counter:
            model(**inputs).loss.backward()
        counts.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert counts[0] == 3 * counts[1]
    assert_same_gradients(*models[::-1])


@pytest.mark.ranks(3)
def test_a_replay_draws_the_same_dropout():
    inputs, models = packed(), [pair(attention_dropout=0.5)[1].train() for _ in "12"]
    models[1].activation_checkpointing_enable()
    for model in models:
        torch.manual_seed(1)
        loss = model(**inputs).loss
        loss.backward()
        assert abs(loss - model.eval()(**inputs).loss) > 1e-3
    assert_same_gradients(*models, reduce=whole)


@pytest.mark.ranks(3)
def test_autocast_is_as_accurate_as_on_one_device():
    exact, inputs = tiny("gpt_oss"), packed()
    exact(**inputs).loss.backward()
    errors = []
    for model in pair("gpt_oss"):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.train()(**inputs).loss
        loss.backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors.append(sum((a.grad - b.grad).square().sum() for a, b in pairs).sqrt())
    assert 0 < errors[1] < 2 * errors[0]


@pytest.mark.ranks(3)
def test_twenty_steps_follow_the_one_process_curve():
    alone, parallel = pair()
    batches, curves = [packed(), padded()] * 10, []
    for model in (alone.train(), DistributedDataParallel(parallel.train())):
        optimizer, curve = torch.optim.AdamW(model.parameters(), lr=1e-2), []
        for batch in batches:
            curve.append(model(**batch).loss)
            curve[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(curve))
    assert_close(curves[1], curves[0], atol=1e-4, rtol=1e-4)
    assert curves[0][-1] < curves[0][0] / 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("method", ["lora", "prompt", "prefix"])
def test_peft(method):
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    }[method]
    alone = peft.get_peft_model(tiny(), config)
    parallel = copy.deepcopy(alone)
    sw.enable_parallelism(parallel)
    assert_same_step(alone, parallel, padded(41))
    ids = tokens()
    assert_same_generation(alone, parallel, None, input_ids=ids, attention_mask=ids > 0)


@pytest.mark.ranks(3)
def test_an_adapter_comes_and_goes_after_enabling():
    options = {"init_lora_weights": False, "use_dora": True, "modules_to_save": ["embed_tokens"]}
    models = []
    for model in pair():
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)))
    assert_same_step(*models, padded())
    assert_same_step(*[each.merge_and_unload().requires_grad_() for each in models], padded())
