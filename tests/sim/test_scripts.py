"""Ordinary scripts, in each order of starting the group, moving the model and enabling it."""

import copy
import gc
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqweave as sw
from tests.gpu.cases import CLOSE
from tests.gpu.test_models import build
from tests.sharded.test_route import Net
from tests.sim import scripts


def own_gpu():
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def moved_and_then_enabled():
    from tests.models import test_pipelines
    from tests.models.transformers.models import tiny

    model, ids = tiny().to("cuda"), torch.randint(1, 50, (1, 24)).to("cuda")
    model.model.scale = {"not a buffer": torch.ones(1, device="cuda")}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    logits, text = model(ids).logits, model.generate(ids, max_new_tokens=2, do_sample=False)
    pipeline, call = test_pipelines.wan()
    pipeline.to("cuda")
    call["prompt_embeds"] = call["prompt_embeds"].to("cuda")
    video, offloaded = test_pipelines.render(pipeline, call), test_pipelines.wan()[0]
    offloaded.enable_model_cpu_offload()

    planned, x = build("cuda")
    out = planned(x)

    sw.enable_parallelism(planned, plan={"": {"x": sw.Split(1)}, "layers.1": sw.Gather(1)})
    assert_close(planned(x).cpu(), out.cpu(), **CLOSE)

    sw.enable_parallelism(model)
    assert model.device == model.model.scale["not a buffer"].device == own_gpu()
    assert_close(model(ids).logits.cpu(), logits.cpu(), atol=1e-4, rtol=1e-4)
    assert model.generate(ids, max_new_tokens=2, do_sample=False).cpu().equal(text.cpu())
    before = model(ids, labels=ids).loss
    before.backward()
    optimizer.step()
    assert model(ids, labels=ids).loss < before

    sw.enable_parallelism(pipeline)
    assert pipeline.vae.device == pipeline.transformer.device == own_gpu()
    assert_close(test_pipelines.render(pipeline, call).cpu(), video.cpu(), atol=1e-3, rtol=1e-3)

    with pytest.raises(ValueError, match=r"ContextParallel\(\) first.*offloading hooks"):
        sw.enable_parallelism(offloaded)
    offloaded = test_pipelines.wan()[0]
    offloaded.enable_model_cpu_offload(gpu_id=own_gpu().index)
    sw.enable_parallelism(offloaded)
    call["prompt_embeds"] = call["prompt_embeds"].to("cuda")
    assert_close(test_pipelines.render(offloaded, call).cpu(), video.cpu(), atol=1e-3, rtol=1e-3)


def test_a_model_and_a_pipeline_follow_their_rank_to_its_gpu():
    scripts.run(moved_and_then_enabled)


def what_was_made_before_enabling():
    class Counting(Net):
        def forward(self, x, count):
            count.add_(1)
            return super().forward(x)

    torch.manual_seed(0)
    model, count = Counting().cuda(), torch.zeros(1, device="cuda")
    x = torch.randn(2, 24, 4, device="cuda")
    state = torch.cuda.get_rng_state()
    expected = torch.randn(5, device="cuda").cpu()
    torch.cuda.set_rng_state(state)
    sw.enable_parallelism(model)
    model(x, count)
    assert count.item() == 1
    assert_close(torch.randn(5, device="cuda").cpu(), expected)

    sw.enable_parallelism(model := Net())
    with pytest.raises(ValueError, match=r"ranks \[0, 1\] have their tensors on one GPU"):
        model.to("cuda:0")(x)


def test_the_random_state_and_an_inputs_changes_follow_and_a_gpu_shared_later_is_refused():
    scripts.run(what_was_made_before_enabling)


def enabled_and_then_moved():
    """Gives the context. The model and all else are gone by the time of the exit."""
    cp = sw.ContextParallel()
    alone, x = build("cpu")
    model = copy.deepcopy(alone)
    sw.enable_parallelism(model, cp)
    out = model.to("cuda")(x.to("cuda"))
    assert out.device == own_gpu()
    assert_close(out.cpu(), alone(x), **CLOSE)
    return cp


def each_backend_with_no_device_set():
    store, rank, size = next(dist.rendezvous("env://"))
    for name in "nccl", "nccl-legacy", "nccl2", "nccl-lazy", "cpu:gloo,cuda:nccl":
        torch.cuda.set_device(0)
        dist.init_process_group(
            name, store=dist.PrefixStore(name, store), rank=rank, world_size=size
        )
        cp = enabled_and_then_moved()
        ours, theirs = cp._cp_group.transport._direct["cuda"].group, dist.group.WORLD
        assert ours is not theirs, name
        ours, theirs = (each._get_backend(own_gpu()) for each in (ours, theirs))
        assert type(ours) is type(theirs) and ours.options.is_high_priority_stream, name
        del ours, theirs
        dist.destroy_process_group()
        with pytest.raises(sw.CommunicationError, match="its process group was destroyed"):
            cp.unshard(torch.ones(1, 1, device="cuda"))
        del cp
        gc.collect()


def a_subgroup_that_is_destroyed_and_forgotten():
    dist.init_process_group("gloo")
    group = dist.new_group(backend="nccl")
    sw.ContextParallel(group=group).unshard(torch.ones(1, 1, device="cuda"))
    dist.destroy_process_group(group)
    del group
    gc.collect()


@pytest.mark.parametrize(
    "script", [each_backend_with_no_device_set, a_subgroup_that_is_destroyed_and_forgotten]
)
def test_ranks_get_their_own_gpus_and_communicators_and_end_quietly(script):
    said = scripts.run(script, SIM_NCCL_LOG="1")
    started, destroyed = (set(re.findall(f"nccl (.*) {e}", said)) for e in ("started", "destroyed"))
    assert started and started == destroyed
    assert not re.search(r"aborted|Warning|WARNING", said), said


def ranks_that_chose_their_gpus():
    torch.cuda.set_device(1 - own_gpu().index)
    dist.init_process_group("nccl")
    model, x = build("cuda")
    sw.enable_parallelism(model)
    assert model(x).device.index == torch.cuda.current_device() == 1 - own_gpu().index

    cp = sw.ContextParallel(group=dist.new_group())
    with pytest.raises((ValueError, sw.CommunicationError), match=r"\[0, 1\] have .* on one GPU"):
        cp.unshard(torch.ones(1, 1, device="cuda:3"))


def test_a_choice_of_gpus_stands_and_ranks_on_one_gpu_are_told():
    assert "Duplicate GPU" not in scripts.run(ranks_that_chose_their_gpus)


def two_ranks_that_choose_one_gpu_and_start_no_group():
    torch.cuda.set_device(2)
    model, x = build("cuda")
    expected = model(x)
    sw.enable_parallelism(model)
    assert dist.get_backend() == "gloo" and torch.cuda.current_device() == 2
    assert_close(model(x), expected, **CLOSE)


def test_ranks_that_share_a_gpu_get_gloo_if_the_group_is_ours_to_start():
    assert "travel over gloo" in scripts.run(two_ranks_that_choose_one_gpu_and_start_no_group)
