"""Every strategy on device tensors, over gloo and over the device's own collectives."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqweave as sw
from tests.gpu.cases import (
    CLOSE,
    DEVICE,
    DTYPE,
    LENGTH,
    SIMULATED,
    SIZE,
    masks,
    needs_accelerator,
    needs_cuda,
    needs_hardware,
    on_device,
    syncs_forbidden,
)
from tests.reference import compare, configs, inputs

pytestmark = needs_accelerator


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
    return cp


def check_nccl(device, group):
    cp = compare_strategies(device, group)
    assert cp._cp_group.transport._direct["cuda"].group is not group  # not DDP's or FSDP's

    ring = sw.ContextParallel(sw.ContextParallelConfig(ring_degree=cp.size), group=group)
    tokens = 512 if SIMULATED else 4096  # the CPU computes the simulator's values
    shard = torch.randn(1, tokens, 8, SIZE, dtype=DTYPE, device=device, requires_grad=True)
    layout = sw.Layout.contiguous(tokens * cp.size, cp.size)

    def reserved_after(steps):
        for _ in range(steps):
            out = sw.attention(shard, shard, shard, cp=ring, layout=layout)
            torch.autograd.grad(out, shard, out.detach())
        return torch.cuda.memory_reserved(device)

    settled = reserved_after(3)
    torch.cuda._sleep(10**9)  # the host runs far ahead, and still needs no new buffers
    with syncs_forbidden():
        assert reserved_after(10) <= settled
        ring.unshard(shard, layout).sum().backward()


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


@needs_cuda
@pytest.mark.ranks(2)
def test_ranks_share_one_device_over_nccl():
    # NCCL refuses two ranks on one GPU only if they are on one host, and it takes their word.
    os.environ.update(NCCL_HOSTID=f"seqweave-{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    device, group = torch.device("cuda", 0), dist.new_group(backend="nccl")
    try:
        dist.all_reduce(torch.ones(1, device=device), group=group)
    except RuntimeError as error:
        raise AssertionError("NCCL did not start with an NCCL_HOSTID for each rank") from error
    check_nccl(device, group)
    dist.destroy_process_group(group)


@needs_cuda
@needs_hardware
@pytest.mark.ranks(2)
def test_reduce_overhead_leaves_communication_out_of_its_graphs():
    cp, layout = sw.ContextParallel(), sw.Layout.contiguous(2 * LENGTH, 2)

    def layer(tokens):
        return sw.attention(tokens.sin(), tokens.cos(), tokens * 2, cp=cp, layout=layout).tanh()

    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    torch.manual_seed(cp.rank)
    for _ in range(4):  # warm-up, capture, and replays on new data
        tokens = torch.randn(1, LENGTH, 4, SIZE, dtype=DTYPE, device=DEVICE, requires_grad=True)
        results = []
        for function in (compiled, layer):
            out = function(tokens)
            results.append((out.clone(), torch.autograd.grad(out, tokens, tokens)[0].clone()))
        assert_close(*results, **CLOSE)


@needs_cuda
def test_ranks_that_see_one_device_each_tell_their_devices_apart():
    script = "import seqweave, torch.distributed as d; seqweave.ContextParallel()"
    script += "; print(d.get_backend_config())"
    ranks = min(torch.cuda.device_count(), 2)
    torchrun = (
        f"-m torch.distributed.run --standalone --nproc-per-node {ranks} --virtual-local-rank"
    )
    command = [sys.executable, *torchrun.split(), "--no-python", sys.executable, "-c", script]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed.count("nccl") == ranks
