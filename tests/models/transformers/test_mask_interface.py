"""The structured masks show what transformers' own tensors do, and those are never built."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import masking_utils as host

import seqweave as sw
from seqweave.integrations.transformers import mask_functions
from tests.models.transformers.models import CLOSE, assert_same_step, packed, padded, pair, tokens

POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 0, 1, 2, 3, 4], [*range(7, 19)]])
DOCUMENTS = host.packed_sequence_mask_function(host.find_packed_sequence_indices(POSITIONS))
IMAGES = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, 2, 2, 2, -1], [-1] * 8 + [0] * 4])
CHUNKS = host.chunked_causal_mask_function(4, torch.tensor([0, 3]))
WINDOW = host.sliding_window_causal_mask_function(3)


def in_documents(function):
    return host.and_masks(host.remap_positions_for_packed_sequence(function, POSITIONS), DOCUMENTS)


def shown(mask, queries, keys):
    """Which keys each query gives weight to."""
    query, key = torch.zeros(2, queries, 1, keys), torch.zeros(2, keys, 1, keys)
    values = torch.eye(keys)[None, :, None].expand_as(key)
    return sw.attention(query, key, values, mask=mask).transpose(1, 2) > 0


@pytest.mark.parametrize(("first_query", "first_key"), [(0, 0), (9, 2)])
@pytest.mark.parametrize(
    "function",
    [
        host.causal_mask_function,
        host.bidirectional_mask_function,
        host.sliding_window_bidirectional_mask_function(2),
        WINDOW,
        CHUNKS,
        in_documents(host.causal_mask_function),
        in_documents(WINDOW),
        host.and_masks(
            host.or_masks(host.causal_mask_function, host.blockwise_overlay(IMAGES)),
            host.sliding_window_overlay(2),
        ),
    ],
)
def test_the_masks_of_transformers_are_read_exactly(function, first_query, first_key):
    queries, keys = 12 - first_query, 12 - first_key
    mask, exact = mask_functions.read(function, 2, first_key, 12)
    expected = host.sdpa_mask(
        2, queries, keys, first_query, first_key, function, allow_is_causal_skip=False
    )
    assert exact and torch.equal(shown(mask, queries, keys), expected)


@pytest.mark.parametrize(
    "function",
    [
        host.blockwise_overlay(IMAGES % 2),  # a group in several runs
        host.packed_sequence_mask_function(POSITIONS),
        host.remap_positions_for_packed_sequence(host.causal_mask_function, POSITIONS),
        host.or_masks(WINDOW, lambda b, h, q, k: k < 2),
        host.and_masks(WINDOW, lambda b, h, q, k: k != 2),
        lambda b, h, q, k: torch.logical_or(k <= q, k == 7),
    ],
)
def test_any_other_is_bounded_and_known_to_be_inexact(function):
    mask, exact = mask_functions.read(function, 2, 0, 12)
    expected = host.sdpa_mask(2, 12, 12, mask_function=function, allow_is_causal_skip=False)
    assert not exact and (shown(mask, 12, 12) | ~expected).all()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_model_with_a_mask_function_of_its_own(implementation):
    module = transformers.models.llama.modeling_llama
    table = torch.rand(2, 23) < 0.7

    def create(**given):
        sinks_and_table = {
            "or_mask_function": lambda b, h, q, k: k == q + 1,
            "and_mask_function": lambda b, h, q, k: table[b][k] | (q == k),
        }
        return host.create_causal_mask(**given, **sinks_and_table)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "create_causal_mask", create)
        alone, parallel = pair()
        for model in (alone, parallel):
            model.set_attn_implementation(implementation)
        assert_same_step(alone, parallel, padded())
        with Sizes():  # any dispatch mode
            assert_same_step(alone, parallel, padded())


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_hook_may_read_or_change_the_mask():
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][:, :, 15:, 12] = False

    def as_bias(module, args, kwargs):
        bias = torch.where(kwargs["attention_mask"], 0.1 * torch.arange(23), -torch.inf)
        return args, {**kwargs, "attention_mask": bias}

    for hook in (hide_a_key, as_bias):
        models = pair()
        for model in models:
            model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
        assert_same_step(*models, packed())


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore")
def test_a_positional_mask_survives_offloaded_checkpoints_and_backward_hooks():
    """GPT-2 passes its mask by position, so autograd takes it for an input."""
    for reentrant in (True, False):
        alone, parallel = pair("gpt2")
        parallel.activation_checkpointing_enable({"use_reentrant": reentrant})
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            assert_same_step(alone, parallel, packed())
    alone, parallel = pair("gpt2")
    parallel.transformer.h[1].register_full_backward_hook(lambda *_: None)
    assert_same_step(alone, parallel, packed())


@pytest.mark.ranks(3)
def test_padded_rows_are_what_each_implementation_gives():
    """SDPA gives a row that sees no key zeros, and eager attention the mean of the values."""
    inputs = padded()
    for implementation in ("sdpa", "eager"):
        alone, parallel = pair("mistral")
        for model in (alone, parallel):
            model.set_attn_implementation(implementation)
        assert_close(parallel(**inputs).logits, alone(**inputs).logits, **CLOSE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("kind", "settings", "compiled"),
    [("llama", {}, False), ("llama", {}, True), ("gemma2", {"attn_logit_softcapping": 0.5}, False)],
)
def test_a_padded_row_that_counts_in_the_loss_passes_its_gradient(kind, settings, compiled):
    alone, parallel = pair(kind, **settings)
    for model in (alone, parallel):
        model.set_attn_implementation("eager")
    for layer in parallel.model.layers if compiled else ():
        layer.compile(backend="aot_eager", fullgraph=True)
    inputs = {**padded(), "use_cache": False}
    assert_same_step(alone, parallel, {**inputs, "labels": inputs["input_ids"]})


class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and not out.is_meta:
            self.largest = max(self.largest, out.untyped_storage().nbytes())
        return out


@pytest.mark.ranks(3)
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "llama4_text", "falcon"])
@torch.no_grad()
def test_no_square_mask_is_built(model_type):
    length = 1536
    _, parallel = pair(model_type, sharded_outputs=True, max_position_embeddings=length)
    valid = (torch.arange(length) > 9)[None]
    for inputs in (packed([700, 836]), {"input_ids": tokens(length, 1), "attention_mask": valid}):
        with Sizes() as sizes:
            parallel(**inputs)
        assert 0 < sizes.largest < length**2 / 3
