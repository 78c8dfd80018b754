"""Models of diffusers that use flex attention, and those of transformers that have an indexer."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.sharded.parity import check
from tests.zoo import small_language_models, small_models

LENGTH = 75  # which no other dimension of these models has


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["AnyFlowFARTransformer3DModel", "Kandinsky6SRTransformer3DModel"])
def test_models_with_flex_attention(name):
    model, inputs = small_models.build(name)
    with torch.no_grad():  # flex has no backward on the CPU
        gathers = check(model, **inputs, share=None)
    assert not gathers, gathers


class Squares(TorchDispatchMode):
    """Lists the operations that make a tensor with two dimensions of the whole length."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not each.is_meta:
                whole = [size for size in each.shape if size in (LENGTH, LENGTH + 1)]
                is_view = each.untyped_storage().nbytes() < LENGTH**2
                self.found += [str(op)] * (len(whole) > 1 and not is_view)
        return result


@pytest.mark.ranks(3)
@pytest.mark.parametrize("batch", ["full", "padded", "packed"])
def test_deepseek_s_indexer_builds_nothing_of_length_by_length(batch):
    model = small_language_models.build("DeepseekV32ForCausalLM", index_topk=9)
    inputs = small_language_models.inputs(model, LENGTH, batch=1 if batch == "packed" else 2)
    del inputs["labels"]
    if batch == "padded":
        inputs["attention_mask"] = (torch.arange(LENGTH) >= torch.tensor([[0], [31]])).long()
    elif batch == "packed":
        inputs["cu_seq_lens_q"] = torch.tensor([0, 20, 61, LENGTH], dtype=torch.int32)
    with Squares() as alone:
        model(**inputs)
    assert not (gathers := check(model, **inputs, share=None)), gathers
    with Squares() as parallel:
        model(**inputs)
    assert alone.found and not parallel.found


@pytest.mark.ranks(3)
def test_deepseek_v4_stays_on_shards():
    model = small_language_models.build("DeepseekV4ForCausalLM")
    inputs = small_language_models.inputs(model, LENGTH)
    del inputs["labels"]
    assert not (gathers := check(model, **inputs, share=None)), gathers


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Kolibri1_1ForCausalLM", {"head_dim": 16, "index_num_heads": 2}),
        ("MiniMaxM3VLForCausalLM", {"layer_types": ["indexed_attention"] * 2, "index_n_heads": 2}),
    ],
)
def test_indexers_that_make_their_own_causal_masks(name, settings):
    model = small_language_models.build(name, **settings)
    small = {
        "topk": 8,
        "num_sink_tokens": 2,
        "num_local_tokens": 2,
        "topk_blocks": 2,
        "block_size": 4,
    }
    indexers = [each for each in model.modules() if type(each).__name__.endswith("Indexer")]
    for indexer in indexers:
        vars(indexer).update({name: small[name] for name in small if hasattr(indexer, name)})
    inputs = {"input_ids": torch.randint(3, 200, (1, LENGTH)), "use_cache": False}
    with torch.no_grad():
        check(model, **inputs, share=None)
        with Squares() as parallel:
            model(**inputs)
    assert indexers and not parallel.found, parallel.found
