"""Models as users change them, and ranks that were not set up alike."""

import copy
import dataclasses
import io
import warnings
from functools import partial

import diffusers
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import seqweave as sw
from tests.models.models import PLAN, Stack, assert_twins, twins
from tests.models.models import tokens as stack_tokens
from tests.sharded.parity import FLOAT32, check, run
from tests.sharded.test_route import WIDTH, Block, Net, Smooth, after, tokens
from tests.zoo import denoisers
from tests.zoo.denoisers import CLOSE

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore:seqweave gathers")]


def within_frames(query, key, value):
    frames = [each.unflatten(2, (2, -1)).flatten(1, 2) for each in (query, key, value)]
    return scaled_dot_product_attention(*frames).unflatten(1, (-1, 2)).flatten(2, 3)


def every_third_key(query, key, value):
    return scaled_dot_product_attention(query, key[:, :, ::3], value[:, :, ::3])


def processor(attend, layer, x, *_):
    projected = (each(x) for each in (layer.to_q, layer.to_k, layer.to_v))
    heads = (each.unflatten(2, (layer.heads, -1)).transpose(1, 2) for each in projected)
    return attend(*heads).transpose(1, 2).flatten(2)


def test_processors_that_choose_their_keys():
    for attend in (within_frames, every_third_key):
        model, call = denoisers.wan()
        for block in model.blocks:
            block.attn1.set_processor(partial(processor, attend))
        assert_twins(*twins(model), **call, close=CLOSE)


def test_smoothed_energy_guidance():
    from diffusers.hooks.smoothed_energy_guidance_utils import (
        SmoothedEnergyGuidanceHook,
    )

    model, call = denoisers.wan()
    call["hidden_states"] = torch.randn(2, 4, 1, 8, 8)
    model, alone = twins(model)
    for each in (model, alone):
        registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize
        registry(each.blocks[1].attn1.to_q).register_hook(SmoothedEnergyGuidanceHook(0.5), "blur")
    assert_twins(model, alone, **call, close=CLOSE)


def test_a_step_cache_skips_the_steps_that_one_process_skips():
    model, call = denoisers.wan()
    steps = [{**call, "timestep": call["timestep"] + each} for each in (0, 0.01, 0.02, 3, 3.01)]
    steps[2]["hidden_states"] = call["hidden_states"].clone()
    steps[2]["hidden_states"][..., 0, :2] += 1  # large in the first rank's tokens alone
    patterns = set()
    for threshold in (0.003, 0.03, 0.1, 0.3):
        results = []
        for each in twins(copy.deepcopy(model)):
            each.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
            ran, outputs = [], []
            each.blocks[1].ffn.register_forward_hook(lambda *_, r=ran, o=outputs: r.append(len(o)))
            with torch.no_grad(), each.cache_context("cond"):
                for step in steps:
                    outputs.append(each(**step).sample)
            results.append((ran, outputs))
        assert_close(*results, **CLOSE)
        patterns.add(tuple(ran))
    assert len(patterns) > 1


def test_a_prompt_shorter_than_the_number_of_ranks():
    model, call = denoisers.qwen_image()
    for name in ("encoder_hidden_states", "encoder_hidden_states_mask"):
        call[name] = call[name][:, :2]
    assert_twins(*twins(model), **call, close=CLOSE)


def test_offloading_may_come_and_go():
    from accelerate import cpu_offload_with_hook
    from accelerate.hooks import remove_hook_from_module

    model, call = denoisers.wan()
    expected = model(**call).sample
    cpu_offload_with_hook(model, "cpu")
    sw.enable_parallelism(model, cp := sw.ContextParallel())
    remove_hook_from_module(model)  # which puts back the forward from before enabling
    with cp.record() as record:
        got = model(**call).sample
    assert type(got) is torch.Tensor and record.kernel_calls
    assert_close(got, expected, **CLOSE)


def test_noise_is_the_first_ranks_and_the_others_keep_their_state():
    net, x = after(lambda x: x + torch.randn_like(x) / x.size(1) ** 0.5), tokens()
    torch.manual_seed(0)
    expected = net(x)
    sw.enable_parallelism(net)
    own = torch.manual_seed(dist.get_rank()).get_state()
    assert_close(net(x), expected)
    assert torch.equal(own, torch.get_rng_state()) == (dist.get_rank() > 0)


def test_broadcast_inputs_are_the_first_ranks():
    net = after(nn.Dropout(0.5))
    torch.manual_seed(0)
    expected, following = net(tokens()), torch.rand(1)
    sw.enable_parallelism(net, config=sw.ContextParallelConfig(3), broadcast_inputs=True)
    torch.manual_seed(dist.get_rank())
    assert_close((net(tokens(11 + dist.get_rank())), torch.rand(1)), (expected, following))


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    rank: int


class Caching(Net):
    def forward(self, batch, cache):
        cache["sum"] += batch.x.sum()
        return super().forward(batch.x) + cache["sum"]


def test_a_dataclass_is_compared_or_broadcast_and_a_cache_is_written():
    net, x, rank = Caching(), tokens(), dist.get_rank()
    caches = [{"sum": torch.zeros(())} for _ in range(3)]
    expected = [net(Batch(x, 0), caches[0]) for _ in range(2)]
    sw.enable_parallelism(net)
    assert_close(net(Batch(x, rank), caches[1]), expected[0])
    with pytest.raises(sw.RankMismatchError, match="batch"):
        net(Batch(x + rank, rank), caches[1])
    sw.disable_parallelism(net)
    sw.enable_parallelism(net, broadcast_inputs=True)
    assert_close([net(Batch(x + rank, rank), caches[2]) for _ in range(2)], expected)


@pytest.mark.ranks(4)
def test_the_parts_that_fsdp_and_tensor_parallelism_hold_may_differ():
    def mlp():
        return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "tensor"))
    net, x = Net(lambda: Block(after=mlp())), tokens(29)
    single = copy.deepcopy(net)
    for block in net.blocks:
        styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block.after, mesh["tensor"], styles)
        fully_shard(block, mesh=mesh["context"])
    sw.enable_parallelism(net, sw.ContextParallel(mesh=mesh["context"]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the ranks' weights")
        assert_close(run(net, [x], {}), run(single, [x], {}))
    for ours, theirs in zip(net.blocks.parameters(), single.blocks.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad, **FLOAT32)


def test_selective_checkpoints_and_the_flop_counter():
    saved = [torch.ops.aten.addmm.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)
    net = Net(call=partial(checkpoint.checkpoint, use_reentrant=False, context_fn=contexts))
    x = tokens()
    assert check(net, x, share=None) == []
    with FlopCounterMode(display=False) as counter:
        net(x).sum().backward()
    assert counter.get_total_flops() > 0


def test_sharded_outputs_gather_only_when_they_must():
    net, x, cp = Net(), tokens(), sw.ContextParallel()
    expected = net(x)
    sw.enable_parallelism(net, cp, sharded_outputs=True)
    out = net(x)
    with cp.record() as record:
        scores = out.log_softmax(-1)[:, 1:]
    assert not record.transfers and scores.shape == (2, 10, 4)
    assert_close(scores.mean(), expected.log_softmax(-1)[:, 1:].mean())


@pytest.mark.parametrize("way", ["whole", "plan", "shards", "context"])
def test_an_error_between_two_layers_reaches_the_peers_and_the_next_call_is_right(way):
    def fail_once(*_):
        if cp.rank == 1 and step == 0:
            raise MemoryError("no room")

    cp, layout, model = sw.ContextParallel(timeout=100_000), sw.Layout.contiguous(9, 3), Stack()
    alone, run = copy.deepcopy(model), model
    model.blocks[1].register_forward_pre_hook(fail_once)
    options = {"whole": {}, "plan": {"plan": PLAN}, "shards": {"sharded_inputs": True}}
    if way == "context":
        run = sw.context_parallel(cp, layout)(model)
    else:
        sw.enable_parallelism(model, cp, layout=None if way == "whole" else layout, **options[way])
    given = cp.shard if way in ("shards", "context") else lambda x: x
    for step in range(3):
        x = stack_tokens(9)
        if step == 0:
            with pytest.raises((MemoryError, sw.RankMismatchError), match="no room") as caught:
                run(given(x))
            assert cp.rank == 1 or "rank 1" in str(caught.value)
        else:
            assert_close(run(given(x)), given(alone(x)))


def test_an_interrupt_leaves_nothing_intercepted():
    def interrupt(*_):
        raise KeyboardInterrupt

    for options in ({}, {"plan": PLAN}, {"sharded_inputs": True}):
        model, _ = twins(Stack(causal=False), **options)
        model.blocks[1].mlp.register_forward_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(stack_tokens(9))
        assert sw.scope.state.scope == sw.scope.Scope()
        assert not torch._C._len_torch_function_stack()


def test_a_huge_integer_is_compared_and_a_saved_model_says_what_to_do():
    class Seeded(Net):
        def forward(self, x, seed):
            return super().forward(x)

    net, x = Seeded(call=nn.Module.__call__), tokens()
    sw.enable_parallelism(net)
    net(x, 2**63 + 5)
    with pytest.raises(sw.RankMismatchError, match="seed"):
        net(x, 2**63 + dist.get_rank())
    sw.enable_parallelism(model := Stack())
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(model, io.BytesIO())
    sw.disable_parallelism(model)
    torch.save(model, io.BytesIO())


def test_check_model_reports_errors_shares_and_gathers():
    net, x = Net(), tokens(300)
    state = torch.get_rng_state()
    report = sw.check_model(net, None, x)
    assert report.right and report.gradient_error < 1e-4 and report.gathers == ()
    assert abs(sum(report.arithmetic) - 1) < 0.25 and max(report.memory) < 0.9
    assert torch.equal(state, torch.get_rng_state()) and net.head.weight.grad is None
    assert "forward" not in vars(net) and "No operation gathers" in str(report)

    report = sw.check_model(after(Smooth()), None, x)
    assert report.right and "2 x cumsum in blocks.0.after (Smooth)" in str(report)

    sw.enable_parallelism(net := after(sw.token_wise(Smooth())))
    with torch.no_grad():
        report = sw.check_model(net, None, x)
    assert not report.right and report.gradient_error is None and "DOES NOT MATCH" in str(report)
