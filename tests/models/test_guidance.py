"""Guidance branches side by side, and groups that each take their own prompts."""

import copy
import itertools
import random

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed as dist
from diffusers.hooks import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig
from torch.testing import assert_close

import seqweave as sw
from tests import usage
from tests.models.test_pipelines import CLOSE, render, stable_diffusion, wan
from tests.models.test_streaming import Video
from tests.zoo import denoisers


def guided_wan():
    pipeline, call = wan()
    return pipeline, call | {"negative_prompt_embeds": torch.randn(1, 4, 8), "guidance_scale": 4.0}


def sd3():
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(16, 1, 4, 3, 8, 2, 8, 16, 8, 4, 16).eval()
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *[None] * 6)
    call = {f"{side}prompt_embeds": torch.randn(1, 5, 8) for side in ("", "negative_")}
    call |= {f"{side}pooled_prompt_embeds": torch.randn(1, 8) for side in ("", "negative_")}
    return pipeline, call | {"height": 11, "width": 6}


def flux():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=2, latent_channels=1, shift_factor=0.1
    )
    pipeline = diffusers.FluxPipeline(scheduler, vae, *[None] * 4, denoisers.flux()[0].eval())
    call = {f"{side}prompt_embeds": torch.randn(1, 5, 8) for side in ("", "negative_")}
    call |= {f"{side}pooled_prompt_embeds": torch.randn(1, 8) for side in ("", "negative_")}
    return pipeline, call | {"height": 20, "width": 6, "true_cfg_scale": 3.0}


def rows_seen(layer):
    """How many rows of each call this rank gives a linear layer."""
    seen = []

    def note(_, args):
        rows = args[0]
        while hasattr(rows, "local"):
            rows = rows.local
        seen.append(rows[..., 0].numel())

    layer.register_forward_pre_hook(note)
    return seen


def first_query(pipeline):
    denoiser = getattr(pipeline, "transformer", None) or pipeline.unet
    return next(each for name, each in denoiser.named_modules() if name.endswith("to_q"))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("build", [guided_wan, flux, sd3, stable_diffusion])
def test_each_half_computes_one_branch(ranks, build):
    pipeline, call = build()
    rows = rows_seen(first_query(pipeline))
    expected, whole = render(pipeline, call, steps=3), list(rows)
    sw.enable_parallelism(pipeline, cfg_degree=2, components="all")
    for _ in range(2):
        rows.clear()
        assert_close(render(pipeline, call, steps=3), expected, **CLOSE)
        assert len(rows) == 3 and sum(rows) <= 1.15 * sum(whole) / ranks


@pytest.mark.ranks(4)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_step_cache_skips_what_one_process_skips(batch):
    pipeline, call = guided_wan()
    call |= {name: torch.randn(batch, 3, 8) for name in ("prompt_embeds", "negative_prompt_embeds")}
    uncached = render(pipeline, call, steps=8)
    pipeline.transformer.enable_cache(FirstBlockCacheConfig(0.3))
    expected, calls = render(pipeline, call, steps=8), []
    assert not torch.allclose(expected, uncached, **CLOSE)
    sw.enable_parallelism(pipeline, sw.ContextParallelConfig(ring_degree=2), cfg_degree=2)
    pipeline.transformer.proj_out.register_forward_hook(lambda *_: calls.append(1))
    assert_close(render(pipeline, call, steps=8), expected, **CLOSE)
    assert len(calls) == 8 * batch


@pytest.mark.ranks(2)
def test_a_cache_that_the_branches_share_makes_both_halves_run_every_call():
    pipeline, call = guided_wan()
    options = {
        "spatial_attention_block_skip_range": 3,
        "spatial_attention_timestep_skip_range": (0, 999),
    }
    pipeline.transformer.enable_cache(
        PyramidAttentionBroadcastConfig(**options, current_timestep_callback=lambda: 500)
    )
    expected = render(pipeline, call, steps=5)
    sw.enable_parallelism(pipeline, cfg_degree=2)
    with pytest.warns(UserWarning, match="changes the model's state"):
        assert_close(render(pipeline, call, steps=5), expected, **CLOSE)


@pytest.mark.ranks(4)
def test_steps_without_guidance_and_an_error_in_one_half():
    pipeline, call = guided_wan()

    def stop_guiding(pipeline, step, _, given):
        pipeline._guidance_scale = 4.0 if step % 2 else 1.0
        return given

    def fail(_, step, __, given):
        assert step == 0 or dist.get_rank() != 3, "no disk"
        return given

    expected = render(pipeline, call | {"callback_on_step_end": stop_guiding}, steps=5)
    sw.enable_parallelism(pipeline, cfg_degree=2)
    with pytest.raises((AssertionError, sw.RankMismatchError), match="no disk"):
        render(pipeline, call | {"callback_on_step_end": fail}, steps=4)
    got = render(pipeline, call | {"callback_on_step_end": stop_guiding}, steps=5)
    assert_close(got, expected, **CLOSE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("build", [guided_wan, pytest.param(sd3, marks=pytest.mark.slow)])
def test_a_compiled_denoiser(build):
    pipeline, call = build()
    expected, graphs = render(pipeline, call), []
    sw.enable_parallelism(pipeline, cfg_degree=2)
    pipeline.transformer.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(render(pipeline, call), expected, **CLOSE)
    assert graphs


@pytest.mark.ranks(2)
def test_halves_that_are_seeded_apart_are_refused():
    pipeline, call = guided_wan()
    sw.enable_parallelism(pipeline, cfg_degree=2)
    with pytest.raises(sw.RankMismatchError, match="hidden_states"):
        render(pipeline, call, seed=dist.get_rank())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("cfg_degree", [1, 2])
def test_a_smaller_config_makes_groups_with_their_own_prompts(cfg_degree):
    (pipeline, call), group = guided_wan(), dist.get_rank() // 2
    expected = render(pipeline, call, seed=group, steps=2 + group)
    whole = usage.flops(sw.ContextParallel(), lambda: render(pipeline, call))
    config = sw.ContextParallelConfig(ulysses_degree=2 // cfg_degree)
    sw.enable_parallelism(pipeline, config, cfg_degree=cfg_degree, components="all")
    assert_close(render(pipeline, call, seed=group, steps=2 + group), expected, **CLOSE)
    assert usage.flops(sw.ContextParallel(), lambda: render(pipeline, call)) < 0.6 * whole


class Counter:
    """Each way to keep a number that later calls read."""

    __slots__ = "array", "forward", "kind", "slot", "steps", "tensor"
    shared = 0

    def __init__(self, kind, forward):
        self.kind, self.forward, self.slot = kind, forward, 0
        self.array, self.tensor = np.zeros(1), torch.zeros(())
        self.steps, Counter.shared = itertools.count() if kind == "iterator" else None, 0

    def run(self, *args):
        self.slot += self.kind == "slot"
        Counter.shared += self.kind == "class"
        self.array += self.kind == "array"
        self.tensor.data += self.kind == "data"
        count = (
            self.slot
            + self.shared
            + self.array.item()
            + self.tensor
            + next(self.steps or iter([0]))
        )
        return self.forward(*args) + count * torch.arange(24.0) / 99


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["slot", "class", "array", "data", "iterator"])
@pytest.mark.filterwarnings("ignore:under cfg_degree")
def test_state_behind_a_replaced_method_is_seen(kind):
    found = []
    for enabled in (False, True):
        pipeline, call = guided_wan()
        block = pipeline.transformer.blocks[1]
        block.forward = Counter(kind, block.forward).run
        if enabled:
            sw.enable_parallelism(pipeline, cfg_degree=2)
        found.append(render(pipeline, call, steps=3))
    assert_close(*found, **CLOSE)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("kind", ["growing", "whole", "sharded"])
@torch.no_grad()
def test_a_batched_denoiser_writes_to_its_callers_cache(ranks, kind):
    cp, alone = sw.ContextParallel(), Video()
    sw.enable_parallelism(model := copy.deepcopy(alone), cp, cfg_degree=2)

    def empty():
        buffers = {name: torch.zeros(2, 36, 4, 8) for name in "kv"} | {"end": torch.zeros(1).long()}
        return [{} if kind == "growing" else copy.deepcopy(buffers) for _ in "12"]

    caches, expected = sw.shard_cache(empty(), cp, dim=1) if kind == "sharded" else empty(), empty()
    for at in range(4):
        x = torch.randn(2, 12, 32)
        assert_close(model(x, caches, 12 * at), alone(x, expected, 12 * at), **CLOSE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cfg_degree", [1, 2])
def test_one_rank_enables_again_by_itself_though_python_is_seeded_apart(cfg_degree):
    pipeline, call = guided_wan()
    random.seed(dist.get_rank())
    sw.enable_parallelism(pipeline, cfg_degree=cfg_degree)
    expected = render(pipeline, call)
    if dist.get_rank() == 0:
        sw.disable_parallelism(pipeline)
        assert_close(render(pipeline, call), expected, **CLOSE)
        sw.enable_parallelism(pipeline, cfg_degree=cfg_degree)
    assert_close(render(pipeline, call), expected, **CLOSE)
