from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jvp
from torch.testing import assert_close

import seqweave as sw
from seqweave.schedule import cost
from tests.reference import inputs, reference


def still_works(cp):
    torch.manual_seed(1)
    whole = [tensor.requires_grad_() for tensor in inputs(7)]
    out = sw.attention(*map(cp.shard, whole), cp=cp)
    assert_close(out, cp.shard(reference(*whole)[0]))
    out.sum().backward()


def call(cp, tensors=None, **keywords):
    keywords = {"layout": sw.Layout.contiguous(4 * cp.size, cp.size), **keywords}
    return sw.attention(*(tensors or inputs(4)), cp=cp, **keywords)


@pytest.mark.ranks(3)
def test_ranks_that_disagree_all_raise_and_name_the_field(ranks):
    cp = sw.ContextParallel()
    other = sw.ContextParallel(sw.ContextParallelConfig(ranks))
    for field, odd_one in {
        "batch: 2 on ranks 0, 2; 1 on rank 1": {"tensors": inputs(4, batch=1)},
        "heads: 4 on ranks 0, 2; 6 on rank 1": {"tensors": inputs(4, heads=6)},
        "K/V heads": {"tensors": inputs(4, kv_heads=1)},
        "head size": {"tensors": inputs(4, size=16)},
        "dtype: torch.float64 on": {"tensors": inputs(4, dtype=torch.float32)},
        "requires_grad": {"tensors": [tensor.requires_grad_() for tensor in inputs(4)]},
        "scale: .* 0.5 on rank 1": {"scale": 0.5},
        r"mask: none on ranks 0, 2; Causal\(\)": {"is_causal": True},
        r"layout: Layout.contiguous\(12, 3\).* Layout.zigzag": {"layout": sw.Layout.zigzag(12, 3)},
        "kv_layout": {"kv_layout": sw.Layout.striped(12, 3)},
        "backend: .* math on rank 1": {"backend": "math"},
        "config": {"cp": other},
        "softcap": {"softcap": 2.0},
        "dropout_p": {"dropout_p": 0.1},
        "sinks": {"sinks": torch.zeros(4)},
        "joint": {"joint": sw.Joint(*inputs(1))},
    }.items():
        with cp.record() as record, pytest.raises(sw.RankMismatchError, match=field):
            call(**{"cp": cp, **(odd_one if cp.rank == 1 else {})})
        assert not record.transfers
        still_works(cp)


@pytest.mark.ranks(3)
def test_masks_are_compared_by_value_and_layouts_by_positions(ranks):
    cp = sw.ContextParallel()
    valid = torch.arange(12)[None] != cp.rank
    for mask in (sw.Documents([cp.rank + 1, 11 - cp.rank]), sw.KeyPadding(valid)):
        with pytest.raises(sw.RankMismatchError, match="mask"):
            call(cp, mask=mask)
    same = sw.Layout.from_sizes([4, 4, 4]) if cp.rank else sw.Layout.contiguous(12, 3)
    assert call(cp, layout=same).shape == (2, 4, 4, 8)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("culprits", [[1], [0, 1, 2]])
def test_bad_input_raises_on_every_rank_before_anything_is_sent(ranks, culprits):
    cp = sw.ContextParallel()
    q, k, v = inputs(4)
    for message, keywords in {
        "query must be 4-D": {"tensors": (q[0], k, v)},
        "share one dtype": {"tensors": (q, k.float(), v)},
        "float64, float32": {"tensors": (q.long(), k.long(), v.long())},
        "one device": {"tensors": (q, k, v.to("meta"))},
        "one batch size": {"tensors": (q, k[:1], v[:1])},
        "must divide": {"tensors": inputs(4, heads=4, kv_heads=3)},
        "neither may be 0": {"tensors": (q[:, :, :0], k, v)},
        "same length": {"tensors": (q, k, v[:, :3])},
        "one head size": {"tensors": (q, k[..., :4], v)},
        "query has 12 tokens, but": {"tensors": inputs(12)},
        "is for 2 ranks": {"layout": sw.Layout.contiguous(8, 2)},
        "needs layout=": {"layout": None, "is_causal": True},
        "of type Tensor, got NoneType": {"tensors": (None, k, v)},
        "of type Layout, got str": {"layout": "zigzag"},
        "of type Mask, got str": {"mask": "causal"},
        "scale must be finite": {"scale": float("nan")},
        "dropout_p must be": {"dropout_p": 1.5},
        "softcap must be": {"softcap": 0.0},
        "each of the 4 query heads": {"sinks": torch.zeros(2)},
        "did you mean 'math'": {"backend": "maths"},
        "sum to 4; expected 12": {"mask": sw.Documents([1, 3])},
        r"\[2, 4, 12, 12\], whole on every rank": {"mask": torch.ones(4, 4, dtype=torch.bool)},
        "pass mask.detach": {"mask": torch.zeros(12, 12, requires_grad=True), "softcap": 1.0},
        "must return a bool": {"mask": sw.MaskFunction(lambda b, h, i, j: i - j)},
        "out of bounds": {"mask": sw.MaskFunction(lambda b, h, i, j: torch.ones(4).bool()[i])},
    }.items():
        with cp.record() as record, pytest.raises(ValueError, match=message):
            call(cp, **(keywords if cp.rank in culprits else {}))
        assert not record.transfers
    still_works(cp)


@pytest.mark.ranks(2)
def test_a_rank_with_nothing_to_send_hears_of_a_mismatch_before_it_computes(ranks):
    cp, layout = sw.ContextParallel(), sw.Layout.replicated(4, ranks)
    call(cp, layout=layout)
    with cp.record() as record, pytest.raises(sw.RankMismatchError, match="scale"):
        call(cp, layout=layout, scale=1.0 + cp.rank)
    assert not record.kernel_calls
    still_works(cp)


@pytest.mark.ranks(2)
def test_a_mismatch_is_raised_in_place_of_an_error_in_choosing_the_strategy(ranks):
    cp = sw.ContextParallel()
    failing = mock.patch.object(cost, "cheapest", side_effect=ValueError("no strategy"))
    with failing, pytest.raises(sw.RankMismatchError, match="scale"):
        call(cp, scale=1.0 + cp.rank)
    with failing, pytest.raises(ValueError, match="no strategy"):
        call(cp)
    still_works(cp)


@pytest.mark.ranks(3)
def test_a_skipped_backward_is_caught_at_the_next_call(ranks):
    cp = sw.ContextParallel()
    out = call(cp, [tensor.requires_grad_() for tensor in inputs(4)])
    with pytest.raises(sw.RankMismatchError, match=r"backward of call \d+ on ranks 0, 1; forward"):
        call(cp) if cp.rank == 2 else out.sum().backward()
    still_works(cp)


@pytest.mark.ranks(3)
def test_backwards_of_different_calls_do_not_mix(ranks):
    cp = sw.ContextParallel()
    outs = [call(cp, [tensor.requires_grad_() for tensor in inputs(4)]) for _ in range(2)]
    with pytest.raises(sw.RankMismatchError, match="backward of call"):
        outs[cp.rank % 2].sum().backward()
    still_works(cp)


@pytest.mark.ranks(3)
def test_unshard_agrees_too(ranks):
    cp = sw.ContextParallel()
    with pytest.raises(sw.RankMismatchError, match="shape"):
        cp.unshard(torch.ones(2, 4, 1 + cp.rank))
    with pytest.raises(ValueError, match="rank 1: the shard has 5 tokens"):
        cp.unshard(torch.ones(2, 4 + cp.rank % 2), sw.Layout.zigzag(12, ranks))
    with pytest.raises(sw.RankMismatchError, match="unshard on rank 0; forward on ranks 1, 2"):
        call(cp) if cp.rank else cp.unshard(torch.ones(2, 4))
    still_works(cp)


def test_a_mask_changed_before_backward_is_refused():
    mask = torch.ones(4, 4, dtype=torch.bool)
    out = sw.attention(*(tensor.requires_grad_() for tensor in inputs(4)), mask=mask)
    mask.tril_()
    with pytest.raises(ValueError, match="changed in place"):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    query, key, value = inputs(4)
    out = sw.attention(query.requires_grad_(), key, value)
    (grad,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()


def pushed_forward(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


def pushed_through_backward(function, x):
    out = function(x := x.clone().requires_grad_())
    pushed_forward(lambda upstream: torch.autograd.grad(out, x, upstream), out.detach())


def pushed_by_an_outer_transform(function, x):
    one = torch.ones(())
    jvp(lambda x: jvp(lambda factor: function(2 * x) * factor, (one,), (one,)), (x,), (x,))


def transformed(function, x):
    return jvp(function, (x,), (x,))


def compiled(function, x):
    torch.compiler.reset()
    torch.compile(transformed, backend="aot_eager")(function, x)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "push",
    [pushed_forward, pushed_through_backward, pushed_by_an_outer_transform, transformed, compiled],
)
def test_a_forward_mode_derivative_is_refused(ranks, push):
    cp, (query, key, value) = sw.ContextParallel(), inputs(4)
    layout, joint = sw.Layout.contiguous(4 * ranks, ranks), inputs(1)
    for function, x in (
        (lambda x: call(cp, (x, key, value)), query),
        (lambda x: call(cp, (query, key, x)), value),
        (lambda x: call(cp, (query, key, value), sinks=x), torch.zeros(4)),
        (lambda x: call(cp, (query, key, value), joint=sw.Joint(x, *joint[1:])), joint[0]),
        (lambda x: cp.unshard(x, layout), query),
        (cp.unshard, query),
    ):
        with pytest.raises(ValueError, match="no forward-mode derivative"):
            push(function, x)
    still_works(cp)


@pytest.mark.ranks(2)
def test_one_ranks_tangent_raises_on_all_and_a_call_without_one_runs(ranks):
    cp, mask = sw.ContextParallel(), torch.zeros(8, 8, dtype=torch.float64)
    with forward_ad.dual_level():
        with pytest.raises(sw.RankMismatchError, match="on rank 1: there is no forward-mode"):
            call(cp, mask=forward_ad.make_dual(mask, mask + 1) if cp.rank else mask)
        still_works(cp)
    tensors, one = inputs(4), torch.ones(())
    _, tangent = jvp(lambda factor: factor * call(cp, tensors), (one,), (one,))
    assert_close(tangent, call(cp, tensors))
