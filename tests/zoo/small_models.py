"""Every transformer class in diffusers, built small with random weights, and a call for each.

`SMALL` and `_usual` give each argument a value by its name. `MODELS` lists only what differs.
"""

import inspect

import diffusers
import torch
from diffusers.models import transformers
from torch import arange, ones, randn, tensor, zeros

BATCH, TEXT, WIDTH, CHANNELS = 2, 5, 32, 4
TEXT_WIDTH, POOLED, AXES = 24, 12, (4, 6, 6)
FRAMES, HEIGHT, BREADTH = 2, 10, 14
TOKENS = 35  # of one frame in patches of 2; 3 ranks divide neither this nor the 2 heads


def _all(names, value):
    return dict.fromkeys(names.split(), value)


SMALL = {
    **_all("num_attention_heads num_heads n_heads nheads num_key_value_heads n_kv_heads", 2),
    **_all("num_kv_heads num_cross_attention_heads", 2),
    **_all("attention_head_dim head_dim cross_attention_head_dim", 16),
    **_all("hidden_size dim model_dim caption_projection_dim", WIDTH),
    **_all("num_layers num_hidden_layers n_layers depth num_visual_blocks", 2),
    **_all("num_single_layers num_refiner_layers n_refiner_layers num_text_blocks", 1),
    **_all("ffn_dim ff_dim intermediate_size ffn_hidden_size", 64),
    **_all("in_channels out_channels in_visual_dim out_visual_dim", CHANNELS),
    **_all("text_dim text_embed_dim joint_attention_dim caption_channels", TEXT_WIDTH),
    **_all("cap_feat_dim in_text_dim context_in_dim text_in_dim", TEXT_WIDTH),
    **_all("pooled_projection_dim in_text_dim2", POOLED),
    **_all("axes_dims_rope rope_axes_dim axes_dims rope_axes_dim rope_dim_list", AXES),
    **_all("freq_dim time_embed_dim time_dim condition_dim multiple_of", 16),
    "cross_attention_dim": WIDTH,
    "rope_max_seq_len": 32,
}


def image(channels=CHANNELS, height=HEIGHT, batch=BATCH):
    return randn(batch, channels, height, BREADTH)


def square():
    return image(height=BREADTH)


def video(channels=CHANNELS, frames=FRAMES, batch=BATCH):
    return randn(batch, channels, frames, HEIGHT, BREADTH)


def frames_first():
    return video().transpose(1, 2)


def tokens(width=CHANNELS, length=TOKENS, batch=BATCH):
    return randn(batch, length, width)


def text(width=TEXT_WIDTH, batch=BATCH):
    return tokens(width, TEXT, batch)


def valid(length=TEXT):
    """The second sample ends in padding."""
    return arange(length) < tensor([[length], [length - 2]])


def ids(length, axes=3):
    return torch.randint(7, (length, axes)).float()


def rotary(length, size=16):
    angles = randn(length, size // 2).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def _usual():
    return {
        "encoder_hidden_states": text(),
        "encoder_attention_mask": valid(),
        "encoder_hidden_states_mask": valid(),
        "pooled_projections": randn(BATCH, POOLED),
        "timestep": tensor([3.0, 7.0]),
        "img_ids": ids(TOKENS),
        "txt_ids": ids(TEXT),
        "img_shapes": [[(1, 5, 7)]] * BATCH,
        **_all("original_size target_size crop_coords", tensor([[80.0, 112.0]] * BATCH)),
    }


def _packed(**streams):
    """MiniMax H3's one sequence, with an index of each stream's place in it."""
    length = sum(streams.values())
    places = arange(length).split(list(streams.values()))
    return {
        **{f"{name}_indices": place for name, place in zip(streams, places, strict=True)},
        "timestep_indices": arange(length) % 2,
        "token_tags": arange(length) % 3,
        "position_ids": ids(length),
        "hidden_states": tokens(4 * CHANNELS),
    }


def _wan_animate_2():
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    return {
        "hidden_states": list(video()),
        "condition_latents": list(video()),
        "encoder_hidden_states": list(text()),
        "kv_cache": WanAnimate2KVCache(2),
        "kv_cache_mode": "extract",
        "seq_len": FRAMES * TOKENS,
        "offset_grid_sizes": tensor([[FRAMES, 5, 7]] * BATCH),
    }


def _cosmos3():
    vision = arange(TEXT, TEXT + TOKENS)
    return {
        "input_ids": arange(TEXT),
        "text_indexes": arange(TEXT),
        "position_ids": ids(TEXT + TOKENS).long().T,
        "und_len": TEXT,
        "sequence_length": TEXT + TOKENS,
        "vision_tokens": [video(frames=1, batch=1)],
        "vision_token_shapes": [(1, 5, 7)],
        "vision_sequence_indexes": vision,
        "vision_mse_loss_indexes": vision,
        "vision_timesteps": ones(TOKENS),
        "vision_noisy_frame_indexes": [arange(1)],
    }


def _kandinsky_s2v():
    def places(*sizes):
        return [arange(size) for size in sizes]

    def latents(frames):
        return randn(1, frames, HEIGHT, BREADTH, CHANNELS)

    return {
        "hidden_states": latents(FRAMES),
        "encoder_hidden_states": text(batch=1),
        "audio_hidden_states": text(batch=1),
        "reference_hidden_states": latents(1),
        "memory_hidden_states": [latents(1)] * 3,
        "timestep": ones(1),
        "pooled_projections": randn(1, POOLED),
        "visual_rope_pos": places(FRAMES, 5, 7),
        "reference_rope_pos": places(1, 5, 7),
        "memory_rope_pos": [places(1, 5, 7)] * 3,
        "text_rope_pos": arange(TEXT),
        "audio_rope_pos": arange(TEXT),
    }


_COG = {"sample_width": BREADTH, "sample_height": HEIGHT, "sample_frames": 5}
_COG |= {"max_text_seq_length": TEXT, "use_rotary_positional_embeddings": True}
_FOUR_AXES = {"axes_dims_rope": (4, 4, 4, 4)}
_H3 = {"time_embed_hidden_dim": 16, "rope_freq_dim": 2}
_LTX2 = {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8}
_LTX2 |= {"audio_cross_attention_dim": 16, "audio_in_channels": 4, "audio_out_channels": 4}
_GRID = {"num_frames": 1, "height": 5, "width": 7}

# The class, its settings, and a function that gives its inputs, or just its hidden states.
MODELS = {
    "AceStepTransformer1DModel": (
        {"in_channels": 12, "audio_acoustic_hidden_dim": 4, "sliding_window": 8},
        lambda: {
            "hidden_states": tokens(length=70),
            "context_latents": tokens(8, 70),
            "timestep_r": ones(BATCH),
            "encoder_hidden_states": text(WIDTH),
        },
    ),
    "AllegroTransformer3DModel": (
        {"attention_head_dim": 24, "cross_attention_dim": 48},
        lambda: {
            "hidden_states": video(),
            "image_rotary_emb": ([rotary(8, 8)] * 3, list(torch.randint(8, (3, 1, 70)))),
        },
    ),
    "AnyFlowFARTransformer3DModel": (
        {"chunk_partition": (1, 1)},
        lambda: {
            "hidden_states": randn(BATCH, FRAMES, CHANNELS, 8, 16),
            **_all("timestep r_timestep", ones(BATCH, FRAMES)),
            "chunk_partition": [1, 1],
        },
    ),
    "AnyFlowTransformer3DModel": (
        {},
        lambda: {
            "hidden_states": frames_first(),
            **_all("timestep r_timestep", torch.rand(BATCH, FRAMES)),
        },
    ),
    "AuraFlowTransformer2DModel": (
        {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "pos_embed_max_size": 256},
        lambda: randn(BATCH, CHANNELS, 22, 22),
    ),
    "BriaFibo2Transformer2DModel": (
        {"injection_layer_ids": (1,), "perceiver_num_layers": 1, "gist_step": 2}
        | {"min_num_gist_tokens": 2, "max_num_gist_tokens": 4}
        | {"gist_min_text_len": 2, "gist_max_text_len": 8},
        lambda: {
            "hidden_states": image(),
            "encoder_hidden_states": randn(BATCH, 2, TEXT, TEXT_WIDTH),
        },
    ),
    "BriaFiboTransformer2DModel": (
        {"text_encoder_dim": 8},
        lambda: {"hidden_states": tokens(), "text_encoder_layers": [text(8) for _ in range(3)]},
    ),
    "BriaTransformer2DModel": ({}, tokens),
    "ChromaTransformer2DModel": (
        {"approximator_hidden_dim": 16, "approximator_layers": 1},
        lambda: {"hidden_states": tokens(), "attention_mask": valid(TEXT + TOKENS).float()},
    ),
    "ChronoEditTransformer3DModel": ({}, video),
    "CogVideoXTransformer3DModel": (
        _COG,
        lambda: {"hidden_states": frames_first(), "image_rotary_emb": rotary(70)},
    ),
    "CogView3PlusTransformer2DModel": ({}, image),
    "CogView4Transformer2DModel": (
        {"rope_axes_dim": (16, 16)},
        lambda: {"hidden_states": image(), "attention_mask": valid()},
    ),
    "ConsisIDTransformer3DModel": (
        _COG,
        lambda: {"hidden_states": frames_first(), "image_rotary_emb": rotary(70)},
    ),
    "Cosmos3OmniTransformer": (
        {"latent_channel": 4, "patch_latent_dim": 16, "vocab_size": 8, "dtype": "float32"}
        | {"rope_axes_dim": (4, 2, 2)},
        _cosmos3,
    ),
    "CosmosTransformer3DModel": (
        {"adaln_lora_dim": 4, "max_size": (4, 16, 16), "concat_padding_mask": False},
        lambda: {"hidden_states": video(), "attention_mask": valid()},
    ),
    "DiTTransformer2DModel": (
        {"sample_size": BREADTH},
        lambda: {"hidden_states": square(), "class_labels": arange(BATCH)},
    ),
    "DreamLiteTransformer2DModel": (
        {"norm_num_groups": 2, "cross_attention_dim": TEXT_WIDTH},
        image,
    ),
    "EasyAnimateTransformer3DModel": ({"patch_size": 2, "mmdit_layers": 1}, video),
    "ErnieImageTransformer2DModel": (
        {},
        lambda: {"hidden_states": image(), "text_bth": text(), "text_lens": valid().sum(1)},
    ),
    "Flux2Transformer2DModel": (
        _FOUR_AXES | {"guidance_embeds": False},
        lambda: {"hidden_states": tokens(), "img_ids": ids(TOKENS, 4), "txt_ids": ids(TEXT, 4)},
    ),
    "Flux3Transformer2DModel": (
        _FOUR_AXES,
        lambda: {"hidden_states": tokens(), "img_ids": ids(TOKENS, 4), "txt_ids": ids(TEXT, 4)},
    ),
    "FluxTransformer2DModel": (
        {},
        # It multiplies these by 1,000, and Inductor rounds the sine of a large angle differently.
        lambda: {"hidden_states": tokens(), "timestep": tensor([0.003, 0.007])},
    ),
    "GlmImageTransformer2DModel": (
        {"prior_vq_quantizer_codebook_size": 8},
        lambda: {
            "hidden_states": image(),
            "prior_token_id": torch.randint(8, (BATCH, TOKENS)),
            "prior_token_drop": tensor([False, True]),
        },
    ),
    "HeliosTransformer3DModel": (
        {"rope_dim": AXES},
        lambda: {
            "hidden_states": video(),
            "latents_history_short": video(frames=1),
            "indices_latents_history_short": zeros(BATCH, 1),
        },
    ),
    "HiDreamImageTransformer2DModel": (
        {"patch_size": 2, "caption_channels": [TEXT_WIDTH] * 2, "text_emb_dim": POOLED}
        | {"axes_dims_rope": AXES, "max_resolution": (14, 14), "llama_layers": [0, 1, 2]},
        lambda: {
            "hidden_states": square(),
            "timesteps": ones(BATCH),
            "encoder_hidden_states_t5": text(),
            "encoder_hidden_states_llama3": torch.stack([text() for _ in range(3)]),
            "pooled_embeds": randn(BATCH, POOLED),
        },
    ),
    "HunyuanDiT2DModel": (
        {"patch_size": 2, "num_layers": 4, "cross_attention_dim_t5": 8}
        | {"text_len": 2, "text_len_t5": 3, "use_style_cond_and_image_meta_size": False},
        lambda: {
            "hidden_states": image(),
            "encoder_hidden_states": tokens(WIDTH, 2),
            "text_embedding_mask": ones(BATCH, 2),
            "encoder_hidden_states_t5": tokens(8, 3),
            "text_embedding_mask_t5": valid(3),
            "image_rotary_emb": rotary(TOKENS),
        },
    ),
    "HunyuanImageTransformer2DModel": ({"rope_axes_dim": (8, 8)}, image),
    "HunyuanVideo15Transformer3DModel": (
        {"text_embed_2_dim": 8, "image_embed_dim": 8},
        lambda: {
            "hidden_states": video(frames=1),
            "encoder_hidden_states_2": text(8),
            "encoder_attention_mask_2": valid(),
            "image_embeds": tokens(8, 2),
        },
    ),
    "HunyuanVideoFramepackTransformer3DModel": (
        {"guidance_embeds": False, "has_image_proj": True, "image_proj_dim": 8}
        | {"has_clean_x_embedder": True},
        lambda: {
            "hidden_states": video(),
            "image_embeds": tokens(8, 2),
            "indices_latents": arange(FRAMES),
            **_all("latents_clean latents_history_2x latents_history_4x", video(frames=4)),
            "indices_latents_clean": arange(4),
            **_all("indices_latents_history_2x indices_latents_history_4x", arange(4)),
        },
    ),
    "HunyuanVideoTransformer3DModel": ({"guidance_embeds": False}, video),
    "Ideogram4Transformer2DModel": (
        {"adaln_dim": 16, "llm_features_dim": TEXT_WIDTH, "mrope_section": (4, 2, 2)},
        lambda: {
            "hidden_states": tokens(),
            "encoder_hidden_states": tokens(TEXT_WIDTH),
            "position_ids": ids(TOKENS).long().expand(BATCH, -1, -1),
            "segment_ids": valid(TOKENS).long(),
            "indicator": torch.where(arange(TOKENS) < TEXT, 3, 2).expand(BATCH, -1),
        },
    ),
    "JoyImageEditPlusTransformer3DModel": (
        {},
        lambda: {
            "hidden_states": randn(BATCH, TOKENS, CHANNELS, 1, 2, 2),
            "shape_list": [[(1, 5, 7)], [(1, 5, 6)]],
        },
    ),
    "JoyImageEditTransformer3DModel": ({}, video),
    "Kandinsky5Transformer3DModel": (
        {},
        lambda: {
            "hidden_states": video().movedim(1, -1),
            "visual_rope_pos": [arange(FRAMES), arange(5), arange(7)],
            "text_rope_pos": arange(TEXT),
        },
    ),
    "Kandinsky6SRTransformer3DModel": ({}, lambda: randn(BATCH, FRAMES, 8, 16, 2 * CHANNELS + 1)),
    "Kandinsky6Transformer3DModel": (
        {"visual_cond": False, "in_audio_dim": 4, "out_audio_dim": 4},
        lambda: {"hidden_states": video().movedim(1, -1), "audio_hidden_states": text(4)},
    ),
    "KandinskyS2VTransformer3DModel": (
        {"in_audio_dim": TEXT_WIDTH, "num_audio_blocks": 1, "enable_framepack": False},
        _kandinsky_s2v,
    ),
    "Krea2Transformer2DModel": (
        {"text_hidden_dim": 16, "num_text_layers": 2, "text_intermediate_size": 16}
        | _all("text_num_attention_heads text_num_key_value_heads", 2)
        | _all("num_layerwise_text_blocks num_refiner_text_blocks", 1),
        lambda: {
            "hidden_states": tokens(),
            "encoder_hidden_states": randn(BATCH, TEXT, 2, 16),
            "position_ids": ids(TEXT + TOKENS),
        },
    ),
    "LTX2VideoTransformer3DModel": (
        _LTX2,
        lambda: {
            "hidden_states": tokens(),
            "audio_hidden_states": text(4),
            "audio_encoder_hidden_states": text(),
            "audio_num_frames": TEXT,
            **_GRID,
        },
    ),
    "LTXVideoTransformer3DModel": ({}, lambda: {"hidden_states": tokens(), **_GRID}),
    "LatteTransformer3DModel": (
        {"patch_size": 2, "sample_size": 14, "video_length": FRAMES}
        | {"norm_type": "ada_norm_single"},
        lambda: {"hidden_states": randn(BATCH, 4, FRAMES, 14, 14), "encoder_attention_mask": None},
    ),
    "LongCatAudioDiTTransformer": (
        {"dit_dim": WIDTH, "dit_depth": 2, "dit_heads": 2, "dit_text_dim": TEXT_WIDTH}
        | {"latent_dim": CHANNELS},
        lambda: {"hidden_states": tokens(length=140), "attention_mask": valid(140)},
    ),
    "LongCatImageTransformer2DModel": ({}, tokens),
    "Lumina2Transformer2DModel": ({"axes_dim_rope": AXES}, image),
    "LuminaNextDiT2DModel": (
        {"cross_attention_dim": TEXT_WIDTH},
        lambda: {
            "hidden_states": image(),
            "encoder_mask": valid(),
            "image_rotary_emb": torch.polar(ones(8, 8, 8), randn(8, 8, 8)),
            "cross_attention_kwargs": {},
        },
    ),
    "MiniMaxH3ImageTransformer2DModel": (
        _H3,
        lambda: _packed(text=TEXT, image=TOKENS) | {"pdd_step_index": 0},
    ),
    "MiniMaxH3Transformer3DModel": (
        _H3 | {"audio_in_channels": 4},
        lambda: _packed(text=TEXT, audio=4, video=TOKENS) | {"audio_hidden_states": tokens(4, 4)},
    ),
    "MiniMaxMusic3RVQDepthDecoder": (
        {"audio_vocab_size": 8},
        lambda: {"inputs_embeds": tokens(WIDTH, 14)},
    ),
    "MiniMaxMusic3Transformer1DModel": (
        {"ff_inner_dim": 64, "rotary_dim": 8},
        lambda: {"hidden_states": tokens().mT, "encoder_hidden_states": tokens(16)},
    ),
    "MochiTransformer3DModel": ({"pooled_projection_dim": 16}, video),
    "MotifVideoTransformer3DModel": ({}, video),
    "NucleusMoEImageTransformer2DModel": (
        {"num_layers": 5, "num_experts": 4, "moe_intermediate_dim": 16, "capacity_factors": 1.0}
        | {"mlp_ratio": 6.0},
        lambda: {"hidden_states": tokens(), "img_shapes": [(1, 5, 7)]},
    ),
    "OmniGenTransformer2DModel": (
        {"vocab_size": 8, "pad_token_id": 0, "time_step_dim": 16, "pos_embed_max_size": 16}
        | {"rope_scaling": _all("short_factor long_factor", [1.0] * 8)},
        lambda: {
            "hidden_states": image(),
            "input_ids": torch.randint(8, (BATCH, TEXT)),
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": ones(BATCH, 41, 41).tril(),
            "position_ids": arange(41).expand(BATCH, -1),
        },
    ),
    "OvisImageTransformer2DModel": ({}, tokens),
    "PAN2Transformer3DModel": ({}, video),
    "PRXTransformer2DModel": (
        {"axes_dim": [8, 8]},
        lambda: {"hidden_states": image(), "attention_mask": valid()},
    ),
    "PixArtTransformer2DModel": ({"sample_size": BREADTH}, image),
    "PriorTransformer": (
        {"embedding_dim": TEXT_WIDTH, "num_embeddings": 31, "time_embed_dim": None},
        lambda: {
            **_all("hidden_states proj_embedding", randn(BATCH, TEXT_WIDTH)),
            "encoder_hidden_states": tokens(TEXT_WIDTH, 31),
            "attention_mask": valid(31),
        },
    ),
    "QwenImage21Transformer2DModel": (
        {},
        lambda: {
            "hidden_states": tokens(length=32),
            "img_shapes": [[(1, 4, 8)]] * BATCH,
            "img_mask": (arange(TEXT + 8) >= TEXT).expand(BATCH, -1),
        },
    ),
    "QwenImageTransformer2DModel": ({}, tokens),
    "RFD4ProteinaTransformer": (
        {"nlayers": 2, "token_dim": WIDTH, "dim_cond": 16, "pair_repr_dim": 8, "latent_dim": 4}
        | {"t_emb_dim": 16, "tri_mult_c": 8, "feats_pair_repr": ["xt_bb_ca_pair_dists"]}
        | {"feats_seq": ["xt_bb_ca", "xt_local_latents"], "feats_cond_seq": ["time_emb_bb_ca"]},
        lambda: {
            "bb_ca": tokens(3, 14),
            "local_latents": tokens(4, 14),
            **_all("bb_ca_time local_latents_time", torch.rand(BATCH)),
            "padding_mask": valid(14),
            "conditioning": {
                "is_in_context_conditioning": zeros(BATCH, 14),
                "supports_local_latent": ones(BATCH, 14),
            },
        },
    ),
    "SD3Transformer2DModel": ({"dual_attention_layers": (0,)}, image),
    "SanaTransformer2DModel": ({}, image),
    "SanaVideoTransformer3DModel": ({}, video),
    "SanaWMLTX2RefinerTransformer3DModel": (
        _LTX2,
        lambda: {
            "hidden_states": tokens(),
            "video_rotary_emb": tuple(each[None] for each in rotary(TOKENS, WIDTH)),
        },
    ),
    "SanaWMTransformer3DModel": (
        {"linear_head_dim": 16, "softmax_every_n": 2, "use_chunk_plucker_post_attn": False},
        lambda: {
            "hidden_states": video(),
            "encoder_hidden_states": text()[:, None],
            "timestep": ones(BATCH, 1, FRAMES),
            "camera_conditions": torch.cat([torch.eye(4).flatten(), ones(4)]).expand(2, 2, -1),
        },
    ),
    "SkyReelsV2Transformer3DModel": ({"num_frame_per_block": 2}, lambda: video(frames=4)),
    "StableAudio3DiTModel": (
        {"io_channels": 4, "embed_dim": 128, "cond_token_dim": TEXT_WIDTH}
        | {"global_cond_dim": POOLED, "num_memory_tokens": 3},
        lambda: {"hidden_states": tokens().mT, "global_hidden_states": randn(BATCH, POOLED)},
    ),
    "StableAudioDiTModel": (
        {"num_key_value_attention_heads": 1, "cross_attention_dim": 16}
        | {"global_states_input_dim": POOLED, "cross_attention_input_dim": TEXT_WIDTH},
        lambda: {
            "hidden_states": tokens(length=34).mT,
            "global_hidden_states": randn(BATCH, 1, POOLED),
            "rotary_embedding": rotary(TOKENS, 8),
        },
    ),
    "T5FilmDecoder": (
        {"input_dims": 4, "targets_length": TOKENS, "d_model": WIDTH, "d_kv": 16, "d_ff": 64},
        lambda: {
            "encodings_and_masks": [(text(WIDTH), valid().float())],
            "decoder_input_tokens": tokens(),
            "decoder_noise_time": torch.rand(BATCH),
        },
    ),
    "Transformer2DModel": ({"norm_num_groups": 2, "cross_attention_dim": TEXT_WIDTH}, image),
    "TransformerTemporalModel": (
        {"norm_num_groups": 2, "cross_attention_dim": None},
        lambda: {"hidden_states": image(batch=4), "num_frames": 4, "encoder_hidden_states": None},
    ),
    "WanAnimate2Transformer3DModel": (
        {"in_dim": 8, "out_dim": 4, "text_len": TEXT, "use_img_emb": False},
        _wan_animate_2,
    ),
    "WanAnimateTransformer3DModel": (
        {"in_channels": 12, "latent_channels": 4, "image_dim": None, "motion_encoder_size": 8}
        | {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "face_encoder_num_heads": 2}
        | _all("motion_style_dim motion_dim motion_encoder_dim face_encoder_hidden_dim", 8)
        | {"inject_face_latents_blocks": 2},
        lambda: {
            "hidden_states": video(12, 4),
            "pose_hidden_states": video(frames=3),
            "face_pixel_values": randn(BATCH, 3, 9, 8, 8),
        },
    ),
    "WanTransformer3DModel": ({}, video),
    "WanVACETransformer3DModel": (
        {"vace_layers": [0], "vace_in_channels": 4},
        lambda: {"hidden_states": video(), "control_hidden_states": video()},
    ),
    "ZImageTransformer2DModel": (
        {},
        lambda: {"x": list(video()), "t": torch.rand(BATCH), "cap_feats": list(text())},
    ),
}


def classes():
    """The names of the classes that the installed diffusers has."""
    members = inspect.getmembers(transformers, inspect.isclass)
    return [name for name, each in members if issubclass(each, diffusers.ModelMixin)]


def build(name, **settings):
    """The model and the keywords of a call, the same on every rank."""
    torch.manual_seed(0)
    kind, (own, make_inputs) = getattr(diffusers, name), MODELS[name]
    model = kind(**_accepted(kind.__init__, SMALL) | own | settings).eval()
    for parameter in model.parameters():  # many start at zero, which would hide a block's errors
        matrix = parameter.dim() > 1
        spread = parameter[0].numel() ** -0.5 if matrix else 0.3
        torch.nn.init.normal_(parameter, 0.0 if matrix else 0.3, spread)
    inputs = make_inputs()
    inputs = inputs if isinstance(inputs, dict) else {"hidden_states": inputs}
    return model, _accepted(kind.forward, _usual()) | inputs


def _accepted(function, values):
    names = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in names}
