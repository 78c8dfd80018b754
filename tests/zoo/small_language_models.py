"""A small model, with inputs, for each causal and vision-language class of transformers.

Each default config is shrunk field by field, so a class that a later version adds is covered too.
"""

import contextlib
import dataclasses
import inspect
import math
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 256
_MOST_PARAMETERS = 10**7
# Tokens. These loop over them in Python, which takes minutes, and gigabytes of profiler events.
_LONGEST = {"rwkv": 48, "recurrent_gemma": 192, "zamba": 192}
_SPECIAL_TOKENS = 32  # at the end of the vocabulary

_VOCABULARIES = r".*vocab(_size)?(_base|_per_layer_input)?|codebook_size|num_embeddings"
# The first pattern that matches a field's whole name gives its value.
_FIELDS = {
    r"indexer_kv_heads": 1,
    _VOCABULARIES: VOCABULARY,
    r"hidden_size_per_layer_input|.*_rank|.*state_size|mamba_d_state|hc_lowrank": 8,
    r"(qk_nope|qk_rope|v)_head_dim|qk_head_dim": 8,
    r"mamba_(d_head|head_?dim)": 16,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels": 8,
    r"rotary_dim": 4,
    r"(.*_)?(key_value_heads|kv_heads|query_groups)|linear_num_key_heads": 2,
    r".*_heads|n_head": 4,
    r".*(intermediate|ffn|mlp|expert)_(\w+_)?(size|dim)(_mlp)?|d_ff|dff|d_inner|mamba_d_ssm": 64,
    r".*(hidden|embed|embedding|input|output|proj|projection)_(size|dim)|d_model|n_embd": 32,
    r"emb_dim|lru_width|(output|base|latent)_channels|dim_model_base|codebook_dim": 32,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|max_window_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention": 40,
    r"index_topk|indexer_budget": 64,
    r"(mamba_)?chunk_size": 16,
    r"max_position_embeddings|n_positions|max_(seq_len|target_positions)|n_ctx": 2048,
    r"patch_size": 4,
    r"image_size": 32,
    r"num_position_embeddings|num_patches": 64,
}
_DEPTH = r"(num_hidden|num|n|encoder|decoder|num_decoder|num_encoder)_layers|n_layer|depth"
_TOKEN = r".*token_(id|index)|image_patch_id"

# By model type, where fields have no usable default or constrain each other.
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2}
_ONE_TILE = {"image_grid_pinpoints": [[32, 32]]}
_SETTINGS = {
    "aria": {"projector_patch_to_query_dict": {64: 16}},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": {**_EXPERTS, "n_shared_experts": 1},
    "gemma3": {"mm_tokens_per_image": 16},
    "gemma3n_text": {"intermediate_size": 64, "activation_sparsity_pattern": [0.5, 0.0]},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "glm4v_moe_text": {"head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 40},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "llama4_vision_model": {"intermediate_size": 128},
    "longcat_flash": {"qk_head_dim": 16},
    "llava_next": _ONE_TILE,
    "llava_next_video": _ONE_TILE,
    "llava_onevision": _ONE_TILE,
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "vipllava": {"vision_feature_layers": [-1]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
}


def classes():
    """Each class's model type, by the class's name."""
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return dict(sorted((name, kind) for table in tables for kind, name in table.items()))


def build(name, vocabulary=VOCABULARY, **settings):
    """The same model at every call, with no dropout. `settings` go to its config."""
    model_class = getattr(transformers, name)
    sizes = _FIELDS | {_VOCABULARIES: max(vocabulary, VOCABULARY)}
    config = _shrunk(model_class.config_class(), sizes, {}, settings)
    # SDPA has no softcap, and transformers refuses the pair only when it runs.
    softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if softcap else {}
    with torch.device("meta"):
        size = model_class._from_config(config, **options).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return model_class._from_config(config, dtype=torch.float32, **options)


def inputs(model, length, batch=1):
    """Token ids with labels, and an image among them if the model takes one in a usual form."""
    ids = torch.randint(3, VOCABULARY - _SPECIAL_TOKENS, (batch, length), generator=_seeded())
    text = {"input_ids": ids, "labels": ids, "use_cache": False}
    if model.config.is_encoder_decoder:
        text["decoder_input_ids"] = ids
    for image in _images(model, batch, length):
        with contextlib.suppress(Exception), torch.no_grad():
            found = text | _with_placeholders(model, ids, image)
            model(**found)
            return found
    return text


def checked_inputs(model, length):
    """Raises if the small model does not run by itself."""
    with torch.no_grad():
        model(**inputs(model, 96))
    return inputs(model, min(length, _LONGEST.get(model.config.model_type, length)))


def _seeded():
    return torch.Generator().manual_seed(0)


def _shrunk(config, sizes, tokens, settings=()):
    fields = {each.name: vars(config).get(each.name) for each in dataclasses.fields(config)}
    depth = getattr(config, "num_hidden_layers", None)
    per_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list) and len(value) == depth > 2 and re.search("types?$", name)
    }
    # One layer of each kind, and at least two.
    kinds = list(zip(*per_layer.values(), strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, 1]
    small = {name: [value[index] for index in kept] for name, value in per_layer.items()}
    if config.model_type == "gemma4":  # it has no eyes by default
        fields["vision_config"] = transformers.Gemma4VisionConfig()
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _shrunk(value, sizes, tokens)
        elif isinstance(value, float) and re.search("drop|jitter", name):
            small[name] = 0.0
        elif re.fullmatch(_TOKEN, name) and isinstance(value, (int, list)):
            fits = isinstance(value, int) and value < 3
            small[name] = value if fits else tokens.setdefault(name, VOCABULARY - 1 - len(tokens))
        elif type(value) is int and re.fullmatch(_DEPTH, name):
            small[name] = len(kept)
        elif name in ("image_size", "patch_size") and isinstance(value, (list, tuple)):
            small[name] = [_FIELDS[name]] * len(value)
        elif type(value) is int and value > 0:
            matches = (size for pattern, size in sizes.items() if re.fullmatch(pattern, name))
            if (size := next(matches, None)) is not None:
                small[name] = size
    if (
        "is_decoder" in fields
        and not config.is_encoder_decoder
        and hasattr(config, "type_vocab_size")
    ):
        small["is_decoder"] = True  # BERT and its kin
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = 4
    if (rope := fields.get("rope_parameters")) and "vision" not in config.model_type:
        small["rope_parameters"] = _small_rope(rope, config.model_type)
    return type(config)(**small | _SETTINGS.get(config.model_type, {}) | dict(settings))


def _small_rope(rope, model_type):
    """Rotate all 8 features of a head, as 4 pairs over the axes of time, height and width."""
    if all(isinstance(each, dict) for each in rope.values()):
        return {kind: _small_rope(each, model_type) for kind, each in rope.items()}
    axes = "mrope_section" in rope or re.search("vl|glm4v|glm_ocr|omni|qwen3_5|qwen4", model_type)
    return rope | {"mrope_section": [2, 1, 1]} if axes else rope


def _images(model, batch, length):
    """The usual forms of an image. Where its size is free, it has about `length` patches."""
    accepted = inspect.signature(model.forward).parameters
    vision = getattr(model.config, "vision_config", None)
    patch, size = getattr(vision, "patch_size", None), getattr(vision, "image_size", 32)
    patch, size = (each[0] if isinstance(each, (list, tuple)) else each for each in (patch, size))
    if patch is None:
        return
    side = max(math.isqrt(length) // 6, 1) * 6  # divisible by the usual merges, of 2 and 3

    def pixels(*shape):
        return {"pixel_values": torch.randn(shape, generator=_seeded())}

    if "image_grid_thw" in accepted:
        grid = {"image_grid_thw": torch.tensor([[1, side, side]] * batch)}
        frames = getattr(vision, "temporal_patch_size", 1)
        yield pixels(batch * side**2, 3 * frames * patch**2) | grid
        yield pixels(batch * side**2, 3, patch, patch) | grid
    elif "image_position_ids" in accepted:
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(batch, -1, -1)
        yield pixels(batch, side**2, 3 * patch**2) | {"image_position_ids": places}
    else:
        sizes = {"image_sizes": torch.tensor([[size, size]] * batch)}
        yield pixels(batch, 3, size, size)
        yield pixels(batch, 3, size, size) | sizes
        yield pixels(batch, 1, 3, size, size)
        yield pixels(batch, 2, 3, size, size) | sizes


def _with_placeholders(model, ids, image):
    if model.config.is_encoder_decoder or getattr(model.config, "image_token_id", None) is None:
        return image
    owner = model if hasattr(model, "get_image_features") else model.base_model
    names = inspect.signature(owner.get_image_features).parameters
    choices = {
        name: getattr(model.config, name, None) for name in names if "vision_feature" in name
    }
    found = owner.get_image_features(**image, **choices, return_dict=True)
    features = found.last_hidden_state if found.pooler_output is None else found.pooler_output
    width = model.get_input_embeddings().embedding_dim
    count = sum(each.numel() for each in features) // width // len(ids)
    marked = torch.zeros_like(ids, dtype=torch.bool)
    marked[:, 5 : 5 + count] = True
    accepted = inspect.signature(model.forward).parameters
    kinds = {name: marked.long() for name in ("mm_token_type_ids", "token_type_ids")}
    return {
        **image,
        **{name: value for name, value in kinds.items() if name in accepted},
        "input_ids": ids.masked_fill(marked, model.config.image_token_id),
        "labels": ids.masked_fill(marked, -100),
    }
