"""Rules for operations that read neighbouring rows, against the same call on the whole tensor."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import profile
from torch.testing import assert_close

import seqweave as sw


def convolutions():
    for size, stride, dilation, padding in itertools.product((1, 2, 5), (1, 3), (1, 2), (0, 4)):
        yield nn.Conv2d(4, 2, (size, 2), (stride, 1), (padding, 1), (dilation, 1), groups=2)
        extra = max(stride, dilation) - 1
        yield nn.ConvTranspose2d(
            4, 2, (size, 2), stride, (padding // 2, 0), (extra, 0), 2, True, dilation
        )
    yield nn.Conv2d(4, 3, 4, padding="same")
    yield nn.Conv2d(4, 3, 3, padding="valid", bias=False)
    yield nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular")
    yield nn.Conv3d(2, 3, 3, stride=(1, 2, 1), padding=1)  # with no batch
    yield nn.Sequential(
        nn.Flatten(2), nn.Conv1d(4, 4, 4, padding=3), nn.ConvTranspose1d(4, 1, 4, 2)
    )


def pools():
    for size, stride, ceil in itertools.product((2, 3, 4), (1, 2, 3), (False, True)):
        yield nn.MaxPool2d(size, stride, size // 2, (2, 1), ceil_mode=ceil)
        yield nn.AvgPool2d(size, stride, size // 2, ceil, count_include_pad=stride == 2)
        yield nn.AvgPool2d(size, stride, 0, ceil)
    yield nn.AvgPool3d((1, 2, 2))
    yield lambda x: F.max_pool1d(x.flatten(0, 1), 2)
    yield from map(nn.AdaptiveAvgPool2d, (1, (None, 2), (5, 3)))


def shifts():
    for mode in ("constant", "reflect", "replicate", "circular"):
        for sizes in (1, 2, 0, 0), (1, 1, 1, 1), (0, 1, 7, 5):
            yield lambda x, mode=mode, sizes=sizes: F.pad(x, sizes, mode)
    yield lambda x: F.pad(x, (0, -1, 2, -2), value=3.0)
    yield lambda x: F.pad(x, (0, 0, -5, 1))
    yield lambda x: x - x.roll(5, 2)
    yield lambda x: torch.roll(x, (1, -1), (3, -2))
    yield lambda x: x + x.flip(2, 3)
    yield lambda x: x.repeat_interleave(3, dim=2)
    yield lambda x: x[:, :, 1:] - x[:, :, :-1]


def resamplings():
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
        for scale in 2, 3, 0.5, 1.7, (1, 2):
            yield nn.Upsample(scale_factor=scale, mode=mode)
        yield nn.Upsample((23, 5), mode=mode)
        yield nn.Upsample(scale_factor=1.3, mode=mode, recompute_scale_factor=True)
    yield nn.Upsample((29, 3), mode="bicubic", align_corners=True)
    yield nn.Upsample((4, 3), mode="bilinear", align_corners=True)
    yield lambda x: F.interpolate(x, (5, 3), mode="bicubic", antialias=True)
    yield lambda x: F.interpolate(x[None], scale_factor=2, mode="trilinear")
    yield nn.PixelShuffle(2)
    yield nn.PixelUnshuffle(2)
    yield lambda x: x.unflatten(2, (-1, 2)).mean(3)
    yield lambda x: x.reshape(2, 4, 2, -1, 4) * 2


def norms():
    yield nn.GroupNorm(2, 4)
    yield lambda x: F.group_norm(x + 1e4, 4)
    yield nn.Sequential(nn.Flatten(2), nn.GroupNorm(1, 4))
    yield lambda x: F.group_norm(x.permute(2, 1, 0, 3), 2)
    yield nn.InstanceNorm2d(4, affine=True)
    yield nn.BatchNorm2d(4)
    yield nn.BatchNorm2d(4).eval()
    yield lambda x: x / x.std((1, 2), keepdim=True) + x.var(correction=0) + x.var(2, False).sum()


class Call(nn.Module):
    def __init__(self, *steps):
        super().__init__()
        self.steps, self.layers = (
            steps,
            nn.ModuleList(each for each in steps if isinstance(each, nn.Module)),
        )

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


class Bands(nn.Module):
    """An autoencoder in form, so its steps get a tensor that is sharded along dimension 2."""

    def __init__(self, *steps):
        super().__init__()
        self.decoder, self.unused = Call(*steps), nn.Conv1d(1, 1, 3).requires_grad_(False)

    def decode(self, x):
        return self.decoder(x)


# Each leaves 14 rows: on all the ranks; none on the last; and in short runs, out of order.
LAYOUTS = [
    (14, lambda x: x),
    (40, lambda x: x[:, :, 1:15]),
    (5, lambda x: torch.cat([x, x.roll(2, 2), x[:, :, 1:]], 2)),
]


def check(cp, rows, *steps, dtype=torch.float64, **close):
    single = Bands(*steps).to(dtype)
    model = copy.deepcopy(single)
    sw.enable_parallelism(model, cp)
    x = torch.randn(2, 4, rows, 4, dtype=dtype, requires_grad=True)
    expected = single.decode(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave gathers")
        got = model.decode(x)
    assert_close(got, expected, **close)
    assert_close(model.state_dict(), single.state_dict(), **close)  # running statistics
    upstream = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(out, [x, *each.decoder.parameters()], upstream)
        for out, each in ((got, model), (expected, single))
    ]
    assert_close(*gradients, **close)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("cases", [convolutions, pools, shifts, resamplings, norms])
def test_rows_are_not_gathered(cases):
    cp = sw.ContextParallel()
    for number, step in enumerate(cases()):
        for rows, arrange in LAYOUTS:
            try:
                check(cp, rows, arrange, step)
            except Exception as error:
                raise AssertionError(f"case {number}, {step}, from {rows} rows") from error


@pytest.mark.ranks(3)
def test_a_slice_with_a_step_stays_a_view():
    def write(x):
        x = x.clone()
        x[..., 2:13:3, :].mul_(2)
        return torch.cat([x, x[:, :, ::2], x[:, :, 9::7]], 2)

    check(sw.ContextParallel(), 14, write)


@pytest.mark.ranks(3)
def test_a_write_to_a_reshape_that_moved_rows_reaches_its_source():
    def write(x):
        x = x.clone()
        x.unflatten(2, (-1, 2)).mul_(2)
        return x + 1

    check(sw.ContextParallel(), 14, write)


@pytest.mark.ranks(3)
def test_a_residual_needs_no_transfer():
    cp, conv = sw.ContextParallel(), nn.Conv2d(4, 4, (3, 1))
    for step, rows in [
        (lambda x: x + conv(F.pad(x, (0, 0, 1, 1))), [1, 2, 1]),
        (lambda x: x + conv(F.pad(x, (0, 0, 2, 0), "replicate")), [0, 2, 2]),
        (lambda x: x + F.conv2d(x, conv.weight, padding=(2, 0))[:, :, :30], [0, 2, 2]),
    ]:
        model = Bands(step)
        sw.enable_parallelism(model, cp)
        with cp.record() as record:
            model.decode(torch.randn(1, 4, 30, 1))
        (halo,) = [each for each in record.transfers if each.operation == "halo"]
        assert halo.received == rows[cp.rank] * 16


@pytest.mark.ranks(3)
def test_group_norm_in_bfloat16_rounds_as_little_as_one_device():
    x = (torch.randn(2, 4, 14, 4) + 20).bfloat16().requires_grad_()
    upstream, model = torch.randn(x.shape).bfloat16(), Bands(nn.GroupNorm(2, 4, affine=False))
    sw.enable_parallelism(model, sw.ContextParallel())
    outs = model.decode(x), F.group_norm(x, 2), F.group_norm(x.double(), 2)
    ours, theirs, exact = (torch.autograd.grad(out, x, upstream.to(out))[0] for out in outs)
    for got, single, truth in outs, (ours, theirs, exact):
        assert (got - truth).abs().max() <= 3 * (single - truth).abs().max() + 2**-7
    assert outs[0].dtype == torch.bfloat16


@pytest.mark.ranks(2)
def test_the_rules_compile_into_one_graph_for_many_heights():
    single = Bands(
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(4, 4, 3, stride=2, padding=1),
        nn.ConvTranspose2d(4, 4, 4, 2, 1),
        nn.AvgPool2d(2),
    )
    model, counter = copy.deepcopy(single), CompileCounterWithBackend("eager")
    sw.enable_parallelism(model, sw.ContextParallel())
    torch.compiler.reset()
    decode = torch.compile(model.decode, backend=counter, fullgraph=True)
    for rows in (12, 18, 24, 30):
        x = torch.randn(2, 4, rows, 4)
        assert_close(decode(x), single.decode(x), atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 2


@pytest.mark.ranks(3)
@torch.no_grad()
def test_a_tall_shard_is_convolved_without_a_widened_copy():
    cp, x = sw.ContextParallel(), torch.randn(2, 4, 301, 4, dtype=torch.float64)
    for conv in nn.Conv2d(4, 2, 3, (1, 2), 1), nn.Conv2d(4, 4, 3, padding="same", dilation=2):
        model = Bands(conv.double())
        expected = model.decode(x)
        sw.enable_parallelism(model, cp)
        with profile(record_shapes=True) as profiler:
            assert_close(model.decode(x), expected)
        calls = [each for each in profiler.events() if each.name == "aten::convolution"]
        assert max(each.input_shapes[0][2] for each in calls) == [101, 100, 100][cp.rank]
