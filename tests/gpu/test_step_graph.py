"""`mode="reduce-overhead"` with default settings: all of a forward's layers in one CUDA graph."""

import copy
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqweave as sw
from seqweave.ops import cuda_graphs
from tests.gpu.cases import CLOSE, needs_cuda, needs_hardware
from tests.gpu.test_models import build

pytestmark = [needs_cuda, needs_hardware, pytest.mark.ranks(2)]
LAYERS = 8


@torch.no_grad()
def replays_in_a_step():
    """Of the last of a few steps over NCCL, each of which must give one device's result."""
    # NCCL takes two ranks on one GPU as two hosts.
    os.environ.update(NCCL_HOSTID=f"seqweave-{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    torch.compiler.reset()
    model, x = build(layers=LAYERS)
    alone = copy.deepcopy(model)
    sw.enable_parallelism(model, sw.ContextParallel(group=dist.new_group(backend="nccl")))
    compiled, replay = torch.compile(model, mode="reduce-overhead"), torch.cuda.CUDAGraph.replay
    for _ in range(7):
        x = x.roll(1, 1)
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as counter:
            counter.side_effect = replay
            out = compiled(x)
        assert_close(out, alone(x), **CLOSE)
    return counter.call_count


def test_attention_and_its_transfers_are_captured():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "attention could not be captured")
        assert 1 <= replays_in_a_step() <= 3  # the checks before the layers, and the gather, cut it


def test_a_capture_that_fails_falls_back_to_a_cut_at_each_layer():
    """It comes last, since the cuts last as long as the process."""

    def failing(function, inputs):
        capture(lambda inputs: function(inputs)[0].cpu(), inputs)

    capture = cuda_graphs._try_capture
    with mock.patch.object(cuda_graphs, "_try_capture", failing), pytest.warns(match="captured"):
        assert replays_in_a_step() >= LAYERS
