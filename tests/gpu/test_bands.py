"""Convolutions, resampling and group norm on bands of device tensors, against one device."""

import copy

import pytest
import torch
from torch import nn

import seqweave as sw
from tests.gpu.cases import DEVICE, needs_accelerator
from tests.reference import summed
from tests.sharded.test_windows import Bands

pytestmark = needs_accelerator


def results(model, x, upstream, autocast):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        with torch.no_grad():
            served = model.decode(x)
        out = model.decode(x)
    return served, out, torch.autograd.grad(out, x, upstream.to(out))[0]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "channels last"])
def test_a_decoder_is_as_near_to_float64_as_one_device(precision):
    exact = Bands(
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.ConvTranspose2d(8, 8, 4, 2, 1),
        nn.Upsample(scale_factor=0.6, mode="bilinear"),
        nn.GroupNorm(2, 8),
    ).double()
    x, upstream = torch.randn(2, 4, 80, 10).double(), torch.randn(2, 8, 192, 24)
    truths = results(exact, x.requires_grad_(), upstream, False)

    to = {"device": DEVICE, "dtype": torch.float32 if precision == "autocast" else torch.bfloat16}
    if precision == "channels last":
        to["memory_format"] = torch.channels_last
    model, x = copy.deepcopy(exact).to(**to), x.detach().to(**to).requires_grad_()
    singles = results(model, x, upstream, precision == "autocast")
    sw.enable_parallelism(model, sw.ContextParallel())
    *outs, gradient = results(model, x, upstream, precision == "autocast")
    assert outs[0].dtype == singles[0].dtype
    ours = *outs, summed(gradient.float().cpu()) / 3
    for got, single, truth in zip(ours, singles, truths, strict=True):
        assert (got.cpu() - truth).norm() <= 2 * (single.cpu() - truth).norm()
