"""Autoencoders on bands of rows, against one process. `make sweep` runs every class."""

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from tests.sharded import parity
from tests.sweep.autoencoders import compare, decode
from tests.zoo import denoisers, small_autoencoders, small_models

WAN, KL = "AutoencoderKLWan", "AutoencoderKL"


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "name",
    [KL, WAN, "AutoencoderKLHunyuanVideo", "AutoencoderKLLTXVideo", "AutoencoderKLCogVideoX"],
)
@pytest.mark.slow
def test_each_rank_takes_its_share(name):
    result = compare(name, sw.ContextParallel())
    assert result.verdict == "matches", result
    assert 1 <= result.arithmetic <= 1.35 and 0.9 <= result.memory <= 1.5, result


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [1, 2])
def test_any_height_works(rows):
    wan_2_2 = {
        "is_residual": True,
        "patch_size": 2,
        "in_channels": 12,
        "out_channels": 12,
        "dim_mult": [1, 2, 2],
    }
    wan_2_2["rows"] = 2 * rows  # its patches halve them
    for name, changes in (KL, {"rows": rows}), (WAN, wan_2_2):
        result = compare(name, sw.ContextParallel(), shares=False, **changes)
        assert result.verdict != "WRONG", result


def small_tiles(model):
    model.enable_tiling(32, 32, 24, 24)
    model.spatial_compression_ratio = 4


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_tiles_are_sharded_one_by_one():
    result = compare(WAN, sw.ContextParallel(), small_tiles, rows=14)
    assert result.verdict == "matches" and result.arithmetic < 1.35, result


@pytest.mark.ranks(3)
def test_checkpointing_replays_on_shards():
    def checkpoint(model):
        model.enable_gradient_checkpointing()

    assert compare(KL, sw.ContextParallel(), checkpoint, shares=False, rows=7).verdict == "matches"


@pytest.mark.ranks(3)
@torch.no_grad()
def test_slicing_sampling_and_the_parts_give_whole_tensors():
    (model, sample), (single, _) = (small_autoencoders.build(KL, 7) for _ in range(2))
    sample = torch.cat([sample, -sample])
    sw.enable_parallelism(model, sw.ContextParallel())
    model.enable_slicing()

    def results(vae):
        posterior, generator = vae.encode(sample).latent_dist, torch.Generator().manual_seed(3)
        whole = vae(sample, sample_posterior=True, generator=generator).sample
        return posterior.sample(generator), posterior.kl(), whole, vae.decoder(posterior.mode())

    got = results(model)
    assert {type(each) for each in got} == {torch.Tensor}
    assert_close(got, results(single), atol=1e-4, rtol=1e-4)


@pytest.mark.ranks(3)
@torch.no_grad()
def test_other_latents_on_one_rank_raise_on_all_and_disabling_restores():
    cp, (model, _) = sw.ContextParallel(), small_autoencoders.build(KL)
    sw.enable_parallelism(model, cp)
    latents = torch.randn(1, 4, 5, 2) + (cp.rank == 2)
    with pytest.raises(sw.RankMismatchError, match="argument z has other values on rank 2"):
        model.decode(latents)
    sw.disable_parallelism(model)
    with cp.record() as record:
        assert_close(decode(model, latents), decode(small_autoencoders.build(KL)[0], latents))
    assert not record.transfers


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["SanaTransformer2DModel", "SanaVideoTransformer3DModel"])
def test_a_transformer_that_convolves_gathers_nothing(name):
    model, inputs = small_models.build(name)
    assert parity.check(model, **inputs) == []


def unet():
    torch.manual_seed(0)
    model = denoisers.small_unet((8, 8))
    return model, (torch.randn(2, 4, 13, 3), 5, torch.randn(2, 3, 8))  # 13 rows halve to 7


@pytest.mark.ranks(3)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_unet_trains(checkpointing):
    model, inputs = unet()
    if checkpointing:
        model.enable_gradient_checkpointing()
    assert parity.check(model, *inputs) == []


@pytest.mark.slow
@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_decoder_compiles_whole():
    (model, _), (single, _) = (small_autoencoders.build(KL) for _ in range(2))
    sw.enable_parallelism(model, sw.ContextParallel())
    torch.compiler.reset()
    model.decode = torch.compile(model.decode, backend="eager", fullgraph=True)
    latents = torch.randn(1, 4, 7, 2)
    assert_close(decode(model, latents), decode(single, latents), atol=1e-4, rtol=1e-4)
