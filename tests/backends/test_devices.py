"""The real kernels on a real accelerator. `make gpu-check` runs these; elsewhere they skip."""

import contextlib
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqweave as sw
from seqweave.backends import hardware, merges, registry
from seqweave.backends.protocol import Request
from seqweave.planning import planner
from tests.backends.test_merges import check_merge
from tests.reference import causal, compare, configs, inputs, reference

DEVICE = hardware.local_devices()[0]
pytestmark = pytest.mark.skipif(DEVICE.type in ("cpu", "mps"), reason="needs an accelerator")
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA or ROCm GPU")
LENGTH, SIZE, DTYPE = 403, 64, torch.bfloat16
CLOSE = {"atol": 6e-2, "rtol": 3e-2}
LENGTHS = [150, 1, 30, 222]
DOCUMENTS = sw.Documents(LENGTHS) & sw.SlidingWindow(100)


def masks():
    """Each with its dense twin."""
    document = torch.repeat_interleave(torch.tensor(LENGTHS))
    near = causal(LENGTH) & ~causal(LENGTH).tril(-101)
    valid = torch.arange(LENGTH) < torch.tensor([[LENGTH], [77]])
    yield None, None
    yield sw.Causal(), causal(LENGTH)
    yield DOCUMENTS, near & (document[:, None] == document)
    yield sw.KeyPadding(valid), valid[:, None, None]


def on_device(query, key, value, device=DEVICE, **keywords):
    """Lets the reference and the comparison stay on the CPU."""
    results = sw.attention(query.to(device), key.to(device), value.to(device), **keywords)
    return [each.cpu() for each in results]


def usable(name, dtype=DTYPE, size=SIZE, **needs):
    """Skips for a backend that refuses, but not for one that fails its self-check."""
    backend = registry.backends[name]
    if backend.downloads and not os.environ.get("SEQWEAVE_TEST_HUB"):
        pytest.skip("it downloads; set SEQWEAVE_TEST_HUB=1")
    request = Request(DEVICE, dtype, size, size, gradients=backend.has_backward, **needs)
    if reason := registry.refusal(backend, request):
        pytest.skip(reason)
    assert registry.failure(backend, request) is None
    return backend


def compare_alone(name, tensors, **keywords):
    layouts = (sw.Layout.contiguous(each.size(1), 1) for each in tensors[:2])
    keywords |= {"close": CLOSE, "attend": on_device, "backend": name}
    compare(sw.ContextParallel(), tensors, *layouts, **keywords)


@pytest.mark.parametrize("name", registry.backends)
def test_a_backend_matches_float64_under_each_structured_mask(name):
    backend = usable(name)
    for mask, dense in masks():
        tensors = inputs(LENGTH, size=SIZE, dtype=DTYPE)
        if backend.has_backward:
            compare_alone(name, tensors, mask=mask, dense=dense)
        else:
            out, _ = on_device(*tensors, mask=mask, backend=name, return_lse=True)
            assert_close(out.double(), reference(*tensors, dense)[0], atol=0.2, rtol=0.1)


@pytest.mark.parametrize("name", registry.backends)
def test_a_backend_takes_odd_sizes_and_a_decode_step(name):
    if not usable(name, torch.float16, size=40).has_backward:
        pytest.skip("it has no backward")
    valid = torch.arange(77) < torch.tensor([[77], [1]])
    sizes = {"size": 36, "value_size": 20, "dtype": torch.float16}
    compare_alone(
        name, inputs(1, 77, **sizes), mask=sw.KeyPadding(valid), dense=valid[:, None, None]
    )
    compare_alone(name, inputs(77, 33, **sizes), is_causal=True, dense=causal(77, 33))


@pytest.mark.parametrize("name", registry.backends)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_backend_takes_a_tensor_mask_or_a_softcap(name, softcap):
    dense = softcap is None or registry.backends[name].takes_bias
    usable(name, bias=dense, softcap=softcap is not None)
    mask = torch.randn(2, 1, 192, 192).masked_fill(~causal(192).tril(-1), -torch.inf)
    keywords = {"mask": mask.to(DEVICE), "dense": mask} if dense else {}
    compare_alone(name, inputs(192, size=SIZE, dtype=DTYPE), softcap=softcap, **keywords)


@pytest.mark.parametrize("size", [1, 72, 128])
def test_the_fused_merge(size):
    if merges._load(hardware.of(DEVICE).platform) is None:
        pytest.skip("this machine has no fused merge")
    assert merges.fused_merge(DEVICE)
    check_merge(size, DTYPE, DEVICE)


def compare_strategies(device, group=None):
    for config in configs(dist.get_world_size(), ("p2p", "alltoall", "allgather")):
        cp = sw.ContextParallel(config, group=group)
        keywords = {"close": CLOSE, "attend": partial(on_device, device=device)}
        for mask, dense in masks():
            tensors, layout = (
                inputs(LENGTH, size=SIZE, dtype=DTYPE),
                sw.Layout.zigzag(LENGTH, cp.size),
            )
            compare(cp, tensors, layout, mask=mask, dense=dense, **keywords)


@pytest.mark.ranks(4)
def test_ranks_share_one_device_over_gloo():
    compare_strategies(torch.device(DEVICE.type, 0))


@pytest.mark.skipif(torch.accelerator.device_count() < 2, reason="needs two accelerators")
@pytest.mark.ranks(min(max(torch.accelerator.device_count(), 2), 4))
def test_ranks_on_their_own_devices():
    with torch.accelerator.device_index(dist.get_rank()):
        group = dist.new_group(backend=dist.get_default_backend_for_device(DEVICE))
        compare_strategies(torch.device(DEVICE.type, dist.get_rank()), group)
        dist.destroy_process_group(group)


def training_step(**keywords):
    """Its inputs, and a function that gives the output and their gradients."""
    tensors = [each.to(DEVICE).requires_grad_() for each in inputs(LENGTH, size=SIZE, dtype=DTYPE)]
    cp, layout = sw.ContextParallel(check=False), sw.Layout.contiguous(LENGTH, 1)

    def step():
        out = sw.attention(*tensors, cp=cp, layout=layout, **keywords)
        return out.detach(), *torch.autograd.grad(out, tensors, out.detach())

    return tensors, step


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
def test_a_structured_mask_causes_no_sync():
    for mask, _ in masks():
        _, step = training_step(mask=mask)
        expected = step()
        with syncs_forbidden():
            results = step()
        assert_close(results, expected, **CLOSE)


@needs_cuda
@pytest.mark.parametrize("dense", [False, True])
def test_a_cuda_graph_replays_a_call_after_its_plan_is_gone(dense):
    tensors, step = training_step(mask=causal(LENGTH).to(DEVICE) if dense else DOCUMENTS)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    planner.make_plan.cache_clear()
    for each in tensors:
        each.detach().normal_()
    expected = step()
    graph.replay()
    assert_close(results, expected, **CLOSE)
