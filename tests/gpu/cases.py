"""What the accelerator tests share."""

import contextlib
import os

import pytest
import torch

import seqweave as sw
from seqweave.backends import hardware
from tests.reference import causal

DEVICE = hardware.local_devices()[0]
needs_accelerator = pytest.mark.skipif(DEVICE.type in ("cpu", "mps"), reason="needs an accelerator")
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA or ROCm GPU")
SIMULATED = "SIM_SM" in os.environ  # by tests/sim
needs_hardware = pytest.mark.skipif(SIMULATED, reason="the simulator cannot show this")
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


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
