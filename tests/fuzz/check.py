"""Run one call on every rank, forward and backward, and compare it with float64."""

import contextlib
import importlib
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqweave as sw
from tests.fuzz.dense import DenseMasks, flags
from tests.fuzz.in_process import on_threads
from tests.reference import gradient, reference

__all__ = ["check", "flags", "sw", "torch"]

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 0.12}


class Windowed(sw.Backend):
    """Plain arithmetic with flash-attn's abilities: windows, and packed sequences."""

    name, takes_window, takes_packing = "windowed", True, True

    def scores(self, query, key, options):
        query_ends, key_ends = (torch.tensor([0, each.size(1)]) for each in (query, key))
        if options.packing:
            query_ends, key_ends = options.packing.query_offsets, options.packing.key_offsets
        i, j = torch.arange(query.size(1)), torch.arange(key.size(1))
        row, column = (
            torch.bucketize(i, query_ends, right=True),
            torch.bucketize(j, key_ends, right=True),
        )
        ahead = j - (i + key_ends[row] - query_ends[row])[:, None]
        left, right = (None, 0) if options.causal else options.window
        visible = row[:, None] == column
        visible &= True if left is None else ahead >= -left
        visible &= True if right is None else ahead <= right
        scores = torch.einsum("bihd,bjhd->bhij", query.double(), widened(key, query))
        return (scores * options.scale).masked_fill(~visible, -torch.inf)

    def forward(self, query, key, value, options):
        scores = self.scores(query, key, options)
        out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), widened(value, query))
        lse = scores.logsumexp(-1).to(torch.promote_types(query.dtype, torch.float32))
        return out.to(query.dtype, memory_format=torch.contiguous_format, copy=True), lse

    def backward(self, grad_out, query, key, value, out, lse, options):
        weights, grad = (self.scores(query, key, options) - lse[..., None]).exp(), grad_out.double()
        pull = torch.einsum("bihd,bjhd->bhij", grad, widened(value, query))
        slopes = weights * (pull - (grad * out).sum(-1).mT[..., None]) * options.scale
        grads = [torch.einsum("bhij,bjhd->bihd", slopes, widened(key, query))] + [
            torch.einsum("bhij,bihd->bjhd", *pair).unflatten(2, (key.size(2), -1)).sum(3)
            for pair in ((slopes, query.double()), (weights, grad))
        ]
        return tuple(each.to(query.dtype) for each in grads)


def widened(key, query):
    return key.double().repeat_interleave(query.size(2) // key.size(2), 2)


sw.register_backend(Windowed())


def strided(tensor, strides):
    """The same values, lying as a model might hand them over."""
    if strides == "heads first":
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    if strides == "fused":
        return torch.cat([tensor, tensor], 2)[:, :, tensor.size(2) :]
    if strides == "spaced":
        return tensor.repeat_interleave(2, 3)[..., ::2]
    return tensor.clone()


@contextlib.contextmanager
def lowered(thresholds):
    """Low thresholds send small inputs down the paths that large ones take."""
    with contextlib.ExitStack() as stack:
        for name, value in thresholds.items():
            stack.enter_context(mock.patch(f"seqweave.{name}", value))
        if thresholds:
            importlib.import_module("seqweave.schedule.planner").make_schedule.cache_clear()
        yield


def check(
    layout,
    kv_layout=None,
    *,
    mask=None,
    batch=1,
    heads=(1, 1),
    sizes=(4, 4),
    dtype=torch.float64,
    strides="dense",
    joint=None,
    sinks=False,
    backward=False,
    name_layouts=True,
    context=None,
    thresholds=None,
    **keywords,
):
    """`mask` takes a namespace of masks. `joint` is a strategy, and a query and a key length."""
    ranks, layouts = layout.ranks, [layout, kv_layout or layout, kv_layout or layout]
    side, *extra = joint or ("front", 0, 0)
    extras, generator = [extra[0], extra[1], extra[1]], torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator).to(dtype)

    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    whole = [
        random(batch, each.length + more, *shape)
        for each, more, shape in zip(layouts, extras, shapes, strict=True)
    ]
    whole += [random(heads[0])] * sinks
    upstream = random(ranks, *whole[0].shape[:3], sizes[1])  # the ranks' losses add up
    masks = mask and mask(sw)

    def on_rank(group):
        cp = sw.ContextParallel(group=group, **context or {})
        sharded, shared, rows = [], [], []
        held = {each: cp.positions(each) for each in set(layouts)}
        for each, more in zip(layouts, extras, strict=True):
            sharded.append(held[each] + more * (side == "front"))
            shared.append(torch.arange(more) + each.length * (side == "rear"))
            rows.append(torch.cat([shared[-1], sharded[-1]][:: 1 if side == "front" else -1]))
        leaves = [tensor.clone().requires_grad_(backward) for tensor in whole]
        shards, joints = (
            [strided(leaf[:, at], strides) for leaf, at in zip(leaves, where, strict=False)]
            for where in (sharded, shared)
        )
        attend = partial(
            sw.attention,
            *shards,
            cp=cp,
            **{"layout": layout, "kv_layout": kv_layout} if name_layouts else {},
            mask=masks,
            joint=joint and sw.Joint(*joints, side),
            sinks=leaves[3] if sinks else None,
            **keywords,
        )
        out, lse = attend() if keywords.get("return_lse") else (attend(), None)
        if not backward and lse is None:  # the second may be a replay
            assert_close(attend(), out, rtol=0, atol=0)
        if backward:
            out.backward(strided(upstream[cp.rank][:, rows[0]], strides))
        return rows[0], out.detach(), lse, [gradient(leaf) for leaf in leaves]

    with lowered(thresholds or {}):
        if dist.is_initialized():
            dist.all_gather_object(results := [None] * ranks, on_rank(dist.group.WORLD))
        else:
            results = on_threads(ranks, on_rank)

    leaves = [tensor.double().requires_grad_(backward) for tensor in whole]
    dense = mask and mask(DenseMasks(batch, heads[0], whole[0].size(1), whole[1].size(1)))
    options = {name: keywords.get(name) for name in ("scale", "softcap")}
    expected, expected_lse = reference(*leaves[:3], dense, sinks=(*leaves, None)[3], **options)
    total, tolerance = torch.zeros_like(expected), TOLERANCES[dtype]

    def close(name, got, wanted):
        if got.shape != wanted.shape or not got.double().allclose(wanted, tolerance, tolerance):
            limits = {"atol": tolerance, "rtol": tolerance}
            assert_close(got.double(), wanted, **limits, msg=lambda text: f"{name}: {text}")

    for rank, (rows, out, lse, _) in enumerate(results):
        assert out.dtype == dtype
        close(f"rank {rank}'s output", out, expected.detach()[:, rows])
        if lse is not None:
            close(f"rank {rank}'s LSE", lse, expected_lse[:, :, rows])
        total.index_add_(1, rows, upstream[rank][:, rows].double())
    if backward:
        expected.backward(total)
        for at, (name, leaf) in enumerate(zip(("dQ", "dK", "dV", "dsinks"), leaves, strict=False)):
            wanted = gradient(leaf)
            scale = max(float(wanted.abs().max()), 1) if wanted.numel() else 1
            close(name, sum(grads[at].double() for *_, grads in results) / scale, wanted / scale)
