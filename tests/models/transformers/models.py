"""Tiny language models, and their comparison with one process."""

import copy

import torch
import transformers
from torch.testing import assert_close

import seqweave as sw
from tests.reference import gradient

transformers.logging.set_verbosity_error()

VOCABULARY = 50
CLOSE = {"atol": 2e-5, "rtol": 1e-4}
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "sliding_window": 5,
    "attention_chunk_size": 6,
    "intermediate_size_mlp": 24,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 0.5,
    "query_pre_attn_scalar": 4,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "mlp_only_layers": [0],
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
}


def tiny(model_type="llama", auto=transformers.AutoModelForCausalLM, **settings):
    """The same model on every rank, with no dropout, in evaluation mode."""
    default = transformers.AutoConfig.for_model(model_type)
    small = {
        name: value
        for name, value in _SMALL.items()
        if hasattr(default, name) and not isinstance(getattr(type(default), name, None), property)
    }
    small |= {name: 0.0 for name in default.to_dict() if name.endswith(("dropout", "pdrop"))}
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = 4
    if len(kinds := sorted(set(getattr(default, "layer_types", None) or ()))) > 1:
        small["layer_types"] = kinds[::-1]
    config = transformers.AutoConfig.for_model(model_type, **small | settings)
    torch.manual_seed(0)
    softcap = getattr(config, "attn_logit_softcapping", None)
    return auto.from_config(config, attn_implementation="eager" if softcap else None).eval()


def pair(model_type="llama", cp=None, sharded_outputs=False, **settings):
    """A model on one process, and its parallel twin."""
    alone = tiny(model_type, **settings)
    parallel = copy.deepcopy(alone)
    sw.enable_parallelism(parallel, cp, sharded_outputs=sharded_outputs)
    return alone, parallel


def tokens(length=23, batch=2):
    return torch.randint(1, VOCABULARY, (batch, length))


def padded(length=23):
    """One sample padded on the left, and one on the right. Only real tokens predict."""
    ids, mask = tokens(length), torch.ones(2, length, dtype=torch.long)
    mask[0, :9] = mask[1, -4:] = 0
    labels = ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def packed(*lengths):
    lengths = lengths or ([7, 1, 15], [12, 11])
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ids = tokens(positions.size(1), len(positions))
    return {"input_ids": ids, "position_ids": positions, "labels": ids, "use_cache": False}


def assert_same_gradients(parallel, alone, reduce=lambda own: own, close=CLOSE):
    for ours, (name, theirs) in zip(parallel.parameters(), alone.named_parameters(), strict=True):
        message = lambda text, name=name: f"{name}: {text}"  # noqa: E731
        assert_close(reduce(gradient(ours)), gradient(theirs), **close, msg=message)


def assert_same_step(alone, parallel, inputs, close=CLOSE):
    """The loss and the gradients, in training mode."""
    losses = []
    for model in (alone, parallel):
        model.train().zero_grad()
        losses.append(model(**inputs).loss)
        losses[-1].backward()
    assert_close(losses[1], losses[0], **close)
    assert_same_gradients(parallel, alone, close=close)


def assert_same_generation(alone, parallel, ids, **keywords):
    """The tokens, and the logits behind them, as a random model's tokens show little."""
    keywords = {
        "max_new_tokens": 6,
        "return_dict_in_generate": True,
        "output_logits": True,
        **keywords,
    }
    expected, found = (model.eval().generate(ids, **keywords) for model in (alone, parallel))
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **CLOSE)
    return found


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
