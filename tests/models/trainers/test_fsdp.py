"""Trainers under FSDP2, whose shards span all ranks while the batches follow the groups."""

import contextlib
from unittest import mock

import accelerate
import pytest
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp import FSDPModule

from tests.models.trainers import test_trainer, test_trl
from tests.models.trainers.runs import assert_same_run, each_split

SCRIPTS = {
    "resume": test_trainer.interrupt_and_resume,
    "sft": test_trl.sft,
    "dpo": test_trl.dpo,
    "grpo": test_trl.online,
}


@contextlib.contextmanager
def fsdp_on_cpus():
    """On CPUs accelerate falls back to DDP, though its FSDP2 code and `fully_shard` run there."""
    build = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        build(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = accelerate.DistributedType.FSDP
            PartialState().distributed_type = accelerate.DistributedType.FSDP

    with mock.patch.object(AcceleratorState, "__init__", with_fsdp):
        yield


def under_fsdp(enable, folder, name, **options):
    if dist.get_world_size() == 1:
        return _without_files(SCRIPTS[name](enable, folder, **options))
    trainers = []

    def watch(trainer):
        trainers.append(trainer)
        enable(trainer)

    with fsdp_on_cpus():
        seen = SCRIPTS[name](watch, folder, fsdp=True, **options)
    assert all(isinstance(each.model, FSDPModule) for each in trainers)
    return _without_files(seen)


def _without_files(seen):
    return {key: value for key, value in seen.items() if key != "files"}


@pytest.mark.slow
@each_split
def test_saving_and_resuming(pool, replicas):
    options = {"optim": "adamw_torch", "adam_epsilon": 0.1}
    assert_same_run(pool, replicas, under_fsdp, name="resume", **options)


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_trl(pool, name):
    assert_same_run(pool, 2, under_fsdp, name=name, activation_checkpointing=True)
