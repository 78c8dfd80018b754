"""Tensor parallelism beside context parallelism, on a mesh of 2 x 2."""

import copy
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
import transformers
from diffusers.hooks import tensor_parallel
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.testing import assert_close

import seqweave as sw
from tests import usage
from tests.models.transformers.models import (
    CLOSE,
    assert_same_gradients,
    padded,
    tiny,
    tokens,
    whole,
)
from tests.usage import no_gathers
from tests.zoo import denoisers
from tests.zoo.gpt import GPT

pytestmark = pytest.mark.ranks(4)


def meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "tensor"))
    return mesh, sw.ContextParallel(mesh=mesh["context"])


def split_llama(model, mesh):
    plan = {f"self_attn.{each}_proj": tp.ColwiseParallel() for each in "qkv"}
    plan |= {f"mlp.{each}_proj": tp.ColwiseParallel() for each in ("gate", "up")}
    plan |= {each: tp.RowwiseParallel() for each in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        tp.parallelize_module(layer, mesh, plan)
    tp.parallelize_module(model.lm_head, mesh, tp.ColwiseParallel(output_layouts=Replicate()))


def assert_same_step(model, alone, run):
    with no_gathers():
        losses = [run(each.train()) for each in (model, alone)]
        for loss in losses:
            loss.backward()
    assert_close(*losses, **CLOSE)
    assert_same_gradients(model, alone, whole)


@pytest.mark.parametrize("then", ["nothing", "fsdp", "checkpoints", "compile"])
def test_parallelize_module(then):
    (mesh, cp), alone = meshes(), tiny()
    split_llama(model := copy.deepcopy(alone), mesh["tensor"])
    sw.enable_parallelism(model, cp)
    if then == "fsdp":
        for each in (*model.model.layers, model):
            fully_shard(each, mesh=mesh["context"])
    if then == "checkpoints":
        model.activation_checkpointing_enable()
    for layer in model.model.layers if then == "compile" else ():
        layer.compile(backend="aot_eager", fullgraph=True)
    inputs = {key: each[:1] for key, each in padded().items()}
    assert_same_step(model, alone, lambda each: each(**inputs, use_cache=False).loss)


@pytest.mark.parametrize("local", [True, False])
def test_sequence_parallelism(local):
    (mesh, cp), alone, ids = meshes(), GPT(), tokens(28, 1)
    model, options = copy.deepcopy(alone), {"use_local_output": local}
    inward = {"input_layouts": Shard(1)}
    for block in model.blocks:
        plan = {
            "norm1": tp.SequenceParallel(),
            "norm2": tp.SequenceParallel(),
            "attention": tp.PrepareModuleInput(**inward, desired_input_layouts=Replicate()),
            **{f"attention.{each}": tp.ColwiseParallel(**options) for each in "qkv"},
            "attention.out": tp.RowwiseParallel(output_layouts=Shard(1), **options),
            "mlp.0": tp.ColwiseParallel(**inward, **options),
            "mlp.2": tp.RowwiseParallel(output_layouts=Shard(1), **options),
        }
        tp.parallelize_module(block, mesh["tensor"], plan)
    plan = {
        "drop": tp.PrepareModuleOutput(
            output_layouts=Replicate(), desired_output_layouts=Shard(1), **options
        ),
        "norm": tp.SequenceParallel(),
        "head": tp.ColwiseParallel(**inward, output_layouts=Replicate()),
    }
    tp.parallelize_module(model, mesh["tensor"], plan)
    sw.enable_parallelism(model, cp)
    for _ in range(2):
        assert_same_step(model, alone, lambda each: each(ids, ids)[1])


def loaded(kind, folder, **sizes):
    alone = tiny(kind)
    alone.save_pretrained(folder)
    dist.barrier()
    config = transformers.distributed.DistributedConfig(**sizes)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, distributed_config=config), alone


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_plans_of_transformers(kind, tmp_path):
    model, alone = loaded(kind, tmp_path, tp_size=2, fsdp_size=2)
    cp, ids = sw.ContextParallel(mesh=model._device_mesh["fsdp"]), tokens(64, 1)
    sw.enable_parallelism(model, cp)
    assert_same_step(model, alone, lambda each: each(ids, labels=ids).loss)
    with torch.no_grad(), no_gathers():
        assert_close(model.eval()(ids).logits, alone.eval()(ids).logits, **CLOSE)
    if kind == "llama":
        costs = [usage.flops(cp, lambda each=each: each(ids)) for each in (model, alone)]
        assert costs[0] <= 0.29 * costs[1]


@pytest.mark.parametrize("sizes", [{"fsdp_size": 4}, {"tp_size": 2, "fsdp_size": 2}])
def test_expert_parallelism(sizes, tmp_path):
    model, alone = loaded("qwen3_moe", tmp_path, ep_size=4, **sizes)
    sw.enable_parallelism(model, sw.ContextParallel(mesh=model._device_mesh["fsdp"]))
    ids = tokens(23, 1)
    with torch.no_grad():
        assert_close(model(ids).logits, alone(ids).logits, **CLOSE)
    for each in (model, alone):
        each.train()(ids, labels=ids).loss.backward()
    assert_same_gradients(model, alone, whole)


@pytest.mark.parametrize("gradients", [False, True])
def test_the_same_ranks_are_refused_with_the_mesh_to_write(gradients, tmp_path):
    model, _ = loaded("llama", tmp_path, tp_size=4)
    sw.enable_parallelism(model)
    with torch.set_grad_enabled(gradients), pytest.raises(ValueError, match="init_device_mesh"):
        model(tokens(23, 1))


@torch.no_grad()
def test_the_plan_of_diffusers():
    (mesh, cp), (alone, call) = meshes(), denoisers.flux()
    model = copy.deepcopy(alone)
    config = diffusers.TensorParallelConfig(tp_degree=2, mesh=mesh["tensor"])
    config.setup(dist.get_rank(), 4, torch.device("cpu"), mesh["tensor"])
    with mock.patch.object(tensor_parallel, "_SUPPORTED_TP_DEVICES", ["cpu"]):
        tensor_parallel.apply_tensor_parallel(model, config, model._tp_plan)
    sw.enable_parallelism(model, cp)
    with no_gathers():
        assert_close(model(**call).sample, alone(**call).sample, **denoisers.CLOSE)


def in_place(x, group):
    dist.all_reduce(x, group=group)
    return x


SUMS = {
    "in place": in_place,
    "functional": lambda x, group: funcol.all_reduce(x, "sum", group),
    "differentiable": lambda x, group: dist.nn.functional.all_reduce(x, group=group),
}


class HalfMLP(nn.Module):
    def __init__(self, mlp, group, total):
        super().__init__()
        self.up, self.down = mlp[0].weight.chunk(2), mlp[2].weight.chunk(2, 1)
        self.group, self.total = group, total

    def forward(self, x):
        own = self.group.rank()
        hidden = nn.functional.gelu(nn.functional.linear(x, self.up[own]))
        return self.total(nn.functional.linear(hidden, self.down[own]), self.group)


@pytest.mark.parametrize(
    ("kind", "compiled"), [*((each, False) for each in SUMS), ("in place", True)]
)
@torch.no_grad()
def test_an_all_reduce_by_hand(kind, compiled):
    (mesh, cp), alone, ids = meshes(), GPT(), tokens(29, 1)
    model = copy.deepcopy(alone)
    for block in model.blocks:
        block.mlp = HalfMLP(block.mlp, mesh["tensor"].get_group(), SUMS[kind])
    sw.enable_parallelism(model, cp)
    with no_gathers():
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        assert_close(run(ids)[0], alone(ids)[0], **CLOSE)


@torch.no_grad()
def test_a_sum_over_ranks_with_other_layouts_is_gathered():
    (mesh, cp), alone, ids = meshes(), GPT(), tokens(29, 1)
    model, group = copy.deepcopy(alone), mesh["tensor"].get_group()
    for block in model.blocks:
        block.mlp = HalfMLP(block.mlp, group, in_place)
    layout = (sw.Layout.zigzag, sw.Layout.contiguous)[group.rank()](29, 2)
    sw.enable_parallelism(model, cp, layout=layout)
    with pytest.warns(UserWarning, match="all_reduce"):
        assert_close(model(ids)[0], alone(ids)[0], **CLOSE)
