"""diffusers' autoencoders, built small with random weights."""

import inspect

import diffusers
import torch
from torch import randn

ROWS = 25  # of the latents; 3 ranks do not divide them


# Some inputs are larger, since torch's CPU convolves a small one with many times its memory, and
# a shard and its whole must fall on the same side of that size.
def image(factor, channels=3, columns=2):
    return lambda rows: randn(1, channels, rows * factor, columns * factor)


def video(factor, frames=5, columns=2):
    return lambda rows: randn(1, 3, frames, rows * factor, columns * factor)


def audio(factor, channels=1):
    return lambda rows: randn(1, channels, 4 * rows * factor)


def blocks(down, up, count):
    return {"down_block_types": (down,) * count, "up_block_types": (up,) * count}


# Each class gets those of these arguments that it has.
SMALL = {
    **dict.fromkeys(["layers_per_block", "num_res_blocks", "num_layers"], 1),
    **dict.fromkeys(["latent_channels", "z_dim", "z_channels"], 4),
    "norm_num_groups": 2,
    "block_out_channels": (8, 8),
}
FOUR = {"block_out_channels": (8,) * 4}
PLAIN = blocks("DownEncoderBlock2D", "UpDecoderBlock2D", 2)
WAN = {"base_dim": 8, "dim_mult": [1, 1, 2], "temperal_downsample": [True, True]}
HUNYUAN = {"block_out_channels": (8, 16, 16), "spatial_compression_ratio": 4}
MINIMAX = {
    "spatial_downsample_factors": (2, 2),
    "decoder_num_layers": 1,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 24,
    "latents_mean": (0.0,) * 4,
    "latents_std": (1.0,) * 4,
}

# By class: what differs from `SMALL`, and the input for a number of latent rows.
AUTOENCODERS = {
    "AutoencoderDC": (
        {
            "attention_head_dim": 4,
            **dict.fromkeys(
                ["encoder_block_types", "decoder_block_types"], ("ResBlock", "EfficientViTBlock")
            ),
            **dict.fromkeys(["encoder_block_out_channels", "decoder_block_out_channels"], (8, 8)),
            **dict.fromkeys(["encoder_layers_per_block", "decoder_layers_per_block"], (1, 1)),
            **dict.fromkeys(["encoder_qkv_multiscales", "decoder_qkv_multiscales"], ((), (5,))),
        },
        image(2),
    ),
    "AutoencoderKL": (PLAIN, image(2)),
    "AutoencoderKLAllegro": (FOUR, video(8, frames=8)),
    "AutoencoderKLCogVideoX": (FOUR, video(8, frames=17)),
    "AutoencoderKLCosmos": (
        {
            **dict.fromkeys(["encoder_block_out_channels", "decode_block_out_channels"], (8,) * 4),
            "attention_resolutions": (8,),
            "resolution": 64,
        },
        video(8, frames=25),
    ),
    "AutoencoderKLFlux2": (PLAIN, image(2)),
    "AutoencoderKLHunyuanImage": (
        {
            **HUNYUAN,
            "in_channels": 3,
            "out_channels": 3,
            "sample_size": 64,
            "block_out_channels": (32,) * 3,
        },
        image(4, columns=8),
    ),
    "AutoencoderKLHunyuanImageRefiner": (HUNYUAN, video(4, frames=1)),
    "AutoencoderKLHunyuanVideo": (FOUR, video(8)),
    "AutoencoderKLHunyuanVideo15": (HUNYUAN, video(4)),
    "AutoencoderKLKVAE": (
        {"channels": 32, "num_enc_blocks": 1, "num_dec_blocks": 1, "ch_mult": (1, 1)},
        image(2),
    ),
    "AutoencoderKLKVAEAudio": (
        {
            "encoder_dim": 4,
            "encoder_rates": [2, 3],
            "latent_dim": 16,
            "codebook_dim": 4,
            "decoder_dim": 16,
            "decoder_rates": [3, 2],
            "attn_num_heads": 2,
        },
        audio(6),
    ),
    "AutoencoderKLKVAEVideo": ({"ch": 32, "ch_mult": (1, 1, 1)}, video(4)),
    "AutoencoderKLLTX2Audio": (
        {"base_channels": 8, "ch_mult": (1, 1, 2), "mel_bins": 8},
        image(4, channels=2),
    ),
    "AutoencoderKLLTX2Video": (
        {
            "block_out_channels": (8, 16, 32, 64),
            "decoder_block_out_channels": (16, 32, 64),
            "layers_per_block": (1,) * 5,
            "decoder_layers_per_block": (1,) * 4,
            "patch_size": 1,
        },
        video(8, frames=9),
    ),
    "AutoencoderKLLTXVideo": (
        {
            **FOUR,
            "decoder_block_out_channels": (8,) * 4,
            **dict.fromkeys(["layers_per_block", "decoder_layers_per_block"], (1,) * 5),
            **dict.fromkeys(
                ["spatio_temporal_scaling", "decoder_spatio_temporal_scaling"],
                (True, True, False, False),
            ),
            "decoder_inject_noise": (True, True, False, False, False),
            "patch_size": 2,
        },
        video(8),
    ),
    "AutoencoderKLMagvit": (FOUR, video(8)),
    "AutoencoderKLMiniMaxH3": (
        {**MINIMAX, "temporal_downsample_factors": (2, 2)},
        video(4, frames=22),
    ),
    "AutoencoderKLMiniMaxH3Audio": (
        {
            "encoder_dim": 4,
            "encoder_rates": (2, 4),
            "latent_dim": 16,
            "num_attention_heads": 2,
            "decoder_dim": 16,
            "decoder_rates": (4, 2),
            "decoder_kernel_sizes": (8, 4),
            "resblock_kernel_sizes": (7,),
            "resblock_dilation_sizes": ((1, 3, 5),),
        },
        audio(8),
    ),
    "AutoencoderKLMiniMaxH3Image": ({**MINIMAX, "temporal_downsample_factors": (1, 1)}, image(4)),
    "AutoencoderKLMochi": (
        {
            **dict.fromkeys(
                ["encoder_block_out_channels", "decoder_block_out_channels"], (32,) * 3
            ),
            "layers_per_block": (1,) * 4,
            "temporal_expansions": (1, 2),
            "spatial_expansions": (2, 2),
            "add_attention_block": (False, True, True, True),
        },
        video(4, frames=3),
    ),
    "AutoencoderKLPH3Image": (
        {**MINIMAX, "temporal_downsample_factors": (1, 1)},
        video(4, frames=1),
    ),
    "AutoencoderKLQwenImage": (WAN, video(4, frames=1)),
    "AutoencoderKLQwenImage21": (
        {**WAN, "dim_mult": [1, 2, 2], "decoder_base_dim": 8, "in_channels": 3, "out_channels": 3},
        video(4, frames=1),
    ),
    "AutoencoderKLTemporalDecoder": (
        {"down_block_types": PLAIN["down_block_types"], "block_out_channels": (32, 32)},
        image(2),
    ),
    "AutoencoderKLWan": (WAN, video(4, frames=9)),
    "AutoencoderOobleck": (
        {
            "encoder_hidden_size": 8,
            "downsampling_ratios": [2, 4],
            "channel_multiples": [1, 2],
            "decoder_channels": 8,
            "decoder_input_channels": 4,
        },
        audio(8, channels=2),
    ),
    "AutoencoderRAE": (
        {
            "encoder_hidden_size": 64,
            "encoder_patch_size": 2,
            "encoder_num_hidden_layers": 1,
            "decoder_hidden_size": 16,
            "decoder_num_hidden_layers": 1,
            "decoder_num_attention_heads": 2,
            "decoder_intermediate_size": 32,
            "patch_size": 2,
            "encoder_input_size": 50,
        },
        lambda _: randn(1, 3, 50, 50),
    ),
    "AutoencoderSAME": (
        {
            "patch_size": 2,
            "encoder_channels": 16,
            "encoder_c_mults": (1,),
            "encoder_strides": (4,),
            "encoder_transformer_depths": (1,),
            "latent_dim": 4,
            "dim_heads": 8,
        },
        audio(8, channels=2),
    ),
    "AutoencoderTiny": (
        {
            **dict.fromkeys(["encoder_block_out_channels", "decoder_block_out_channels"], (8, 8)),
            **dict.fromkeys(["num_encoder_blocks", "num_decoder_blocks"], (1, 1)),
        },
        image(2),
    ),
    "AutoencoderVidTok": ({"ch": 8, "ch_mult": [1, 1, 1, 1]}, video(8, frames=8)),
    # Autoencoders by other names.
    "AsymmetricAutoencoderKL": (
        {**PLAIN, **dict.fromkeys(["down_block_out_channels", "up_block_out_channels"], (8, 8))},
        image(2),
    ),
    "ConsistencyDecoderVAE": (
        {
            **dict.fromkeys(["encoder_block_out_channels", "decoder_block_out_channels"], (8, 8)),
            **dict.fromkeys(["encoder_norm_num_groups", "decoder_norm_num_groups"], 2),
            **dict.fromkeys(["encoder_layers_per_block", "decoder_layers_per_block"], 1),
            "encoder_down_block_types": PLAIN["down_block_types"],
            "decoder_down_block_types": ("ResnetDownsampleBlock2D",) * 2,
            "decoder_up_block_types": ("ResnetUpsampleBlock2D",) * 2,
        },
        image(2),
    ),
    "LongCatAudioDiTVae": (
        {
            "channels": 8,
            "c_mults": [1, 2],
            "strides": [2, 4],
            "latent_dim": 4,
            "encoder_latent_dim": 8,
        },
        audio(8),
    ),
    "VQModel": (PLAIN, image(2)),
}


def classes():
    """Read from diffusers, so that a new class is noticed."""
    return sorted(name for name in dir(diffusers) if name.startswith("Autoencoder"))


def build(name, rows=ROWS, **changes):
    """The model and an input. No weight is left at zero, where it would hide a fault."""
    torch.manual_seed(0)
    kind = getattr(diffusers, name)
    arguments, sample = AUTOENCODERS[name]
    known = inspect.signature(kind.__init__).parameters
    small = {key: value for key, value in SMALL.items() if key in known}
    model = kind(**{**small, **arguments, **changes}).eval()
    sample = sample(rows)
    if name == "AutoencoderKLAllegro":  # it runs only in tiles, and only whole ones
        model.enable_tiling()
        model.kernel = model.stride = sample.shape[2:]
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
    return model, sample
