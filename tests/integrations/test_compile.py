import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import seqweave as sw
from tests.integrations import hosts
from tests.integrations.hosts import CLOSE
from tests.integrations.models import (
    PLAN,
    OwnAttention,
    SdpaAttention,
    Stack,
    assert_twins,
    tokens,
    twins,
)


def compiled(model, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("kind", "reentrant"), [(SdpaAttention, None), (SdpaAttention, False), (OwnAttention, True)]
)
def test_a_planned_model_compiles_whole(kind, reentrant):
    model, alone = twins(Stack(kind, reentrant=reentrant), plan=PLAN)
    model = compiled(model)
    for length in (20, 31):  # the second makes the lengths symbolic
        assert_twins(model, alone, tokens(length), tokens(3))
    with pytest.raises(sw.RankMismatchError, match="argument x"):
        model(tokens(31) + torch.distributed.get_rank(), tokens(3))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("build", "checkpointed"), [(hosts.wan, True), (hosts.flux, False)])
def test_diffusers_models_compile_whole(build, checkpointed):
    model, call = build()
    model, alone = twins(model)
    if checkpointed:
        model.enable_gradient_checkpointing()
    assert_twins(compiled(model), alone, **call, close=CLOSE)


@pytest.mark.ranks(3)
def test_repeated_blocks_share_their_graphs():
    torch.compiler.reset()
    model, call = hosts.wan(num_layers=10)
    model, alone = twins(model)
    model.enable_gradient_checkpointing()
    counter = CompileCounterWithBackend("aot_eager")
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    assert_twins(model, alone, **call, close=CLOSE)
    print(counter.frame_count)
    assert counter.frame_count <= 4


@pytest.mark.ranks(3)
def test_graph_breaks_keep_the_scope():
    class Breaking(SdpaAttention):
        def attend(self, *tensors):
            torch._dynamo.graph_break()
            return super().attend(*tensors)

    torch.compiler.reset()
    model, alone = twins(Stack(Breaking, reentrant=False), plan=PLAN)
    assert_twins(torch.compile(model, backend="aot_eager"), alone, tokens(20))
    assert sw.scope.state.scope == sw.scope.Scope() and not torch._C._len_torch_function_stack()
