import copy
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import seqweave as sw
from tests.models.models import (
    PLAN,
    OwnAttention,
    SdpaAttention,
    Stack,
    assert_twins,
    tokens,
    twins,
)
from tests.sharded import test_route
from tests.sharded.test_sparse_models import model_of
from tests.usage import no_gathers
from tests.zoo import denoisers
from tests.zoo.denoisers import CLOSE
from tests.zoo.gpt import GPT

ULYSSES = sw.ContextParallelConfig(ulysses_degree=2)  # by default, each rank would take a sample


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "reentrant", "lengths"),
    [(SdpaAttention, False, [20, 31]), (OwnAttention, True, [31])],
)
def test_a_planned_model_compiles_whole(kind, reentrant, lengths):
    model = Stack(kind, reentrant=reentrant)
    del model.blocks[1]
    model, alone = twins(model, plan=PLAN)
    model = compiled(model)
    for length in lengths:  # a second one makes the lengths symbolic
        assert_twins(model, alone, tokens(length), tokens(3))
    with pytest.raises(sw.RankMismatchError, match="argument x"):
        model(tokens(31) + torch.distributed.get_rank(), tokens(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("build", "checkpointed"),
    [(denoisers.wan, True), pytest.param(denoisers.flux, False, marks=pytest.mark.slow)],
)
def test_diffusers_models_compile_whole(build, checkpointed):
    model, call = build()
    for blocks in (each for each in model.children() if isinstance(each, torch.nn.ModuleList)):
        del blocks[2 if checkpointed else 1 :]
    model, alone = twins(model)
    if checkpointed:
        model.enable_gradient_checkpointing()
    assert_twins(compiled(model), alone, **call, close=CLOSE)


@pytest.mark.ranks(2)
def test_repeated_blocks_share_their_graphs():
    torch.compiler.reset()
    model, call = denoisers.wan(num_layers=4)
    model, alone = twins(model)
    model.enable_gradient_checkpointing()
    counter = CompileCounterWithBackend("aot_eager")
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    assert_twins(model, alone, **call, close=CLOSE)
    assert counter.frame_count == 1


def by_position(x):
    """With a tuple, a Python method and a random function, which the tracer could overlook."""
    steps = torch.arange(x.shape[1])[:, None].cos() / x.size(1)
    return torch.cat(x.split(8, -1)[::-1], -1) + steps + 0 * torch.rand_like(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("whole", [False, True])
def test_ten_lengths_take_at_most_one_more_graph(whole):
    torch.compiler.reset()
    model = test_route.after(by_position)
    del model.blocks[1]
    model, alone = twins(model)
    counter = CompileCounterWithBackend("aot_eager")
    (model if whole else model.blocks[0]).compile(fullgraph=True, backend=counter)
    for length in (9, 10, 7, 12, 20, 21, 33, 64, 15, 18):  # rank 0 holds 5 of the first two
        x = test_route.tokens(length)
        assert_close(model(x), alone(x))
    assert counter.frame_count <= 2 + 1  # one process has a static graph and a dynamic one


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("whole", [False, True])
@torch.no_grad()
def test_ten_resolutions_of_wan_take_at_most_one_more_graph(whole):
    model, call = denoisers.wan(num_layers=1)
    sizes = [(2, 7), (3, 7), (3, 4), (5, 5), (4, 6), (6, 4), (7, 3), (8, 8), (9, 5), (2, 11)]
    videos = [torch.randn(2, 4, 3, 2 * height, 2 * width) for height, width in sizes]
    outputs, graphs = [], []
    for each in twins(model):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("eager")
        (each if whole else each.blocks[0]).compile(fullgraph=True, backend=counter)
        outputs.append([each(**call | {"hidden_states": video}).sample for video in videos])
        graphs.append(counter.frame_count)
    assert_close(*outputs, **CLOSE)
    assert graphs[0] <= graphs[1] + 1, graphs


@pytest.mark.ranks(2)
def test_enabling_neither_clears_nor_reuses_the_graphs_of_another_model():
    torch.compiler.reset()
    other, x, cp = test_route.Net(), test_route.tokens(), sw.ContextParallel(ULYSSES)
    del other.blocks[1]
    model, counter = copy.deepcopy(other), CompileCounterWithBackend("eager")
    for each in (other, model):
        each.compile(fullgraph=True, backend=counter)
        each(x)
    sw.enable_parallelism(model, cp)
    sw.set_attention_backend(model, "math")  # whose function mode the tracer meets too
    expected = other(x)
    assert counter.frame_count == 1
    with cp.record() as record:
        assert_close(model(x), expected)
    assert {each.backend for each in record.kernel_calls} == {"math"}


class Reversed(torch.autograd.Function):
    """Token-wise in forward, but not in backward."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(1)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_compiled_function_has_one_devices_backward():
    for function in (test_route.Doubled, Reversed):
        model, alone = one_block(lambda x, f=function: f.apply(x) + x)
        assert_twins(compiled(model), alone, test_route.tokens(), close=CLOSE)


def one_block(function):
    model = test_route.after(function)
    del model.blocks[1]
    return twins(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("function", [test_route.write_through_view, test_route.write_under_view])
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_graph_propagates_writes_between_a_shard_and_its_gathered_view(function):
    model, alone = one_block(function)
    assert_twins(compiled(model), alone, test_route.tokens(), close=CLOSE)


@pytest.mark.ranks(2)
def test_writes_that_no_one_reads_through_the_other_view_compile():
    def function(x):
        first = x[:, 0].sin().detach()
        x.mul_(2)
        return x + (x * 3)[:, 1].add_(first)[:, None]

    model, alone = one_block(function)
    with torch.no_grad():
        assert_close(compiled(model)(x := test_route.tokens()), alone(x))


COPIES_AND_VIEWS = [
    lambda x: x[:, :-1].contiguous(),
    lambda x: x.split(2, 1)[0].chunk(1, -1)[0].unsqueeze(0).contiguous(),
    lambda x: x[:, :-1].reshape(-1, 4),
    lambda x: x[:1, :-1].contiguous(),
    lambda x: x[:, :-1].reshape(2, -1, 4),
    lambda x: x.contiguous().flatten(0, 1),
    lambda x: x.mT.contiguous(),
    lambda x: x[:, 1:] if x[:, :-1].is_contiguous() else x[:, :-1],
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [3, 9])  # at 3, a rank has one token
@torch.no_grad()
def test_a_graph_copies_a_shard_where_one_process_copies_the_whole(length):
    def function(x):
        for part in COPIES_AND_VIEWS:
            part(x).add_(1)
        dense = x[:, :-1] * 2
        dense.contiguous().add_(1)
        return torch.cat([dense, x[:, -1:]], 1)

    model, alone = one_block(function)
    assert_close(compiled(model)(x := test_route.tokens(length)), alone(x))


@pytest.mark.ranks(2)
def test_a_graph_break_between_sharded_tensors():
    def breaking(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x / x.size(1)

    torch.compiler.reset()
    model, alone = twins(test_route.after(breaking))
    assert_twins(torch.compile(model, backend="eager"), alone, test_route.tokens(), close=CLOSE)


@pytest.mark.ranks(2)
def test_graph_breaks_keep_the_scope():
    class Breaking(SdpaAttention):
        def attend(self, *tensors):
            torch._dynamo.graph_break()
            return super().attend(*tensors)

    torch.compiler.reset()
    model, alone = twins(Stack(Breaking, reentrant=False), plan=PLAN)
    assert_twins(torch.compile(model, backend="aot_eager"), alone, tokens(20))
    assert sw.scope.state.scope == sw.scope.Scope() and not torch._C._len_torch_function_stack()


@pytest.mark.ranks(2)
def test_a_refusal_in_a_whole_graph_is_still_a_value_error():
    class Still(SdpaAttention):
        def attend(self, query, key, value, mask):
            return value

    model, _ = twins(Still(causal=False).double(), sharded_inputs=True)
    with pytest.raises(ValueError, match="all of Still ran without seqweave"):
        compiled(model)(tokens(5), tokens(5))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("build", [denoisers.flux, denoisers.qwen_image])
@torch.no_grad()
def test_dynamic_shapes_keep_attention_sharded(build):
    torch.compiler.reset()
    (model, call), cp = build(), sw.ContextParallel(ULYSSES)
    model, alone = twins(model, cp)
    model.compile_repeated_blocks(fullgraph=True, dynamic=True, backend="aot_eager")
    with cp.record() as record, warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave gathers")
        assert_close(model(**call).sample, alone(**call).sample, **CLOSE)
    assert any(each.operation == "forward" for each in record.transfers)


@pytest.mark.ranks(2)
def test_a_tensor_is_unpacked_by_assignment():
    def function(x):
        query, key, value = torch.stack([x, x.sin(), x.cos()])
        return query * key + value

    model, alone = one_block(function)
    assert_twins(compiled(model), alone, test_route.tokens(), close=CLOSE)


@pytest.mark.ranks(2)
def test_a_length_that_the_backend_fixes_between_its_traces():
    torch.compiler.reset()
    (model, alone), ids = twins(GPT(layers=1), sw.ContextParallel()), torch.arange(4)[None]
    model.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(model(ids), alone(ids))


def by_rows(x):
    rows = x.reshape(-1, 4).softmax(1)
    torch._dynamo.graph_break()  # so the rows leave one graph, and enter another with x
    return rows.view(len(x), -1, 8).flip(2).cumsum(2).view(x.shape)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["balanced", "striped"])
def test_a_graph_cuts_the_tokens_of_any_layout_into_rows(kind):
    layout = getattr(sw.Layout, kind)(23, 3, sw.Causal() if kind == "balanced" else 2)
    model, alone = twins(model_of(by_rows), layout=layout)
    torch.compiler.reset()
    model.blocks[1].compile(backend="aot_eager")
    with no_gathers():
        assert_twins(model, alone, torch.randn(2, 23, 16), close=CLOSE)
