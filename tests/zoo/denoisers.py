"""Tiny diffusers models with random weights, and calls for them. Nothing divides by three."""

import diffusers
import torch

HEADS = {"num_attention_heads": 2, "attention_head_dim": 12}
TEXT, FRAMES, HEIGHT, WIDTH = 8, 1, 2, 7
IMAGE = FRAMES * HEIGHT * WIDTH
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def steps(*shape):
    return torch.rand(2, *shape) * 10


def valid_text():
    """The second sample has no valid token on two of three ranks."""
    return torch.arange(TEXT) < torch.tensor([[7], [2]])


def wan(kind="WanTransformer3DModel", **config):
    config = {
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 8,
        "freq_dim": 8,
        "num_layers": 2,
        **config,
    }
    model = getattr(diffusers, kind)(**HEADS, ffn_dim=16, **config)
    return model, {
        "hidden_states": torch.randn(2, 4, FRAMES, 2 * HEIGHT, 2 * WIDTH),
        "timestep": steps(),
        "encoder_hidden_states": torch.randn(2, 5, 8),  # as long as two ranks' shards
    }


def wan_image(kind="WanTransformer3DModel"):
    model, call = wan(kind, image_dim=4, added_kv_proj_dim=24)
    call["encoder_hidden_states"] = torch.randn(2, 512, 8)
    call["encoder_hidden_states_image"] = torch.randn(2, 7, 4)
    return model, {**call, "timestep": steps(IMAGE)}


def chrono_edit():
    return wan_image("ChronoEditTransformer3DModel")


def helios(**config):
    model, call = wan("HeliosTransformer3DModel", rope_dim=(4, 4, 4), **config)
    call["latents_history_short"] = torch.randn(2, 4, 1, 2 * HEIGHT, 2 * WIDTH)
    call["indices_latents_history_short"] = torch.zeros(2, 1)
    return model, {**call, "indices_hidden_states": torch.ones(2, 1)}


def _flux_call(axes):
    valid = torch.cat([valid_text(), torch.rand(2, IMAGE) > 0.3], 1)
    return {
        "hidden_states": torch.randn(2, IMAGE, 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "timestep": steps() / 10,
        "img_ids": torch.rand(IMAGE, axes) * 9,
        "txt_ids": torch.rand(TEXT, axes) * 9,
        "joint_attention_kwargs": {"attention_mask": valid[:, None, None]},
    }


_FLUX = {**HEADS, "in_channels": 4, "num_layers": 1, "joint_attention_dim": 8}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **_FLUX, num_single_layers=2, pooled_projection_dim=8, axes_dims_rope=(4, 4, 4)
    )
    return model, {**_flux_call(3), "pooled_projections": torch.randn(2, 8)}


def flux_controlled():
    model, call = flux()
    mask = call["joint_attention_kwargs"]["attention_mask"]
    call["joint_attention_kwargs"]["attention_mask"] = mask[:, 0, 0]
    for name in ("controlnet_block_samples", "controlnet_single_block_samples"):
        call[name] = [torch.randn(2, IMAGE, 24)]
    return model, call


def flux_adapted():
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    model, call = flux()
    model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(24, 8))
    return model, {**call, "joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, 8)]}}


def flux2():
    model = diffusers.Flux2Transformer2DModel(
        **_FLUX, num_single_layers=1, timestep_guidance_channels=8, axes_dims_rope=(2, 2, 4, 4)
    )
    call = _flux_call(4)
    call["joint_attention_kwargs"]["attention_mask"] = torch.randn(2, 1, *[TEXT + IMAGE] * 2)
    return model, {**call, "guidance": steps() / 10, "img_ids": call["img_ids"].expand(2, -1, -1)}


def qwen_image(num_layers=2):
    config = {**_FLUX, "num_layers": num_layers, "out_channels": 1, "axes_dims_rope": (4, 4, 4)}
    return diffusers.QwenImageTransformer2DModel(**config, zero_cond_t=True), {
        "hidden_states": torch.randn(2, IMAGE, 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "encoder_hidden_states_mask": valid_text(),
        "timestep": steps() / 10,
        "img_shapes": [[(1, 2, 4), (1, 2, 3)]] * 2,
        "controlnet_block_samples": [torch.randn(2, IMAGE, 24)],
    }


_LTX = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "caption_channels": 8}


def ltx():
    return diffusers.LTXVideoTransformer3DModel(**_LTX, cross_attention_dim=24), {
        "hidden_states": torch.randn(2, IMAGE, 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "encoder_attention_mask": valid_text(),
        "timestep": steps(1),
        "num_frames": FRAMES,
        "height": HEIGHT,
        "width": WIDTH,
    }


def ltx_image():
    model, call = ltx()
    bias = torch.randn(2, 1, 5)
    call.update(encoder_hidden_states=torch.randn(2, 5, 8), encoder_attention_mask=bias)
    return model, {**call, "timestep": steps(IMAGE)}


def ltx2():
    audio = {
        f"audio_{name}": each
        for name, each in _LTX.items()
        if name in ("in_channels", "out_channels")
    }
    audio.update({f"audio_{name}": each for name, each in HEADS.items()})
    model = diffusers.LTX2VideoTransformer3DModel(
        **_LTX,
        **audio,
        cross_attention_dim=24,
        audio_cross_attention_dim=24,
        rope_type="split",
        perturbed_attn=True,
    )
    return model, {
        **ltx()[1],
        "timestep": steps(IMAGE),
        "audio_timestep": steps(),
        "audio_hidden_states": torch.randn(2, 4, 4),
        "audio_encoder_hidden_states": torch.randn(2, TEXT, 8),
        "audio_encoder_attention_mask": valid_text(),
        "audio_num_frames": 4,
        "spatio_temporal_guidance_blocks": [1],
    }


def pan2():
    config = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "rope_axes_dim": (4, 4, 4)}
    model = diffusers.PAN2Transformer3DModel(**HEADS, **config, num_layers=2, num_refiner_layers=1)
    return model, wan()[1]


def _minimax(kind, **config):
    sizes = {"hidden_size": 24, "ffn_dim": 16, "text_dim": 8, "freq_dim": 8, "rope_freq_dim": 2}
    sizes.update(time_embed_hidden_dim=8, time_embed_dim=8, in_channels=1)
    model = kind(**HEADS, **sizes, **config, num_layers=2, num_refiner_layers=1)
    return model, {
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "timestep": steps(),
        "timestep_indices": torch.randint(2, (IMAGE,)),
        "token_tags": torch.randint(2, (IMAGE,)),
        "position_ids": torch.rand(IMAGE, 3) * 9,
        "text_indices": torch.arange(5),
    }


def minimax():
    model, call = _minimax(diffusers.MiniMaxH3Transformer3DModel, audio_in_channels=4)
    call.update(hidden_states=torch.randn(2, 7, 4), video_indices=torch.arange(7, IMAGE))
    call.update(audio_hidden_states=torch.randn(2, 2, 4), audio_indices=torch.arange(5, 7))
    return model, call


def minimax_image():
    model, call = _minimax(diffusers.MiniMaxH3ImageTransformer2DModel, num_pdd_heads=2)
    call.update(hidden_states=torch.randn(2, 9, 4), image_indices=torch.arange(5, IMAGE))
    return model, {**call, "pdd_step_index": 1}


BUILDERS = [
    *(wan, wan_image, chrono_edit, helios, pan2, minimax, minimax_image),
    *(flux, flux_controlled, flux_adapted, flux2, qwen_image, ltx, ltx_image, ltx2),
]


def small_unet(channels):
    return diffusers.UNet2DConditionModel(
        block_out_channels=channels,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
    )
