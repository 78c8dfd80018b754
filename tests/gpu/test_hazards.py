"""Faults that only real kernels have: their dropout, cuDNN's plans, builds and streams."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from seqweave.backends import hardware, registry
from seqweave.backends.kernel import SM_MARGIN
from seqweave.backends.protocol import Options
from tests.backends.test_gpu_hazards import check_dropout
from tests.gpu.cases import CLOSE, DEVICE, DTYPE, SIZE, needs_cuda, needs_hardware
from tests.gpu.test_kernels import usable
from tests.reference import causal, contexts, inputs, reference

pytestmark = needs_cuda


def tensors_of(queries, keys=None):
    return [each.to(DEVICE) for each in inputs(queries, keys, batch=1, size=SIZE, dtype=DTYPE)]


def chosen(*tensors, **keywords):
    cp = sw.ContextParallel()
    with cp.record() as record:
        out = sw.attention(*tensors, cp=cp, **keywords)
    (name,) = {call.backend for call in record.kernel_calls}
    return name, out


@needs_hardware
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["cuda_flash", "efficient", "flash"])
def test_a_kernel_s_own_dropout_is_replayed_in_backward(ranks, name):
    request = registry.Request(DEVICE, torch.float16, 128, 128, gradients=True, dropout=True)
    if registry.refusal(registry.backends[name], request) is None:
        for cp in contexts(ranks):
            check_dropout(cp, name, sw.Causal(), causal(128), DEVICE, length=128)
    else:
        assert name == "flash" or hardware.of(DEVICE).capability != 90


@needs_hardware
def test_dropout_on_a_long_call_holds_no_scores():
    tensors = tensors_of(32768)
    chosen(*tensors_of(8), dropout_p=0.1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    name, _ = chosen(*tensors, dropout_p=0.1, is_causal=True)
    assert name != "math" and torch.cuda.max_memory_allocated() - before < 4 * tensors[0].nbytes


def test_cudnn_is_chosen_as_pytorch_chooses_it_and_is_right_at_an_odd_length():
    tensors = tensors_of(1100)
    name, out = chosen(*tensors, backend="native")
    preferred = hardware.cudnn_version() > 91500 and hardware.of(DEVICE).capability in (
        90,
        100,
        103,
    )
    assert (name == "cudnn") == preferred
    assert_close(out.cpu().double(), reference(*(each.cpu() for each in tensors))[0], **CLOSE)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert chosen(*tensors, backend="native")[0] != "cudnn"


def test_new_lengths_make_no_cudnn_plans():
    for length in range(2001, 2004):
        assert chosen(*tensors_of(1, length), backend="native")[0] != "cudnn"
        assert chosen(*tensors_of(length), backend="native", is_causal=True)[0] != "cudnn"


def test_no_installed_kernel_ends_the_process():
    call = "import seqweave, torch; x = torch.ones(1, 8, 1, 64).cuda().half(); "
    subprocess.run([sys.executable, "-c", f"{call}seqweave.attention(x, x, x)"], check=True)


def test_flash_attn_3_is_right_with_sms_left_free():
    backend, tensors = usable("flash_3"), tensors_of(4096)
    results = [backend.forward(*tensors, Options(0.125, sm_margin=n)) for n in (0, SM_MARGIN)]
    assert_close(*results, **CLOSE)


def test_sage_waits_for_a_side_stream_and_refuses_a_graph():
    usable("sage")
    tensors, side = tensors_of(4096), torch.cuda.Stream()
    expected = sw.attention(*tensors, backend="sage")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        late = [torch.zeros_like(each) for each in tensors]
        torch.cuda._sleep(10**8)
        out = sw.attention(*map(torch.Tensor.copy_, late, tensors), backend="sage").clone()
    side.synchronize()
    assert_close(out, expected)
    with (
        pytest.raises(ValueError, match="cannot be captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        sw.attention(*tensors, backend="sage")
