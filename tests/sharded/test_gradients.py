"""Every gradient that a caller or a model can see is one device's, with no wrapper to average."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import seqweave as sw
from tests.models.models import PLAN, Stack, assert_same_gradients, tokens, twins
from tests.reference import EXACT
from tests.sharded import test_route
from tests.sharded.parity import check, whole_gradient
from tests.sharded.test_route import Net, after
from tests.zoo import denoisers

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore:seqweave gathers")]
routes = pytest.mark.parametrize("plan", [None, PLAN], ids=["automatic", "plan"])


def unwrapped(model):
    return model


@routes
def test_a_plain_training_loop_follows_one_process(plan):
    x, target, curves = tokens(11), torch.randn(2, 11, 5).double(), []
    for model in twins(Stack(), plan=plan):
        optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for _ in range(8):
            optimizer.zero_grad()
            for row in range(2):  # accumulated
                loss = (model(x[row:], x[row:, :3]) - target[row:]).square().mean()
                (loss / 2).backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
    assert_close(*curves, **EXACT)
    assert curves[0][-1] < curves[0][0]


@routes
@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_wrapper_over_the_data_dimension_alone(wrapper, plan):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context"))
    model, alone = twins(Stack(), sw.ContextParallel(mesh=mesh["context"]), plan=plan)
    if wrapper == "ddp":
        model = DistributedDataParallel(model, process_group=mesh["data"].get_group())
    for module in (*model.blocks, model) if wrapper == "fsdp" else ():
        fully_shard(module, mesh=mesh["data"])
    x = tokens(11)
    own = x.chunk(2)[mesh["data"].get_local_rank()]
    model(own, own[:, :3]).square().mean().backward()
    alone(x, x[:, :3]).square().mean().backward()
    assert_close(*[list(map(whole_gradient, each.parameters())) for each in (model, alone)])


@routes
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_wrapper_over_the_context_ranks_is_left_the_parameters(wrapper, plan):
    cp, model = sw.ContextParallel(), Stack()
    for block in model.blocks:
        del block.cross  # whose whole keys' gradients are summed
    sw.enable_parallelism(model, cp, plan=plan)
    model = DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model)
    with cp.record() as record:
        model(tokens(11)).sum().backward()
    operations = {each.operation for each in record.transfers}
    assert "backward" in operations and "all-reduce" not in operations


@routes
@pytest.mark.parametrize("wrap", [DistributedDataParallel, unwrapped])
def test_autograd_grad_by_inputs_and_parameters(plan, wrap):
    (model, alone), x, text = twins(Stack(), plan=plan), tokens(11), tokens(3)
    given, found = [x.requires_grad_(), text.requires_grad_()], []
    for each in (wrap(model), alone):
        found.append(torch.autograd.grad(each(*given).square().sum(), [*given, *each.parameters()]))
    assert_close(*found, **EXACT)


@routes
def test_a_compiled_model_has_one_devices_gradients_of_its_inputs(plan):
    torch.compiler.reset()
    del (model := Stack()).blocks[1]
    (model, alone), x, found = twins(model, plan=plan), tokens(11).requires_grad_(), []
    for each in (torch.compile(model, fullgraph=True, backend="aot_eager"), alone):
        each(x, x[:, :3]).square().sum().backward()
        found.append(x.grad)
        x.grad = None
    assert_close(*found, **EXACT)
    assert_same_gradients(model, alone)


def test_guidance_through_an_autoencoder():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    latents = torch.randn(1, 4, 7, 5, requires_grad=True)
    losses = [each.decode(latents).sample.square().sum() for each in twins(model)]
    assert_close(*[torch.autograd.grad(each, latents) for each in losses], **denoisers.CLOSE)


def test_autograd_grad_inside_a_forward():
    def forces(x):
        (gradient,) = torch.autograd.grad(x.sin().mean(1).square().sum(), x, retain_graph=True)
        return x + gradient

    check(after(forces), test_route.tokens(), share=None)


def clamped(x):
    x.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1) / gradient.norm())
    return x


def test_hooks_see_one_devices_gradient():
    check(after(clamped), test_route.tokens(), share=None)
    check(Net(call=lambda block, x: block(clamped(x))), test_route.tokens(), share=None)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, unwrapped])
def test_a_parameters_hook_sees_one_devices_gradient_also_on_one_rank_alone(wrap):
    (model, alone), x, seen = twins(Stack()), tokens(11), []
    for each in (model, alone):
        if dist.get_rank() == 1:
            each.blocks[0].mlp.weight.register_hook(seen.append)
        (wrap(each) if each is model else each)(x, x[:, :3]).sum().backward()
    assert_same_gradients(model, alone)
    assert_close(seen[:1], seen[1:], **EXACT)


def test_retain_grad():
    def keep(x):
        kept.append(x)
        x.retain_grad()
        return x

    kept, x = [], test_route.tokens()
    for each in twins(after(keep)):
        each(x).square().sum().backward()
    assert_close(kept[0].grad.sum(0).cumsum(0), kept[2].grad.sum(0).cumsum(0))


@routes
def test_second_derivatives_are_refused_and_leave_the_context_working(plan):
    (model, alone), x = twins(Stack(), plan=plan), tokens(11).requires_grad_()
    with pytest.raises(ValueError, match="no second derivatives"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match=r"torch.func cannot"):
        torch.func.grad(lambda x: model(x).sum())(x)
    assert_close(model(x), alone(x), **EXACT)


def test_a_plan_averages_a_weight_that_only_some_ranks_use():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(16, 16).double() for _ in range(2))

        def forward(self, x):
            out, late = torch.zeros_like(x), x[..., 0] > 50
            for expert, rows in zip(self.experts, (~late, late), strict=True):
                if rows.any():
                    out[rows] = expert(x[rows])
            return out

    model, x = Stack(), tokens(12)
    model.embed, x[:, 8:, 0] = Routed(), 100
    plan = {**PLAN, "blocks.0": {"mask": sw.Split(1)}, "embed": {"x": sw.Split(1)}}
    model, alone = twins(model, plan=plan)
    for each in (model, alone):
        each(x).square().sum().backward()
    assert_same_gradients(model, alone, {"atol": 1e-8, "rtol": 1e-8})


def test_the_gradient_of_a_broadcast_input_is_one_devices():
    model, alone = twins(Stack(), broadcast_inputs=True)
    x = tokens(11).requires_grad_()
    own = copy.deepcopy(x.detach() + dist.get_rank()).requires_grad_()
    model(own).square().sum().backward()
    alone(x).square().sum().backward()
    assert_close(own.grad, x.grad, **EXACT)


@routes
def test_backwards_that_ddp_does_not_average(plan):
    (model, alone), x = twins(Stack(), plan=plan), tokens(11)
    model.blocks[0].mlp.requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    model.requires_grad_(True)  # too late for DDP
    for each in (wrapped, alone):
        for output in [each(x, x[:, :3]), each(2 * x, x[:, :3])]:
            output.square().sum().backward()
    assert_same_gradients(model, alone)


@routes
def test_tensors_that_a_model_uses_and_does_not_hold(plan):
    x, found = tokens(11), []
    for model in twins(Stack(), plan=plan):
        own = {name: each.detach().requires_grad_() for name, each in model.named_parameters()}
        torch.func.functional_call(model, own, (x, x[:, :3])).square().sum().backward()
        scale = torch.ones(16).double().requires_grad_()
        model.blocks[1].register_forward_hook(lambda *given, s=scale: given[-1] * s.exp())
        model(x).square().sum().backward()
        found.append([each.grad for each in (scale, *own.values())])
    assert_close(*found, **EXACT)


def test_hooks_on_parameters_and_before_a_plans_split():
    (model, alone), x = twins(Stack(), plan=PLAN), tokens(11)
    for each in (model, alone):
        for parameter in each.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        each.embed.register_forward_hook(lambda *given: clamped(given[-1]))
        each(x, x[:, :3]).square().sum().backward()
    assert_same_gradients(model, alone)
