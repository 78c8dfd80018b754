"""`torch.compile(fullgraph=True)` of whole models and of their blocks."""

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from tests.models.transformers.models import CLOSE, assert_same_step, packed, padded, tiny, tokens
from tests.zoo.small_language_models import build

GEMMA = {"sliding_window": 5, "initializer_range": 0.2}


def pair_of(name, **options):
    torch._dynamo.reset()
    settings = GEMMA if "Gemma" in name else {"num_hidden_layers": 1, "initializer_range": 0.2}
    alone, parallel = (build(name, **settings) for _ in "12")
    sw.enable_parallelism(parallel, **options)
    return alone, parallel


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", pytest.param("Gemma4ForCausalLM", marks=pytest.mark.slow)]
)
def test_a_whole_model(name):
    alone, parallel = pair_of(name)
    compiled = torch.compile(parallel, fullgraph=True, backend="aot_eager")
    assert_same_step(alone, compiled, packed())
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_step(alone, compiled, packed([2, 2, 9, 10], [23]))


@pytest.mark.ranks(2)
@torch.no_grad()
def test_padding_and_the_cache_that_a_model_makes_by_default():
    alone, parallel = pair_of("LlamaForCausalLM")
    compiled, inputs = torch.compile(parallel, fullgraph=True, backend="aot_eager"), padded()
    assert_close(compiled.eval()(**inputs).logits, alone.eval()(**inputs).logits, **CLOSE)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_new_lengths_share_a_graph():
    alone, parallel = pair_of("LlamaForCausalLM", sharded_outputs=True)
    compiled = torch.compile(parallel, fullgraph=True, backend="aot_eager")
    for length in (23, 30, 41, 44):
        ids = tokens(length)
        with torch._dynamo.config.patch(error_on_recompile=length > 30):
            assert_same_step(alone, compiled, {"input_ids": ids, "labels": ids, "use_cache": False})


@pytest.mark.ranks(2)
def test_checkpoints_in_a_model_that_was_compiled_first():
    torch._dynamo.reset()
    alone, model = (tiny(num_hidden_layers=1) for _ in "12")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    sw.enable_parallelism(compiled)
    model.activation_checkpointing_enable()
    # transformers needs this to compile a checkpoint, also on one device.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_same_step(alone, compiled, packed())


@pytest.mark.ranks(2)
def test_blocks_compiled_one_by_one_share_a_graph():
    torch._dynamo.reset()
    alone, parallel = tiny(), tiny()
    sw.enable_parallelism(parallel)
    for layer in parallel.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_step(alone, parallel, packed())


@pytest.mark.ranks(2)
def test_enabling_one_model_keeps_the_graphs_of_another():
    torch._dynamo.reset()
    other, ids = torch.compile(tiny(num_hidden_layers=1), fullgraph=True, backend="eager"), tokens()
    expected = other(ids).logits
    model = tiny(num_hidden_layers=1)
    sw.enable_parallelism(model)
    assert_close(model(ids).logits, expected, **CLOSE)
    with torch._dynamo.config.patch(error_on_recompile=True):
        other(ids)
