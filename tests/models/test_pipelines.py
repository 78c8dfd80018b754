"""Whole diffusers pipelines, against one process."""

import warnings

import diffusers
import pytest
import torch
import transformers
from accelerate import cpu_offload
from diffusers.hooks import FirstBlockCacheConfig, TaylorSeerCacheConfig
from peft import LoraConfig
from PIL import Image
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import seqweave as sw
from seqweave.models.route import is_parallel
from tests import usage
from tests.models.trainers.parts import tokenizer
from tests.zoo import denoisers

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def wan_parts():
    torch.manual_seed(0)
    return {
        "vae": diffusers.AutoencoderKLWan(4, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1).eval(),
        "scheduler": diffusers.UniPCMultistepScheduler(
            use_flow_sigmas=True, prediction_type="flow_prediction"
        ),
        "transformer": denoisers.wan(in_channels=16, out_channels=16, num_layers=3)[0].eval(),
    }


def wan():
    pipeline = diffusers.WanPipeline(tokenizer=None, text_encoder=None, **wan_parts())
    size = {"height": 48, "width": 16, "num_frames": 5}
    return pipeline, {"prompt_embeds": torch.randn(1, 3, 8), "guidance_scale": 1.0, **size}


def stable_diffusion(nets=1):
    torch.manual_seed(0)
    unet = denoisers.small_unet((8, 16))
    controls = [
        diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4))
        for _ in range(nets)
    ]
    for parameter in (each for net in controls for each in net.parameters() if not each.any()):
        torch.nn.init.normal_(parameter, std=0.1)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
    )
    pipeline = diffusers.StableDiffusionControlNetPipeline(
        vae=vae,
        unet=unet,
        controlnet=controls if nets > 1 else controls[0],
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        requires_safety_checker=False,
        **dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"]),
    )
    images = [torch.rand(1, 3, 56, 8) for _ in controls]
    texts = {"prompt_embeds": torch.randn(1, 3, 8), "negative_prompt_embeds": torch.randn(1, 3, 8)}
    return pipeline, {**texts, "image": images if nets > 1 else images[0]}


def render(pipeline, call, seed=0, steps=2):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave gathers")
        return pipeline(**call, generator=generator, num_inference_steps=steps, output_type="pt")[0]


def parallel(pipeline):
    parts = {
        name: part
        for name, part in pipeline.components.items()
        if isinstance(part, torch.nn.Module)
    }
    return {name for name, part in parts.items() if any(map(is_parallel, part.modules()))}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("nets", [1, 2])
def test_a_unet_its_controlnets_and_its_autoencoder_are_sharded(nets):
    cp, (pipeline, call) = sw.ContextParallel(), stable_diffusion(nets)
    expected, whole = render(pipeline, call), usage.flops(cp, lambda: render(pipeline, call))
    sw.enable_parallelism(pipeline, cp, components="all")
    assert_close(render(pipeline, call), expected, **CLOSE)
    assert usage.flops(cp, lambda: render(pipeline, call)) < 1.2 * whole / cp.size


@pytest.mark.ranks(2)
def test_components_are_chosen_by_name():
    cp, (pipeline, _) = sw.ContextParallel(), stable_diffusion()
    for components, expected in [
        (None, {"unet", "controlnet"}),
        ("all", {"unet", "controlnet", "vae"}),
        ("vae", {"vae"}),
        (["unet", "vae", "unet"], {"unet", "vae"}),
    ]:
        sw.enable_parallelism(pipeline, config=cp, components=components)
        assert parallel(pipeline) == expected
        sw.disable_parallelism(pipeline)
        assert not parallel(pipeline)
    for wrong in ["vae", "transformer"], "scheduler", [], 3:
        with pytest.raises(ValueError, match="controlnet, unet, vae"):
            sw.enable_parallelism(pipeline, cp, components=wrong)
    with pytest.raises(ValueError, match="not a pipeline"):
        sw.enable_parallelism(pipeline.vae, cp, components="all")
    assert not parallel(pipeline)


@pytest.mark.ranks(3)
def test_ranks_seeded_apart_get_the_first_ranks_picture():
    cp, (pipeline, call) = sw.ContextParallel(), stable_diffusion()
    kind, expected = type(pipeline), render(pipeline, call)
    sw.enable_parallelism(pipeline, cp)
    with pytest.raises(sw.RankMismatchError):
        render(pipeline, call, seed=cp.rank)
    sw.disable_parallelism(pipeline)
    sw.enable_parallelism(pipeline, cp, broadcast_inputs=True)
    own = {**call, "prompt_embeds": call["prompt_embeds"] + cp.rank}
    assert_close(render(pipeline, own, seed=cp.rank, steps=2 + cp.rank), expected, **CLOSE)

    torch.manual_seed(cp.rank)  # and with no generator
    steps = []
    got = pipeline(
        **call,
        num_inference_steps=2,
        output_type="pt",
        callback_on_step_end=lambda *a: steps.append(a[1]) or {},
    )[0]
    assert_close(got, expected, **CLOSE)
    assert steps == [0, 1]
    sw.disable_parallelism(pipeline)
    assert type(pipeline) is kind


@pytest.mark.ranks(3)
def test_a_transformers_controlnet_gets_the_first_ranks_image():
    cp, transformer = sw.ContextParallel(), denoisers.flux()[0]
    controlnet = diffusers.FluxControlNetModel.from_transformer(transformer, 1, 1, 12, 2)
    for parameter in (each for each in controlnet.parameters() if not each.any()):
        torch.nn.init.normal_(parameter, std=0.1)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=2, latent_channels=1, shift_factor=0.1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxControlNetPipeline(
        scheduler, vae, *[None] * 4, transformer, controlnet
    )
    texts = {"prompt_embeds": torch.randn(1, 5, 8), "pooled_prompt_embeds": torch.randn(1, 8)}

    def call(red):
        return {**texts, "height": 20, "width": 6, "control_image": Image.new("RGB", (6, 20), red)}

    expected = render(pipeline, call(0))
    sw.enable_parallelism(pipeline, cp, broadcast_inputs=True)
    assert parallel(pipeline) == {"transformer", "controlnet"}
    assert_close(render(pipeline, call(100 * cp.rank), seed=cp.rank), expected, **CLOSE)


def lora(pipeline):
    torch.manual_seed(2)
    pipeline.transformer.add_adapter(
        LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )


CPU = torch.device("cpu")
FEATURES = {
    "first block cache": lambda p: p.transformer.enable_cache(FirstBlockCacheConfig(0.3)),
    "Taylor cache": lambda p: p.transformer.enable_cache(
        TaylorSeerCacheConfig(
            2, 1, cache_identifiers=[".*attn1"], taylor_factors_dtype=torch.float32
        )
    ),
    "model offload": lambda p: p.enable_model_cpu_offload(device=CPU),
    # What `enable_sequential_cpu_offload` does, which itself fails with no accelerator.
    "sequential offload": lambda p: [cpu_offload(each, CPU) for each in (p.transformer, p.vae)],
    "group offload": lambda p: p.enable_group_offload(CPU, offload_type="leaf_level"),
    "LoRA": lora,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_combines_before_or_after_enabling(feature):
    cp, add = sw.ContextParallel(), FEATURES[feature]
    single, call = wan()
    add(single)
    expected = render(single, call, steps=5)
    if "offload" not in feature:
        assert (expected - render(*wan(), steps=5)).abs().max() > 10 * CLOSE["atol"]

    def enable(pipeline):
        sw.enable_parallelism(pipeline, cp, components="all")

    for order in (add, enable), (enable, add):
        pipeline, _ = wan()
        for step in order:
            step(pipeline)
        for _ in range(1 + (feature == "model offload")):  # it renews its hooks after each call
            with cp.record() as record:
                assert_close(render(pipeline, call, steps=5), expected, **CLOSE)
            assert {"forward", "halo"} <= {each.operation for each in record.transfers}


@pytest.mark.ranks(3)
def test_a_modular_pipeline():
    cp, blocks = sw.ContextParallel(), diffusers.WanBlocks()
    blocks.sub_blocks.pop("text_encoder")
    pipeline = blocks.init_pipeline()
    with pytest.raises(ValueError, match="no denoiser"):
        sw.enable_parallelism(pipeline, cp)
    pipeline.update_components(**wan_parts())
    texts = {name: torch.randn(1, 3, 8) for name in ("prompt_embeds", "negative_prompt_embeds")}
    call = {**texts, "height": 112, "width": 16, "num_frames": 5, "output": ["videos"]}

    def videos(seed):
        generator = torch.Generator().manual_seed(seed)
        return pipeline(**call, generator=generator, num_inference_steps=2, output_type="pt")

    expected = videos(0)
    sw.enable_parallelism(pipeline, cp, components="all", broadcast_inputs=True)
    assert parallel(pipeline) == {"transformer", "vae"}
    assert_close(videos(cp.rank), expected, **CLOSE)


def with_text_encoder():
    pipeline, call = wan()
    sizes = {"d_model": 8, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval()
    pipeline.register_modules(text_encoder=encoder, tokenizer=tokenizer())
    del call["prompt_embeds"]
    return pipeline, call | {"prompt": "w3 w4 w9 w2", "max_sequence_length": 30}


@pytest.mark.ranks(3)
def test_a_text_encoder_runs_on_shards():
    cp, (pipeline, call) = sw.ContextParallel(), with_text_encoder()
    expected = render(pipeline, call)
    whole = usage.flops(
        cp, lambda: pipeline.encode_prompt("w3", None, False, max_sequence_length=90)
    )
    sw.enable_parallelism(pipeline, cp, components=["text_encoder", "transformer"])
    assert_close(render(pipeline, call), expected, **CLOSE)
    own = usage.flops(cp, lambda: pipeline.encode_prompt("w3", None, False, max_sequence_length=90))
    assert own < 1.1 * whole / cp.size


@pytest.mark.ranks(4)
@pytest.mark.parametrize("cfg_degree", [1, 2])
def test_fsdp_leaves_each_rank_its_share_of_the_weights_between_layers(cfg_degree):
    (pipeline, call), held = with_text_encoder(), []
    call |= {"negative_prompt": "w5", "guidance_scale": 3.0}
    expected, encoder, denoiser = (
        render(pipeline, call),
        pipeline.text_encoder,
        pipeline.transformer,
    )
    parameters = [*encoder.parameters(), *denoiser.parameters()]
    whole = sum(each.nbytes for each in parameters)
    mesh = init_device_mesh("cpu", (cfg_degree, 4 // cfg_degree), mesh_dim_names=("cfg", "branch"))
    for model, blocks in (encoder, encoder.encoder.block), (denoiser, denoiser.blocks):
        leaves = [each for each in model.children() if each is not blocks and [*each.parameters()]]
        parts = [*blocks, *(leaves if model is denoiser else []), model]
        for part in parts:
            fully_shard(part, mesh=mesh["branch"], reshard_after_forward=True)

    def note(*_):
        own = [*encoder.parameters(), *denoiser.parameters()]
        held.append(sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in own))

    denoiser.blocks[1].register_forward_pre_hook(note, prepend=True)
    components = ["text_encoder", "transformer"]
    sw.enable_parallelism(pipeline, components=components, cfg_degree=cfg_degree)
    assert_close(render(pipeline, call), expected, **CLOSE)
    assert len(held) == 4 // cfg_degree and max(held) <= 1.2 * whole / mesh["branch"].size()


@pytest.mark.ranks(2)
def test_all_leaves_a_part_whole_that_has_no_place_to_shard():
    from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder

    vocoder = LTX2Vocoder(in_channels=4, hidden_channels=64)
    pipeline = diffusers.LTX2Pipeline(*[None] * 6, denoisers.ltx2()[0], vocoder)
    sw.enable_parallelism(pipeline, components="all")
    assert parallel(pipeline) == {"transformer"}
