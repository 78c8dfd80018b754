"""The main jobs, in names that all the versions of transformers that we allow have."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import seqweave as sw
from tests.models.trainers.parts import collate, language_model, samples, settings
from tests.models.trainers.runs import assert_same_run
from tests.models.trainers.test_trainer import outcome
from tests.models.transformers.models import (
    CLOSE,
    assert_same_generation,
    assert_same_step,
    packed,
    padded,
    pair,
    tiny,
    tokens,
)
from tests.sweep import recurrent
from tests.usage import no_gathers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("save_memory", [False, True])
def test_training(kind, save_memory):
    model = copy.deepcopy(alone := tiny(kind))
    model.gradient_checkpointing_enable()
    sw.enable_parallelism(model, save_memory=save_memory)
    with no_gathers():
        for inputs in (padded(), packed()):
            assert_same_step(alone, model, inputs)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(cache):
    assert_same_generation(*pair(), tokens(), cache_implementation=cache)


@pytest.mark.ranks(3)
def test_compiled_blocks():
    alone, model = pair()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(alone, model, packed())


@pytest.mark.ranks(3)
@torch.no_grad()
def test_a_hybrid():
    model, ids = copy.deepcopy(alone := recurrent.build("Qwen3_5ForCausalLM")), tokens()
    sw.enable_parallelism(model)
    assert_close(model(ids).logits, alone(ids).logits, **CLOSE)


def train(enable, folder):
    given = settings(folder)
    del given["activation_checkpointing"]
    arguments = transformers.TrainingArguments(**given)
    enable(trainer := transformers.Trainer(language_model(), arguments, collate, samples(7)))
    trainer.train()
    return outcome(trainer)


def test_a_trainer(pool):
    assert_same_run(pool, 2, train)
