import copy
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from tests.models.models import PLAN, Block, Stack, assert_twins, tensors_in, tokens, twins
from tests.reference import EXACT, summed
from tests.zoo import denoisers
from tests.zoo.denoisers import CLOSE


def plain(reentrant):
    return Stack(reentrant=reentrant), {"x": tokens(11), "context": tokens(3)}, PLAN, EXACT


def wan(reentrant):
    model, call = denoisers.wan()
    model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=reentrant))
    return model, call, None, CLOSE


def loss_of(model, call):
    return tensors_in(model(**call))[0].square().mean()


def with_ddp(model):
    return DistributedDataParallel(model)


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("build", [plain, wan])
@pytest.mark.parametrize("wrap", [with_ddp, with_fsdp])
def test_gradients_on_a_data_and_context_mesh(build, wrap):
    for replicas, reentrant in [(1, False), (2, True)]:
        mesh = init_device_mesh("cpu", (replicas, 4 // replicas), mesh_dim_names=("data", "cp"))
        model, call, plan, close = build(reentrant)
        alone, cp = copy.deepcopy(model), sw.ContextParallel(mesh=mesh["cp"])
        if reentrant:  # either order works
            sw.enable_parallelism(wrapped := wrap(model), cp, plan=plan)
        else:
            sw.enable_parallelism(model, cp, plan=plan)
            wrapped = wrap(model)

        replica = mesh["data"].get_local_rank()
        own = {name: each.chunk(replicas)[replica] for name, each in call.items()}
        with cp.record() as record:
            loss, expected = loss_of(wrapped, own), loss_of(alone, call)
            loss.backward(), expected.backward()
        assert any(each.operation == "backward" for each in record.transfers)
        assert_close(summed(loss.detach()) / 4, expected, **close)
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            found = ours.grad.full_tensor() if wrap is with_fsdp else ours.grad
            assert_close(found, theirs.grad, atol=close["atol"] / 100, rtol=close["rtol"])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("build", [plain, wan])
def test_autocast_errs_no_more_than_on_one_device(build):
    model, call, plan, _ = build(False)
    call = {name: each.float() for name, each in call.items()}
    model, alone = twins(model.float(), plan=plan)

    def gradients(model, autocast):
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = loss_of(model, call)
        loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    exact = gradients(alone, False)
    ours, theirs = ((gradients(each, True) - exact).norm() for each in (model, alone))
    assert 0 < ours < 2 * theirs


@pytest.mark.ranks(3)
@pytest.mark.parametrize("enable_first", [False, True])
def test_checkpoint_wrappers_do_not_change_the_plans_paths(enable_first):
    model = Stack()
    alone = copy.deepcopy(model)
    steps = [
        partial(sw.enable_parallelism, plan=PLAN),
        partial(
            checkpoint_wrapper.apply_activation_checkpointing,
            check_fn=lambda module: isinstance(module, Block),
        ),
    ]
    for step in steps if enable_first else reversed(steps):
        step(model)
    assert_twins(model, alone, tokens(11))


@pytest.mark.ranks(3)
def test_twenty_steps_follow_the_one_process_loss_curve():
    model, alone = twins(Stack(), plan=PLAN)
    x, target = tokens(11), torch.randn(2, 11, 5).double()
    curves = []
    for each in (DistributedDataParallel(model), alone):
        optimizer, curve = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9), []
        for _ in range(20):
            loss = (each(x, x[:, :3]) - target).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
    assert_close(*curves, **EXACT)
    assert curves[0][-1] < curves[0][0] / 2
