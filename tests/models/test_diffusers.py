import copy

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models import _modeling_parallel as host_plans
from diffusers.models import attention_dispatch
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import seqweave as sw
from tests.models.models import assert_twins, lengths_seen, twins
from tests.reference import configs
from tests.zoo import denoisers
from tests.zoo.denoisers import CLOSE


def attention_bytes(record):
    return sum(each.sent for each in record.transfers if each.operation == "forward")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("build", denoisers.BUILDERS)
def test_a_model_matches_one_process_under_every_strategy(build):
    for number, config in enumerate(configs(3)):
        model, call = build()
        cp = sw.ContextParallel(config)
        model, alone = twins(model, cp)
        if number == 1:
            model.enable_gradient_checkpointing()
        with cp.record() as record:
            assert_twins(model, alone, **call, return_dict=bool(number), close=CLOSE)
        assert attention_bytes(record) > 0


def test_every_class_with_a_plan_is_tested():
    models = [getattr(diffusers, name) for name in dir(diffusers) if "Transformer" in name]
    planned = {each for each in models if getattr(each, "_cp_plan", None)}
    assert planned == {type(build()[0]) for build in denoisers.BUILDERS}


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "build", [denoisers.wan, denoisers.flux, denoisers.qwen_image, denoisers.ltx]
)
def test_models_run_without_checks(build):
    model, call = build()
    assert_twins(*twins(model, sw.ContextParallel(check=False)), **call, close=CLOSE)


@pytest.mark.ranks(3)
def test_conditioning_tokens_stay_whole_and_are_not_sent():
    model, call = denoisers.wan_image()
    cp = sw.ContextParallel(sw.ContextParallelConfig(ring_degree=3))
    sw.enable_parallelism(model, cp)
    video, image = lengths_seen(model.blocks[1].ffn), lengths_seen(model.blocks[1].attn2.add_k_proj)
    with cp.record() as record:
        model(**call)
    share = [5, 5, 4][cp.rank]
    assert (video, image) == ([share], [7])
    layers, peers, batch, key_and_value, width, itemsize = 2, 2, 2, 2, 24, 4
    assert (
        attention_bytes(record) == layers * peers * batch * key_and_value * share * width * itemsize
    )


@pytest.mark.ranks(4)
def test_the_hosts_config_and_plan_entries_are_accepted():
    mesh = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("data", "ring", "ulysses"))
    for config in (
        diffusers.ContextParallelConfig(ring_degree=2, mesh=mesh),
        diffusers.ParallelConfig(diffusers.ContextParallelConfig(2, 2)),
    ):
        model, call = denoisers.flux()
        model, alone = twins(model, config, plan=model._cp_plan)
        seen = lengths_seen(model.transformer_blocks[0].ff)
        assert_twins(model, alone, **call, close=CLOSE)
        assert seen == [7] if hasattr(config, "mesh") else seen[0] in (3, 4)


@pytest.mark.ranks(3)
def test_a_pipeline_has_each_transformer_parallelised():
    (first, call), (second, _) = denoisers.wan(), denoisers.wan()
    pipeline = diffusers.WanPipeline(None, None, None, None, first, second, boundary_ratio=0.5)
    seen = [lengths_seen(each.blocks[1].ffn) for each in (first, second)]
    for change in (sw.enable_parallelism, sw.disable_parallelism):
        change(pipeline)
        first(**call), second(**call)
    assert seen == [[[5, 5, 4][dist.get_rank()], 14]] * 2


@pytest.mark.ranks(3)
def test_latents_seeded_by_rank_are_named():
    model, call = denoisers.wan()
    sw.enable_parallelism(model)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(sw.RankMismatchError, match="argument hidden_states"):
        model(torch.randn_like(call.pop("hidden_states")), **call)


@pytest.mark.ranks(3)
def test_an_adapter_may_be_loaded_after_enabling():
    model, call = denoisers.wan()
    model, alone = twins(model)
    model(**call)
    for each in (model, alone):
        torch.manual_seed(1)
        each.add_adapter(LoraConfig(target_modules=["to_q", "proj_out"], init_lora_weights=False))
    assert_twins(model, alone, **call, close=CLOSE)


@pytest.mark.ranks(3)
def test_ranks_that_skip_different_blocks_all_raise():
    model, call = denoisers.wan()
    sw.enable_parallelism(model)
    model.enable_cache(diffusers.FirstBlockCacheConfig(1e9 if dist.get_rank() == 1 else 0))
    with torch.no_grad(), model.cache_context("cond"):
        model(**call)
        with pytest.raises(sw.RankMismatchError, match="on rank 1"):
            model(**{**call, "timestep": call["timestep"] + 1})


@pytest.mark.ranks(3)
def test_a_cache_may_skip_attention_layers():
    model, call = denoisers.wan()
    call["encoder_hidden_states"] = torch.randn(2, 7, 8)
    cp, outputs = sw.ContextParallel(), []
    for each in reversed(twins(model, cp)):
        each.enable_cache(
            diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
        )
        with torch.no_grad(), each.cache_context("cond"):
            each(**call)
            with cp.record() as record:
                outputs.append(each(**{**call, "timestep": call["timestep"] + 1}).sample)
    assert attention_bytes(record) == 0
    assert_close(*outputs, **CLOSE)


class Processor:
    """A user's own, which does not go through diffusers' dispatcher."""

    def __init__(self, reachable):
        self.reachable = reachable

    def __call__(self, layer, x, *_, **__):
        heads = layer.to_q(x).unflatten(2, (layer.heads, -1)).transpose(1, 2)
        if self.reachable:
            heads = scaled_dot_product_attention(heads, heads, heads)
        else:
            heads = torch._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads)[0]
        return heads.transpose(1, 2).flatten(2)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_processor_set_later_matches():
    model, call = denoisers.wan()
    model, alone = twins(model)
    for reachable in (True, False):
        for each in (model, alone):
            each.blocks[1].attn1.set_processor(Processor(reachable))
        assert_twins(model, alone, **call, close=CLOSE)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
@pytest.mark.parametrize("build", [denoisers.wan, denoisers.flux2, denoisers.qwen_image])
def test_a_stated_plan_cannot_change_the_result(build):
    model, call = build()
    assert_twins(*twins(model, plan=model._cp_plan), **call, close=CLOSE)


def test_a_model_that_diffusers_made_parallel_is_refused():
    model, _ = denoisers.wan()
    model._parallel_config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(2))
    with pytest.raises(ValueError, match="by diffusers' own"):
        sw.enable_parallelism(model)


@pytest.mark.parametrize("moved", ["registry", "entry"])
def test_a_version_whose_hooks_have_moved_gets_a_clear_error(moved, monkeypatch):
    model, _ = denoisers.wan()
    if moved == "registry":
        monkeypatch.delattr(attention_dispatch, "_AttentionBackendRegistry")
    else:
        entry = copy.copy(host_plans.ContextParallelInput(1))
        del vars(entry)["split_dim"]
        model._cp_plan = {"blocks.0": {"hidden_states": entry}}
    with pytest.raises(ValueError, match=f"diffusers {diffusers.__version__} has moved"):
        sw.enable_parallelism(model)
    assert not any(each._forward_pre_hooks for each in model.modules())
