"""The halo, against the same operation on the whole sequence."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import seqweave as sw
from seqweave.halo import fetch_index, fetch_ranges, widen, widened_positions

Layout = sw.Layout


def layouts(length, ranks):
    yield Layout.contiguous(length, ranks)
    yield Layout.zigzag(length, ranks)
    yield Layout.striped(length, ranks)
    yield Layout.striped(length, ranks, block=2)
    yield Layout.balanced(length, ranks, sw.Causal())
    yield Layout.from_sizes([1, *[0] * (ranks - 2), length - 1])
    yield Layout.concat(Layout.zigzag(length - 1, ranks), Layout.replicated(1, ranks))


def over_ranks(cp, tensor):
    return cp.unshard(tensor[None], dim=0).sum(0)


def check_convolution(cp, layout, before, after, sharded):
    """`sharded(shard, weight)` gives the output and gradients of the whole convolution."""
    x = torch.randn(2, 3, layout.length, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(4, 3, before + after + 1, dtype=torch.float64, requires_grad=True)
    expected = F.conv1d(F.pad(x, (before, after)), weight)
    upstream = torch.randn_like(expected)
    out = cp.unshard(sharded(cp.shard(x, layout, dim=2), weight), layout, dim=2)
    assert_close(out, expected)
    gradients = torch.autograd.grad(out, (x, weight), upstream / cp.size)
    wanted = torch.autograd.grad(expected, (x, weight), upstream)
    assert_close([over_ranks(cp, each) for each in gradients], list(wanted))


def convolve(cp, layout, before, after):
    options = {"cp": cp, "layout": layout, "before": before, "after": after, "dim": 2}
    return lambda shard, weight: sw.halo(lambda x: F.conv1d(x, weight), shard, **options)


@pytest.mark.ranks(3)
def test_a_convolution_matches_under_every_layout():
    cp = sw.ContextParallel()
    for length, before, after in [(2, 3, 1), (23, 3, 0), (23, 0, 0), (23, 2, 9)]:
        for layout in layouts(length, cp.size):
            check_convolution(cp, layout, before, after, convolve(cp, layout, before, after))
    check_convolution(cp, Layout.from_sizes([4, 0, 3]), 2, 1, convolve(cp, None, 2, 1))


@pytest.mark.ranks(3)
def test_only_edge_rows_travel():
    cp = sw.ContextParallel()
    for length in (30, 300):
        shard = torch.randn(1, length // 3, 5, requires_grad=True)
        with cp.record() as record:
            sw.halo(lambda x: x[:, :-2], shard, cp=cp, before=2).sum().backward()
        rows = [(each.sent // 20, each.received // 20) for each in record.transfers]
        assert rows == [[(2, 0), (0, 2)], [(2, 2), (2, 2)], [(0, 2), (2, 0)]][cp.rank]


@pytest.mark.ranks(3)
def test_any_rows_can_be_fetched():
    cp = sw.ContextParallel()
    x = torch.randn(2, 19, dtype=torch.float64, requires_grad=True)
    padded = F.pad(x, (3, 3))
    index = torch.randint(-3, 22, (40,))
    target = Layout.zigzag(40, 3)
    ranges = [(0, 20, 3, -2), (2, -2, 7, 1), (0, 5, 6, 1), (2, 4, 4, 1)]
    listed = [n + 3 for rank, *span in ranges if rank == cp.rank for n in range(*span)]
    for layout in layouts(19, 3):
        shard = cp.shard(x, layout)
        outs = (
            fetch_index(shard, cp, layout, index, target, 1),
            fetch_ranges(shard, cp, layout, ranges, 1),
        )
        expected = cp.shard(padded[:, index + 3], target), padded[:, listed]
        assert_close(outs, expected)
        losses = [sum(each.square().sum() for each in pair) for pair in (outs, expected)]
        gradients = [torch.autograd.grad(loss, x, retain_graph=True)[0] for loss in losses]
        assert_close(*[over_ranks(cp, each) for each in gradients])


@pytest.mark.ranks(3)
def test_widened_rows_know_their_positions():
    cp = sw.ContextParallel()
    for layout in layouts(11, 3):
        widened = widen(cp.positions(layout) + 1, cp, layout, 2, 1, 0)
        positions = widened_positions(widened, cp, layout, 2, 1, 0)
        assert torch.equal(widened, (positions + 1) * ((positions >= 0) & (positions < 11)))


@pytest.mark.ranks(3)
def test_a_bad_call_raises_on_every_rank():
    cp = sw.ContextParallel()
    shard, layout, last = torch.ones(1, 4), Layout.contiguous(12, 3), cp.rank == 2
    for match, arguments in [
        ("1 before and 0 after on ranks 0, 1; 2 before", {"before": 1 + last}),
        ("invalid on rank 2: before and after must", {"after": -last}),
        ("gives rank 2 5", {"layout": Layout.from_sizes([4, 4, 5])}),
        ("is for 2 ranks", {"layout": Layout.zigzag(8, 2)}),
        ("must be a Layout", {"layout": "zigzag"}),
        ("out of range", {"dim": 2}),
        ("must give 1 rows fewer", {"before": 1}),
    ]:
        with pytest.raises(ValueError, match=match):
            sw.halo(lambda x: x, shard, **{"cp": cp, "layout": layout, **arguments})
    assert sw.halo(lambda x: x[:, 1:], shard, cp=cp, after=1).sum() == 4 - last


@pytest.mark.ranks(3)
def test_it_compiles_whole():
    cp = sw.ContextParallel()
    for layout in Layout.from_sizes([5, 0, 4]), Layout.zigzag(13, 3), Layout.striped(13, 3, 2):
        torch.compiler.reset()
        compiled = torch.compile(convolve(cp, layout, 2, 1), backend="aot_eager", fullgraph=True)
        check_convolution(cp, layout, 2, 1, compiled)


@pytest.mark.ranks(3)
def test_a_checkpoints_replay_sees_the_operations_of_the_first_call():
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls[-1].append(op)
            return op(*args, **kwargs or {})

    cp, layout, calls = sw.ContextParallel(), Layout.striped(47, 3, 5), []  # no other test's
    shard = cp.shard(torch.randn(1, 47, 2), layout)
    for _ in range(2):
        calls.append([])
        with Operations():
            sw.halo(lambda x: x[:, 1:], shard, cp=cp, layout=layout, after=1)
    assert calls[0] and calls[0] == calls[1]
