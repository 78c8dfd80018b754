"""The host stays ahead of the device: no synchronisation, and CUDA graphs."""

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from seqweave.schedule import planner
from tests.gpu.cases import (
    CLOSE,
    DEVICE,
    DOCUMENTS,
    DTYPE,
    LENGTH,
    SIZE,
    masks,
    needs_accelerator,
    needs_cuda,
    needs_hardware,
    syncs_forbidden,
)
from tests.reference import causal, inputs

pytestmark = needs_accelerator


def training_step(**keywords):
    """Its inputs, and a function that gives the output and their gradients."""
    tensors = [each.to(DEVICE).requires_grad_() for each in inputs(LENGTH, size=SIZE, dtype=DTYPE)]
    cp, layout = sw.ContextParallel(check=False), sw.Layout.contiguous(LENGTH, 1)

    def step():
        out = sw.attention(*tensors, cp=cp, layout=layout, **keywords)
        return out.detach(), *torch.autograd.grad(out, tensors, out.detach())

    return tensors, step


@needs_cuda
def test_a_structured_mask_causes_no_sync():
    for mask, _ in masks():
        _, step = training_step(mask=mask)
        expected = step()
        with syncs_forbidden():
            results = step()
        assert_close(results, expected, **CLOSE)


@needs_cuda
@needs_hardware
@pytest.mark.parametrize("dense", [False, True])
def test_a_cuda_graph_replays_a_call_after_its_plan_is_gone(dense):
    tensors, step = training_step(mask=causal(LENGTH).to(DEVICE) if dense else DOCUMENTS)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    planner.make_schedule.cache_clear()
    for each in tensors:
        each.detach().normal_()
    expected = step()
    graph.replay()
    assert_close(results, expected, **CLOSE)
