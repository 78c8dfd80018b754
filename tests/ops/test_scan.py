"""The scan against one process's recurrence, token by token in float64."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave.layouts.placements import most_runs
from seqweave.ops.all_to_all import trade
from tests.recurrences import delta_rule, state_space

KINDS = "delta", "kimi", "mamba2"


def inputs(kind, length, batch=2, states=0, dtype=torch.float64):
    """Two key heads serve four value heads, and states decay slowly enough to cross every rank."""
    torch.manual_seed(length)
    rand = partial(torch.rand, batch, length, dtype=torch.float64)
    tokens = [rand(2, 3) - 0.5, rand(2, 3) - 0.5, rand(4, 5) - 0.5]
    wholes = {}
    if kind == "mamba2":
        tokens.append(rand(4))
        wholes["rate"] = -0.1 * torch.rand(4, dtype=torch.float64)
    else:
        tokens += [-0.1 * (rand(4, 3) if kind == "kimi" else rand(4)), rand(4)]
    if states:
        wholes["initial_state"] = torch.randn(states, 4, 3, 5, dtype=torch.float64)
    return (
        [each.to(dtype).requires_grad_() for each in tokens],
        {name: each.to(dtype).requires_grad_() for name, each in wholes.items()},
    )


def sharded(cp, layout, tokens, wholes, **keywords):
    tokens = [cp.shard(each, layout) for each in tokens]
    keywords.update(cp=cp, layout=layout, initial_state=wholes.get("initial_state"))
    if "rate" in wholes:
        keywords.update(parameters={"rate": wholes["rate"]}, log_decay=tokens[3] * wholes["rate"])
    out, final = sw.scan(state_space if "rate" in wholes else delta_rule, *tokens, **keywords)
    return cp.unshard(out, layout), final


def with_gradients(results, leaves, average=False):
    results = [each for each in results if each is not None]
    sum(
        (each * torch.arange(each.numel()).view_as(each).cos()).sum() for each in results
    ).backward()
    grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = None
        if average:
            dist.all_reduce(grad.div_(dist.get_world_size()))
    return [*results, *grads]


def check(cp, layout, kind, *, batch=2, states=0, run=sharded, **keywords):
    tokens, wholes = inputs(kind, layout.length, batch, states)
    leaves = [*tokens, *wholes.values()]
    kernel = state_space if kind == "mamba2" else delta_rule
    expected = with_gradients(kernel(*tokens, **wholes, **keywords), leaves)
    found = with_gradients(run(cp, layout, tokens, wholes, **keywords), leaves, average=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def layouts(length, ranks):
    return [
        sw.Layout.contiguous(length, ranks),
        sw.Layout.zigzag(length, ranks),
        sw.Layout.balanced(length, ranks, sw.Causal() & sw.Documents([3, length - 7, 4])),
        sw.Layout.from_sizes([0, length - 1, *[0] * (ranks - 3), 1]),
        sw.Layout.striped(length, ranks),
        sw.Layout.concat(sw.Layout.replicated(2, ranks), sw.Layout.zigzag(length - 2, ranks)),
    ]


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_gives_the_outputs_states_and_gradients_of_one_process(kind, ranks):
    cp = sw.ContextParallel()
    for layout in layouts(17, ranks):
        check(cp, layout, kind, states=2, output_final_state=True)
    check(cp, sw.Layout.zigzag(13, ranks), kind, batch=1)
    check(cp, sw.Layout.zigzag(2, ranks), kind, output_final_state=True)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["delta", "mamba2"])
def test_packed_documents_have_states_of_their_own(kind, ranks):
    cp = sw.ContextParallel()
    # Documents that span ranks, end where a rank does, share a run, and are empty.
    for boundaries in [0, 1, 2, 14, 16, 18], [0, 6, 12, 18], [0, 0, 1, 1, 3, 6, 6, 7, 18, 18]:
        packed = {"batch": 1, "cu_seqlens": torch.tensor(boundaries, dtype=torch.int32)}
        for layout in layouts(18, ranks)[:3]:
            check(cp, layout, kind, states=len(boundaries) - 1, output_final_state=True, **packed)
        check(cp, layout, kind, **packed)


def test_boundaries_changed_in_place_are_read_again():
    cp, cu_seqlens = sw.ContextParallel(), torch.tensor([0, 2, 6])
    for cu_seqlens[1] in (2, 4):
        tokens, _ = inputs("delta", 6, batch=1)
        out, _ = sharded(cp, sw.Layout.contiguous(6, 1), tokens, {}, cu_seqlens=cu_seqlens)
        torch.testing.assert_close(out, delta_rule(*tokens, cu_seqlens=cu_seqlens)[0])


def test_without_ranks_it_is_the_kernel():
    tokens, _ = inputs("delta", 5)
    torch.testing.assert_close(sw.scan(delta_rule, *tokens, scale=2), delta_rule(*tokens, scale=2))


def test_a_layout_without_ranks_is_refused():
    with pytest.raises(ValueError, match="needs cp="):
        sw.scan(delta_rule, *inputs("delta", 5)[0], layout=sw.Layout.zigzag(10, 2))


@pytest.mark.ranks(3)
def test_a_context_supplies_the_ranks_and_the_layout(ranks):
    def run(cp, layout, tokens, _):
        shards = [cp.shard(each, layout) for each in tokens]
        with sw.context_parallel(cp, layout):
            out, _ = sw.scan(delta_rule, *shards)
        return [cp.unshard(out, layout)]

    check(sw.ContextParallel(), sw.Layout.zigzag(11, ranks), "delta", run=run)


@pytest.mark.parametrize("ranks_", [2, 3, 5, 8, 13])
def test_no_balanced_layout_has_more_runs_than_the_bound(ranks_):
    for _ in range(10):
        lengths = torch.randint(1, 400, (4,)).tolist()
        layout = sw.Layout.balanced(sum(lengths), ranks_, sw.Causal() & sw.Documents(lengths))
        assert max(map(len, layout.placement().sharded)) <= most_runs(layout.spec, ranks_)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, ranks):
    def run(cp, layout, tokens, wholes):
        def block(*tokens):
            return sharded(cp, layout, tokens, wholes)[0].sin()

        return [checkpoint(block, *tokens, use_reentrant=reentrant).asin()]

    for layout in sw.Layout.zigzag(11, ranks), sw.Layout.from_sizes([2, 0, 1]):
        check(sw.ContextParallel(), layout, "delta", run=run)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["delta", "mamba2"])
def test_traffic_is_a_few_states_whatever_the_length(kind, ranks):
    cp, sent = sw.ContextParallel(), []
    for length in 8, 80:
        with cp.record() as record:
            check(cp, sw.Layout.zigzag(length, ranks), kind)
        scans = [each for each in record.transfers if each.operation.startswith("scan")]
        sent.append(sum(each.sent for each in scans))
        assert len(scans) == 4  # two rounds each way
    state, transition = 2 * 4 * 3 * 5 * 8, 2 * 4 * (9 if kind == "delta" else 1) * 8
    assert sent[0] == sent[1] <= 2 * 2 * (2 * state + transition)  # two runs, each way


@pytest.mark.ranks(3)
def test_bfloat16_errs_no_more_than_twice_one_process(ranks):
    def kernel(*tokens, initial_state=None, output_final_state=False):
        out, state = delta_rule(*(t.float() for t in tokens), initial_state, output_final_state)
        return out.bfloat16(), state

    cp, layout = sw.ContextParallel(), sw.Layout.zigzag(48, ranks)
    tokens, _ = inputs("delta", 48, dtype=torch.bfloat16)
    exact = delta_rule(*(each.double() for each in tokens))[0]
    out, _ = sw.scan(kernel, *(cp.shard(each, layout) for each in tokens), cp=cp, layout=layout)
    assert out.dtype == torch.bfloat16
    assert (cp.unshard(out, layout) - exact).norm() <= 2 * (kernel(*tokens)[0] - exact).norm()


@pytest.mark.ranks(3)
def test_backward_runs_the_kernel_under_the_autocast_of_forward(ranks):
    seen = []

    def kernel(*tokens, **keywords):
        seen.append(torch.is_autocast_enabled("cpu"))
        return delta_rule(*tokens, **keywords)

    cp, layout = sw.ContextParallel(), sw.Layout.contiguous(6, ranks)
    tokens = [cp.shard(each, layout) for each in inputs("delta", 6, dtype=torch.float32)[0]]
    with torch.autocast("cpu"):
        out, _ = sw.scan(kernel, *tokens, cp=cp, layout=layout)
    out.sum().backward()
    assert seen == [True, True]


@pytest.mark.ranks(3)
def test_a_fault_on_one_rank_raises_on_all_and_leaves_them_usable(ranks):
    cp, layout = sw.ContextParallel(), sw.Layout.zigzag(9, ranks)
    whole, _ = inputs("delta", 9, batch=1)
    tokens = [cp.shard(each, layout) for each in whole]
    weight = torch.ones((), requires_grad=True)

    def transposed(*tokens, **keywords):
        out, state = delta_rule(*tokens, **keywords)
        return out, state.mT

    def closure(query, *rest, **keywords):
        return delta_rule(query * weight, *rest, **keywords)

    faults = [
        ("gives rank 1 3", delta_rule, whole, {}),
        ("must all begin with", delta_rule, [*tokens[:4], whole[4]], {}),
        ("dimensions", delta_rule, [tokens[0][0], *tokens[1:]], {}),
        ("expected a tensor, got float", delta_rule, [*tokens, 0.5], {}),
        ("beta is a tensor", delta_rule, tokens[:4], {"beta": tokens[4]}),
        ("needs layout=", delta_rule, tokens, {"layout": None}),
        ("'scale': 2", delta_rule, tokens, {"scale": 2}),
        ("requires_grad", delta_rule, [each.detach() for each in tokens], {}),
        ("initial_state must be", delta_rule, tokens, {"initial_state": torch.zeros(1, 4, 5, 3)}),
        ("log_decay must be", delta_rule, tokens, {"log_decay": tokens[0]}),
        ("rise from 0", delta_rule, tokens, {"cu_seqlens": torch.tensor([0, 3])}),
        ("final state must have shape", transposed, tokens, {}),
        ("pass it in parameters=", closure, tokens, {}),
    ]
    for message, kernel, arguments, keywords in faults:
        if cp.rank != 1:
            kernel, arguments, keywords = delta_rule, tokens, {}
        with pytest.raises(sw.RankMismatchError, match=message):
            sw.scan(kernel, *arguments, **{"cp": cp, "layout": layout, **keywords})
    check(cp, layout, "delta")


@pytest.mark.ranks(3)
def test_a_kernels_own_error_keeps_its_type_and_reaches_the_peers(ranks):
    def kernel(*tokens, **keywords):
        if cp.rank == 2:
            raise torch.OutOfMemoryError("no room")
        return delta_rule(*tokens, **keywords)

    cp, layout = sw.ContextParallel(), sw.Layout.contiguous(6, ranks)
    tokens = [cp.shard(each, layout) for each in inputs("delta", 6)[0]]
    with pytest.raises(torch.OutOfMemoryError if cp.rank == 2 else ValueError, match="no room"):
        sw.scan(kernel, *tokens, cp=cp, layout=layout)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("kind", "backend"),
    [pytest.param("delta", "inductor", marks=pytest.mark.slow), ("mamba2", "aot_eager")],
)
def test_one_graph_serves_every_length_and_packing(kind, backend, ranks):
    torch.compiler.reset()
    cp = sw.ContextParallel()

    def block(cp, _, tokens, wholes, **keywords):
        return sharded(cp, sw.Layout.zigzag(tokens[0].size(1), 3), tokens, wholes, **keywords)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in (19, "default"), (26, "fail_on_recompile"):
        packed = {"batch": 1, "cu_seqlens": torch.tensor([0, *range(1, length, 3), length])}
        with torch.compiler.set_stance(stance):
            layout = sw.Layout.zigzag(length, ranks)
            check(cp, layout, kind, run=compiled, output_final_state=True, **packed)


def test_a_graph_tells_kernels_apart_that_share_their_code():
    def scaled(scale):
        return lambda *tokens, **keywords: delta_rule(*tokens, **keywords, scale=scale)

    torch.compiler.reset()
    cp, layout, (tokens, _) = sw.ContextParallel(), sw.Layout.contiguous(5, 1), inputs("delta", 5)
    compiled = torch.compile(
        lambda kernel, **options: sw.scan(kernel, *tokens, cp=cp, layout=layout, **options)[0],
        fullgraph=True,
        dynamic=True,
        backend="eager",
    )
    for scale in 2.0, 3.0:
        expected = delta_rule(*tokens, scale=scale)[0]
        torch.testing.assert_close(compiled(scaled(scale)), expected)
        torch.testing.assert_close(compiled(delta_rule, scale=scale), expected)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_trading_tokens_for_channels_and_back(backend, ranks):
    torch.compiler.reset()
    cp = sw.ContextParallel()

    def running_sums(layout, *wholes):
        shards, channels = [cp.shard(each, layout, dim=2) for each in wholes], [7, 2]
        traded = trade(shards, channels, cp._handle, cp.rank, layout, to_channels=True)
        sums = [each.cumsum(2) for each in traded]
        shards = trade(sums, channels, cp._handle, cp.rank, layout, to_channels=False)
        return [cp.unshard(each, layout, dim=2) for each in shards]

    run = torch.compile(running_sums, fullgraph=True) if backend else running_sums
    for layout in layouts(11, ranks)[1 : 2 if backend else 5]:
        wholes = [torch.randn(2, channels, 11, requires_grad=True) for channels in (7, 2)]
        expected = with_gradients([each.cumsum(2) for each in wholes], wholes)
        found = with_gradients(run(layout, *wholes), wholes, average=True)
        torch.testing.assert_close(found, expected)
