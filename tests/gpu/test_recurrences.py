"""The rules for recurrences on device tensors, with whichever fused kernels are installed."""

import importlib.util
from functools import partial

import pytest
import torch

from tests.gpu.cases import DEVICE, DTYPE, LENGTHS, SIMULATED, needs_accelerator
from tests.models.recurrent import layers, stand_ins

pytestmark = needs_accelerator
SHARED = torch.device(DEVICE.type, 0)  # by all ranks, which talk over gloo
SHORT = [2, 3, 7, 1, 2]
SIMULATED_KERNELS = "chunk_gated_delta_rule", "chunk_kda", "mamba_chunk_scan_combined"  # in Triton


def is_installed(name):
    found = importlib.util.find_spec(layers.KERNELS[name].partition(".")[0]) is not None
    return found and (name in SIMULATED_KERNELS or not SIMULATED)


INSTALLED = [name for name in layers.KERNELS if is_installed(name)]


def compare(name, lengths, **keywords):
    layers.compare(partial(layers.KernelLayer, name, None), sum(lengths), 2, SHARED, **keywords)
    if name not in layers.UNPACKED:
        layer = partial(layers.KernelLayer, name, lengths)
        layers.compare(layer, sum(lengths), 1, SHARED, **keywords)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", INSTALLED)
def test_the_real_kernel(name, ranks):
    if SIMULATED:  # Triton's interpreter is slow, and cannot multiply bfloat16
        compare(name, SHORT, tolerance=1e-3)
    else:
        compare(name, LENGTHS, dtype=DTYPE, tolerance=5e-2)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", [name for name in layers.KERNELS if name not in INSTALLED])
def test_the_halo_and_the_scan_on_the_device_around_a_stand_in(name, ranks):
    with stand_ins.installed():
        compare(name, SHORT, tolerance=1e-3)
