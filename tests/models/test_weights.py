"""Ranks whose copies of a model differ, in their weights, settings or generators."""

import contextlib
import random
import time
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, inject_adapter_in_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import seqweave as sw
from tests.models.models import PLAN, Stack, tokens, twins
from tests.sharded import test_route

pytestmark = pytest.mark.ranks(3)


def add_lora(model):
    torch.manual_seed(1)
    inject_adapter_in_model(LoraConfig(target_modules=["mlp"], init_lora_weights=False), model)


def load_other_values(model):
    model.load_state_dict({"head.bias": torch.ones(5)}, strict=False)


# Each change, and what the error names.
CHANGES = {
    "loaded": (load_other_values, "head.bias has other values on rank 1"),
    "assigned": (lambda m: setattr(m.norm.bias, "data", m.norm.bias.data + 1), "norm.bias"),
    "scaled": (lambda m: m.blocks[1].mlp.set_scale("default", 0.5), "mlp.scaling.default is 0.5"),
    "merged": (lambda m: m.blocks[1].mlp.merge(), "blocks.1.mlp.base_layer.weight"),
    "disabled": (lambda m: m.blocks[1].mlp.enable_adapters(False), "_disable_adapters is True"),
    "permuted": (lambda m: m.head.weight.copy_(m.head.weight.flip(0)), "head.weight has other"),
    "buffer": (lambda m: m.table.mul_(2), "table has other values"),
    "config": (lambda m: setattr(m.config, "scales", [1.0, 2.0]), r"config.scales is \[1.0, 2.0\]"),
    "swapped": (lambda m: setattr(m, "act", torch.nn.Tanh()), r"act \(ReLU\), and rank 1 does"),
    "switched": (lambda m: setattr(m.blocks[0].own, "causal", False), "causal is False on rank 1"),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_change_on_one_rank_is_refused_until_all_have_made_it(name):
    (change, message), x = CHANGES[name], tokens(11)
    add_lora(model := Stack())
    model.register_buffer("table", torch.ones(3), persistent=False)
    model.act, model.config = torch.nn.ReLU(), SimpleNamespace(scales=[1.0, 1.0])
    model, alone = twins(model)
    model(x)
    if dist.get_rank() == 1:
        change(model)
    for _ in range(2):
        with pytest.raises(sw.RankMismatchError, match=message):
            model(x)
    change(alone), dist.get_rank() == 1 or change(model)
    assert_close(model(x), alone(x))


@pytest.mark.parametrize("route", ["automatic", "plan", "compiled"])
@torch.no_grad()
def test_an_adapter_that_one_rank_loads_is_refused(route):
    torch.compiler.reset()
    sw.enable_parallelism(model := Stack(), plan=PLAN if route == "plan" else None)
    call = torch.compile(model, backend="eager") if route == "compiled" else model
    call(x := tokens(11))
    if dist.get_rank() == 2:
        add_lora(model)
    with pytest.raises(sw.RankMismatchError, match=r"rank 2 (has|does not)"):
        call(x)


def test_weights_that_were_seeded_apart_are_refused():
    x = tokens(11)
    torch.manual_seed(dist.get_rank())
    sw.enable_parallelism(model := Stack())
    with pytest.raises(sw.RankMismatchError, match=r"embed.weight has other values on rank 1"):
        model(x)


@pytest.mark.parametrize("fused", [False, True])
def test_optimizers_that_step_apart_are_refused(fused):
    sw.enable_parallelism(model := Stack())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + dist.get_rank()), fused=fused)
    model(x := tokens(11)).square().mean().backward()
    optimizer.step()
    with pytest.raises(sw.RankMismatchError, match="has other values"):
        model(x)


def test_a_large_input_that_a_fused_optimizer_changes_on_one_rank_is_refused():
    sw.enable_parallelism(model := Stack())
    model(x := tokens(200))
    if dist.get_rank() == 1:
        x.grad = torch.zeros_like(x)
        x.grad[0, 177, 3] = 1
        torch.optim.Adam([x], lr=1.0, fused=True).step()
    with pytest.raises(sw.RankMismatchError, match="argument x has other values on rank 1"):
        model(x)


@torch.no_grad()
def test_ranks_that_call_different_models_are_refused():
    cp, models, x = sw.ContextParallel(), (Stack(), Stack()), tokens(11)
    for each in models:
        sw.enable_parallelism(each, cp)
        each(x)
    with pytest.raises(sw.RankMismatchError, match="models differ"):
        models[dist.get_rank() % 2](x)


@torch.no_grad()
def test_a_mismatch_that_the_model_catches_is_raised_again():
    def attend(*heads):
        with contextlib.suppress(ValueError):
            return sw.attention(*heads, is_causal=dist.get_rank() in causal)
        return heads[0]

    sw.enable_parallelism(model := test_route.Net(lambda: test_route.Block(attend)))
    causal, x = [1], test_route.tokens()
    with pytest.raises(sw.RankMismatchError, match="the model caught this error"):
        model(x)
    causal = []
    assert model(x).shape == x.shape


@torch.no_grad()
def test_a_ranks_own_notes_are_no_difference():
    model, x = Stack(), tokens(11)
    model.rank, model.is_first, model.elapsed = dist.get_rank(), dist.get_rank() == 0, 0.0
    model.register_forward_hook(lambda *_: setattr(model, "elapsed", time.perf_counter()))
    sw.enable_parallelism(model)
    first = model(x)
    if dist.get_rank() == 0:
        model.head.bias.add_(0)
    assert_close(model(x), first)


@torch.no_grad()
def test_weights_that_have_not_changed_are_not_read():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            shapes.extend(each.numel() for each in args if torch.is_tensor(each))
            return op(*args, **kwargs or {})

    model, x = Stack(), tokens(11)
    model.unused = torch.nn.Parameter(torch.ones(1237))
    sw.enable_parallelism(model)
    for is_first in (True, False):
        shapes = []
        with Reads():
            model(x)
        assert (1237 in shapes) == is_first


class Drawing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own = numpy.random.default_rng(), random.Random(), torch.Generator()
        self.numpy = self.own[0]

    def seed(self, number):
        random.seed(number), numpy.random.seed(number)
        self.numpy.bit_generator.state = numpy.random.default_rng(number).bit_generator.state
        self.own[1].seed(number), self.own[2].manual_seed(number)

    def forward(self, x):
        own = self.numpy.random() + self.own[1].random() + torch.rand((), generator=self.own[2])
        return x * (random.random() + numpy.random.rand() + own)


def test_every_generator_inside_a_model_draws_the_first_ranks_numbers():
    model, alone = twins(test_route.after(Drawing()))
    x, rank = test_route.tokens(), dist.get_rank()
    alone.blocks[0].after.seed(0)
    expected = [alone(x), alone(x)]
    model.blocks[0].after.seed(rank)
    assert_close([model(x), model(x)], expected)
    assert rank == 0 or random.random() == random.Random(rank).random()


def test_a_graph_draws_the_first_ranks_number_from_python():
    torch.compiler.reset()
    model, alone = twins(test_route.after(lambda x: x * random.uniform(0, 1)))
    model, x = torch.compile(model, backend="eager", fullgraph=True), test_route.tokens()
    model(x)
    random.seed(0)
    expected = alone(x)
    random.seed(dist.get_rank())
    assert_close(model(x), expected)
