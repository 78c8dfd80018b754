"""What depends on the kind of GPU: cuDNN's limits, and the kernels that are compiled for it."""

import contextlib
import importlib
import tempfile
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from seqweave.backends import hardware, merges, registry
from seqweave.backends.protocol import Options, Request
from tests.gpu.cases import CLOSE, DEVICE, DTYPE, LENGTH, SIZE, masks
from tests.gpu.test_hazards import chosen
from tests.gpu.test_kernels import compare_alone
from tests.reference import causal, inputs, reference
from tests.sim import attention, scripts
from tests.sim.ranks import nccl

SM = hardware.of(DEVICE).capability


def cudnn_queries():
    return {queries for name, queries in attention.calls if "cudnn" in name}


def test_cudnn_is_used_and_never_gets_a_single_query():
    attention.calls.clear()
    for keys in 1, 77:
        compare_alone("cudnn", inputs(1, keys, size=SIZE, dtype=DTYPE))
    long = [each.to(DEVICE) for each in inputs(1024, batch=1, size=SIZE, dtype=DTYPE)]
    assert (chosen(*long)[0] == "cudnn") == (SM in (90, 100))
    assert min(cudnn_queries()) == 2


@pytest.mark.ranks(2)
def test_cudnn_does_not_get_the_single_query_of_a_joint_token():
    whole, layout = inputs(9, size=SIZE, dtype=DTYPE), sw.Layout.contiguous(8, 2)
    attention.calls.clear()
    with nccl(sw.ContextParallelConfig(ring_degree=2)) as cp:
        joint = sw.Joint(*(each[:, :1].cuda() for each in whole))
        shards = [cp.shard(each[:, 1:].cuda(), layout) for each in whole]
        out = sw.attention(*shards, cp=cp, layout=layout, joint=joint, backend="cudnn")
    assert_close(out[:, :1].cpu().double(), reference(*whole)[0][:, :1], **CLOSE)
    assert min(cudnn_queries()) == 2


def test_sage_names_a_gpu_that_it_has_no_kernel_for():
    reason = registry.refusal(registry.backends["sage"], Request(DEVICE, DTYPE, SIZE, SIZE))
    assert ("no kernel for an sm100 GPU" if SM == 100 else "needs sageattention") in reason


def flash_4_kernels():
    """The number of attention kernels that it has compiled: forward, and backward."""
    interface = importlib.import_module("flash_attn.cute.interface")
    functions = interface._flash_attn_fwd, interface._flash_attn_bwd
    return [len(each.compile_cache.cache) for each in functions]


def flash_4_runs():
    tensors = inputs(LENGTH, heads=2, kv_heads=2, size=SIZE, dtype=DTYPE)
    name, out = chosen(*(each.to(DEVICE) for each in tensors), is_causal=True)
    # On sm100, queries as few as the self-check's have a kernel of their own.
    assert (name, flash_4_kernels()) == ("flash_4", [2 if SM == 100 else 1, 0])
    assert_close(out.cpu().double(), reference(*tensors, causal(LENGTH))[0], **CLOSE)
    if SM == 90:
        for mask, dense in list(masks())[2:]:  # windows and packing
            compare_alone("flash_4", tensors, mask=mask, dense=dense)
    if SM > 80:
        compare_alone("flash_4", tensors, is_causal=True, dense=causal(LENGTH))
    if SM in (90, 100):
        sizes = {"size": 192, "value_size": 128, "dtype": DTYPE}
        compare_alone("flash_4", inputs(40, heads=2, kv_heads=2, **sizes))


def flash_4_refuses():
    """Each limit is named, and is one that the kernel itself has."""
    size, value_size, reason, its_own = {
        80: (64, 64, "no backward for an sm80 GPU", "Unsupported compute capability"),
        90: (192, 128, "grouped heads only if K and V have one size", "GQA backward requires"),
        100: (160, 160, r"sizes up to 128, .* not \(160, 160\)", "not supported on SM100"),
        120: (64, 64, "no deterministic backward for an sm120", "deterministic backward not"),
    }[SM]
    torch.use_deterministic_algorithms(SM == 120, warn_only=True)
    tensors = inputs(40, heads=4, kv_heads=2, size=size, value_size=value_size, dtype=DTYPE)
    with pytest.raises(ValueError, match=reason):
        compare_alone("flash_4", tensors)
    backend, options = registry.backends["flash_4"], Options(0.125)
    tensors = [each.to(DEVICE) for each in tensors]
    with pytest.raises((AssertionError, ValueError), match=its_own):
        out, lse = backend.forward(*tensors, options)
        backend.backward(out, *tensors, out, lse, options)


def flash_4():
    flash_4_runs()
    flash_4_refuses()


def test_flash_attn_4_compiles_what_a_call_uses_and_its_limits_are_named():
    assert "passes over" not in scripts.run(flash_4, ranks=1, SIM_FLASH_4="1")


@contextlib.contextmanager
def compiled_kernels():
    """Yields the names of the kernels that Triton builds for this GPU."""
    from triton import knobs

    def note(src, metadata, **_):
        assert metadata["target"].arch == SM
        names.append(src.name)

    names = []
    with mock.patch.object(knobs.compilation, "listener", note):
        yield names


def triton_kernels():
    """Nothing is computed, so nothing is compared."""
    tensors = [each.to(DEVICE) for each in inputs(256, size=SIZE, dtype=DTYPE)]
    flex, options = registry.backends["flex"], Options(0.125, causal=True, softcap=3.0)
    with compiled_kernels() as names:
        out, lse = flex.forward(*tensors, options)
        flex.backward(out, *tensors, out, lse, options)
        total, levels = out.float(), lse.mT[..., None].contiguous()
        merges._load("cuda")(total, levels, out, levels.clone())
    assert sum("flex_attention" in name and "tem" in name for name in names) >= 3, names
    assert any("merge" in name for name in names), names


def test_flex_and_the_fused_merge_compile():
    with tempfile.TemporaryDirectory() as cache:
        variables = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        scripts.run(triton_kernels, ranks=1, TRITON_INTERPRET="0", **variables)
