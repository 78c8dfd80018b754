"""A `Trainer` whose weights are split by transformers' tensor parallelism, or by ZeRO."""

import contextlib
import os
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import PartialState

from tests.models.trainers.parts import language_model, outcome
from tests.models.trainers.runs import assert_same_run, each_split
from tests.models.trainers.test_trainer import build
from tests.usage import no_gathers


def with_tensor_ranks(enable, folder):
    model = language_model()
    if dist.get_world_size() == 4:
        model.save_pretrained(folder / "model")
        dist.barrier()
        config = transformers.distributed.DistributedConfig(tp_size=2, fsdp_size=2)
        model = type(model).from_pretrained(folder / "model", distributed_config=config)
    # On CPUs accelerate refuses a mesh, which it would not use for such a model.
    with mock.patch.object(accelerate.ParallelismConfig, "_validate_accelerator"):
        trainer = build(folder, model, gradient_accumulation_steps=2)
    enable(trainer)
    with no_gathers():
        trainer.train()
    return outcome(trainer)


def test_tensor_parallelism(pool):
    pool.stop()  # DTensor's caches would give it the groups of an earlier test's equal mesh
    assert_same_run(pool, 1, with_tensor_ranks)


@contextlib.contextmanager
def deepspeed_on_cpus():
    """On CPUs accelerate falls back to DDP, though DeepSpeed runs there."""
    import deepspeed

    build = PartialState.__init__

    def with_deepspeed(state, *args, **kwargs):
        build(state, cpu=True)
        state.distributed_type = accelerate.DistributedType.DEEPSPEED

    with (
        mock.patch.dict(os.environ),
        mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None),
        mock.patch.object(PartialState, "__init__", with_deepspeed),
    ):
        deepspeed.init_distributed("gloo")
        yield


def with_zero(enable, folder, stage):
    options = {"gradient_accumulation_steps": 2, "optim": "adamw_torch", "adam_epsilon": 0.1}
    if dist.get_world_size() < 4:
        (trainer := build(folder, **options)).train()
        return _summary(trainer, trainer.model.state_dict())
    automatic = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = dict.fromkeys([*automatic, "gradient_clipping"], "auto")
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10**5}
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0}
    with deepspeed_on_cpus():
        from deepspeed import zero

        trainer = build(folder, deepspeed=config, use_cpu=False, **options)
        enable(trainer)
        with no_gathers():
            trainer.train()
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        with zero.GatheredParameters(list(trainer.model.parameters()), enabled=stage == 3):
            weights = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    return _summary(trainer, weights)


def _summary(trainer, weights):
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return {"losses": torch.tensor(losses), "weights": weights}


@pytest.mark.slow
@each_split
@pytest.mark.parametrize("stage", [2, 3])
def test_zero(pool, replicas, stage):
    pytest.importorskip("deepspeed")
    assert_same_run(pool, replicas, with_zero, stage=stage)
    pool.stop()  # DeepSpeed keeps its groups and its patches
