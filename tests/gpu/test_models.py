"""A small model under `enable_parallelism`, on device tensors."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import seqweave as sw
from tests.gpu.cases import CLOSE, DEVICE, DTYPE, LENGTH, SIZE, needs_accelerator, needs_cuda

pytestmark = needs_accelerator
WIDTH = 4 * SIZE


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, -1, SIZE)).permute(2, 0, 3, 1, 4).unbind()
        mixed = scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Layers(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def build(device=DEVICE, layers=2):
    torch.manual_seed(0)
    return Layers(layers).to(device, DTYPE), torch.randn(1, LENGTH, WIDTH).to(device, DTYPE)


@pytest.mark.ranks(2)
def test_a_model_is_right_and_lean():
    model, x = build()
    report = sw.check_model(model, sw.ContextParallel(), x)
    assert report.right and not report.gathers and max(report.arithmetic) < 0.75, str(report)


@pytest.mark.ranks(2)
def test_a_compiled_model_matches():
    model, x = build()
    alone = copy.deepcopy(model)
    sw.enable_parallelism(model)
    results = []
    for each in (torch.compile(model, fullgraph=True), alone):
        leaf = x.clone().requires_grad_()
        out = each(leaf)
        out.backward(x)
        results.append([out.float().cpu(), leaf.grad.float().cpu()])
    dist.all_reduce(results[0][1].div_(2))
    assert_close(*results, **CLOSE)


@pytest.mark.ranks(2)
def test_ranks_that_are_seeded_apart_draw_the_first_ranks_noise():
    model, x = build()
    model.layers[0].out.register_forward_hook(lambda _, __, out: out + torch.randn_like(out))
    torch.manual_seed(0)
    expected = model(x)
    sw.enable_parallelism(model)
    torch.manual_seed(dist.get_rank())
    assert_close(model(x), expected, **CLOSE)


@needs_cuda
@pytest.mark.ranks(2)
def test_the_host_waits_at_most_once_for_a_call():
    # gloo stages every transfer on the host. NCCL takes two ranks on one GPU as two hosts.
    os.environ.update(NCCL_HOSTID=f"seqweave-{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    group = dist.new_group(backend="nccl")
    model, x = build(layers=4)
    sw.enable_parallelism(model, sw.ContextParallel(group=group))
    model(x).sum().backward()  # the first call compares the weights and checks the kernels
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
    assert len(waits) <= 1, waits
    dist.destroy_process_group(group)
