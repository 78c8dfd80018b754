"""Every adapter through whole calls, against strict CPU stand-ins for its kernel."""

import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave.backends import launches, registry
from seqweave.backends.kernels import flex
from seqweave.schedule import planner
from tests.backends.stand_ins import npu, packages
from tests.backends.stand_ins.machine import machine
from tests.generators import random_config, random_layout, random_mask
from tests.reference import causal, compare, inputs, reference, summed

CLOSE = {"atol": 1e-2, "rtol": 1e-2}  # for float16
# The backend's name, the machine, and the stand-ins that must be called.
ADAPTERS = {
    "cuda_flash": ("_native_flash", ["cuda"], ["_flash_attention_backward", "varlen"]),
    "rocm_flash": ("_native_flash", ["rocm"], ["_scaled_dot_product_flash_attention_backward"]),
    "xpu_flash": ("_native_flash", ["xpu"], ["_scaled_dot_product_flash_attention_backward"]),
    "cudnn": ("_native_cudnn", ["cuda"], ["_scaled_dot_product_cudnn_attention_backward"]),
    "efficient": ("_native_efficient", ["cuda"], ["_scaled_dot_product_efficient_attention"]),
    "efficient on rocm": ("efficient", ["rocm"], ["_scaled_dot_product_efficient_attention"]),
    "flex": ("flex", ["cuda"], ["flex_attention"]),
    "flash": ("flash", ["cuda", packages.flash_attn_2], ["flash_attn_2", "varlen"]),
    "flash_hub": ("flash_varlen_hub", ["cuda", packages.kernels], ["flash_attn_2", "varlen"]),
    "flash_3": ("_flash_3", ["cuda", packages.flash_attn_3], ["flash_attn_3", "varlen"]),
    "flash_3 of 2025": ("flash_3", ["cuda", packages.flash_attn_3_of_2025], ["flash_attn_3"]),
    "flash_3_hub": ("_flash_3_hub", ["cuda", packages.kernels], ["flash_attn_3", "varlen"]),
    "flash_4": ("flash_4", ["cuda", packages.flash_attn_4], ["flash_attn_4", "varlen"]),
    "flash_4_hub": ("flash_4_hub", ["cuda", packages.kernels], ["flash_attn_4", "varlen"]),
    "npu": (
        "_native_npu",
        ["npu", npu.torch_npu],
        ["npu_fusion_attention_v3", "npu_fusion_attention_grad_v3", "npu_ring_attention_update"],
    ),
    "npu of 2.9": ("npu", ["npu", npu.torch_npu_2_9], ["npu_fusion_attention_grad"]),
}
WITH_BIAS = ["cudnn", "efficient", "flex", "npu"]


def _on(adapter):
    name, setup, _ = ADAPTERS[adapter]
    return name, machine(*setup, capability=90)


def random_call(seed, name, backend):
    rng, ranks = random.Random(seed), dist.get_world_size()
    torch.manual_seed(seed)
    batch, kv_heads = rng.randint(1, 3), rng.randint(1, 3)
    heads, keys = kv_heads * rng.randint(1, 2), rng.randint(1, 60)
    queries = rng.choice([keys, keys, rng.randint(1, 60)])
    mask, twin = random_mask(rng, batch, heads, queries, keys, dense=backend.takes_bias)
    size, value_size = rng.choice([(16, 16), (16, 16), (12, 5)])
    if name.startswith("flash_4") and heads > kv_heads:  # its backward on sm90 needs one size
        value_size = size
    shapes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "value_size": value_size}
    tensors = inputs(queries, keys, size=size, dtype=torch.float16, **shapes)
    layouts = random_layout(rng, queries, ranks), random_layout(rng, keys, ranks)
    options = {
        "softcap": rng.choice([None, 1.5]) if backend.takes_softcap else None,
        "scale": rng.choice([None, 0.4]),
        "sinks": rng.choice([None, None, torch.randn(heads)]),
    }
    cp = sw.ContextParallel(random_config(rng, ranks))
    planner.make_schedule.cache_clear()
    with mock.patch.object(launches, "_SMALL", rng.choice([0, 2**14])), cp.record() as record:
        compare(cp, tensors, *layouts, mask=mask, dense=twin, close=CLOSE, backend=name, **options)
    assert {call.backend for call in record.kernel_calls} <= {backend.name}


def skipping_self_checks():
    """So that only whole calls reach the stand-ins."""
    return mock.patch.object(registry, "failure", lambda backend, request: None)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_random_calls_match_float64(adapter):
    name, setup = _on(adapter)
    first = 1000 * list(ADAPTERS).index(adapter)
    with setup as calls, skipping_self_checks():
        for seed in range(first, first + 12):
            random_call(seed, name, registry.backends[adapter.split()[0]])
        assert summed(torch.tensor([calls[kernel] for kernel in ADAPTERS[adapter][2]])).all()


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_passes_its_self_check_and_takes_misaligned_views(adapter, dtype):
    name, setup = _on(adapter)
    fused = torch.randn(2, 21, 4, 3 * 64 + 1, dtype=dtype, requires_grad=True)
    whole = fused.detach().double().requires_grad_()

    def views(tensor):
        return (
            tensor[..., 1:65],
            tensor[:, :, :1, 65:129].expand(-1, -1, 2, -1),
            tensor[..., :2, 129:],
        )

    with setup:
        out = sw.attention(*views(fused), is_causal=True, backend=name)
        out.sum().backward()  # an upstream gradient with strides of 0
    expected, _ = reference(*views(whole), causal(21))
    expected.sum().backward()
    close = dict.fromkeys(CLOSE, 8 * torch.finfo(dtype).eps)
    assert_close(out.double(), expected, **close)
    assert_close(fused.grad.double(), whole.grad, **close)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("adapter", WITH_BIAS)
def test_a_float32_mask_loses_nothing_in_a_float16_kernel(adapter):
    """Far from zero, float16 cannot hold a bias; and to it the lowest float32 is -inf."""
    name, setup = _on(adapter)
    mask = 1000 + torch.randn(2, 4, 18, 18)
    mask[:, :, 3, :12] = torch.finfo(torch.float32).min  # two ranks' keys, but not the third's
    mask[:, :, 4, 6:] = -1e9
    mask[0, :, 5] = -math.inf
    cp = sw.ContextParallel(sw.ContextParallelConfig(ring_degree=3))
    tensors = inputs(18, size=16, dtype=torch.float16)
    with setup, mock.patch("seqweave.schedule.heads._WORTH_HIDING", 0):
        layout = sw.Layout.contiguous(18, 3)
        compare(cp, tensors, layout, mask=mask, dense=mask, close=CLOSE, backend=name)


@pytest.mark.parametrize("adapter", WITH_BIAS)
def test_a_padding_row_of_the_lowest_float_leaves_gradients_finite(adapter):
    name, setup = _on(adapter)
    mask = torch.zeros(9, 9)
    mask[2] = torch.finfo(torch.float32).min
    tensors = [(4 * each).requires_grad_() for each in inputs(9, size=16, dtype=torch.float16)]
    with setup:
        sw.attention(*tensors, mask=mask, backend=name)[:, 3:].sum().backward()
    assert all(each.grad.isfinite().all() for each in tensors)


@pytest.mark.ranks(3)
def test_sage_runs_forward_and_refuses_gradients():
    tensors = inputs(50, size=24, value_size=16, dtype=torch.float16)
    layout, mask = sw.Layout.zigzag(50, 3), sw.SlidingWindow(20)
    expected, _ = reference(*tensors, causal(50) & ~causal(50).tril(-21))
    cp = sw.ContextParallel(sw.ContextParallelConfig(ring_degree=3))
    shards = [cp.shard(each, layout) for each in tensors]
    keywords = {"cp": cp, "layout": layout, "mask": mask, "backend": "sage"}
    with machine("cuda", packages.sageattention):
        out = sw.attention(*shards, **keywords)
        assert_close(out.double(), cp.shard(expected, layout), atol=0.05, rtol=0)
        with pytest.raises(ValueError, match=r"'sage' cannot run this call: it has no backward"):
            sw.attention(shards[0].requires_grad_(), *shards[1:], **keywords)


@pytest.mark.parametrize(("most", "tiles"), [(launches._SEQUENCES, [5]), (7, [3, 2])])
@pytest.mark.parametrize("left", [48, 6])
def test_a_stage_of_packed_documents_is_one_varlen_launch_if_a_grid_holds_it(most, tiles, left):
    lengths = [9, 1, 15, 5, 18]
    document = torch.repeat_interleave(torch.tensor(lengths))
    dense = causal(48).triu(-left) & (document[:, None] == document)
    cp, tensors = sw.ContextParallel(), inputs(48, dtype=torch.float16)
    mask, layout = sw.Documents(lengths) & sw.SlidingWindow(left), sw.Layout.contiguous(48, 1)
    planner.make_schedule.cache_clear()
    with machine("cuda"), mock.patch.object(launches, "_SEQUENCES", most), cp.record() as record:
        compare(cp, tensors, layout, mask=mask, dense=dense, close=CLOSE)
    assert [call.tiles for call in record.kernel_calls] == 2 * tiles  # forward and backward


@pytest.mark.parametrize("adapter", ["flash", "flash_3", "flash_3 of 2025", "flash_4"])
def test_deterministic_mode_reaches_the_kernel(adapter):
    name, setup = _on(adapter)
    tensors = [each.requires_grad_() for each in inputs(8, dtype=torch.float16)]
    with setup as calls, skipping_self_checks():
        sw.attention(*tensors, backend=name).sum().backward()
        assert not calls["deterministic"]
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True):
            sw.attention(*tensors, backend=name).sum().backward()
        assert calls["deterministic"] == 1


def test_the_autograd_in_flex_s_self_check_does_not_disturb_a_checkpoint():
    attend = partial(checkpoint, sw.attention, use_reentrant=False, backend="flex")
    tensors, layout = inputs(9, dtype=torch.float16), sw.Layout.contiguous(9, 1)
    with machine("cuda"):
        compare(sw.ContextParallel(), tensors, layout, close=CLOSE, attend=attend)


def test_the_real_flex_attention_traces_whole_and_differentiates():
    """PyTorch's own unfused flex, with its refusal of CPU gradients lifted."""
    compiled = torch.compile(flex._attend, fullgraph=True, backend="aot_eager")
    mask = torch.rand(2, 1, 19, 37) < 0.7
    mask[0, 0, 3] = False
    with (
        machine("cuda", real_flex=True),
        skipping_self_checks(),
        mock.patch.object(flex, "_compiled", lambda function: compiled),
        mock.patch.object(flex.flex, "_validate_device", lambda *tensors: None),
    ):
        compare(
            sw.ContextParallel(),
            inputs(19, 37, dtype=torch.float32),
            sw.Layout.contiguous(19, 1),
            sw.Layout.contiguous(37, 1),
            mask=mask,
            dense=mask,
            softcap=2.0,
            sinks=torch.randn(4),  # so that the merged LSE is not the kernel's own
            close={"atol": 1e-5, "rtol": 1e-5},
            backend="flex",
        )
