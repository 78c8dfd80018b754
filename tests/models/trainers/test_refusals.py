"""Mistakes with trainers are refused on every rank, before a weight changes."""

import os
import random

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers

import seqweave as sw
from tests.models.trainers.parts import (
    collate,
    language_model,
    samples,
    settings,
    texts,
    tokenizer,
)
from tests.models.trainers.runs import launched
from tests.models.trainers.test_trainer import build


@pytest.mark.ranks(2)
def test_a_model_enabled_alone_gets_the_line_to_write(tmp_path):
    with launched():
        model = language_model()
        sw.enable_parallelism(model)
        trainer = build(tmp_path, model)
        with pytest.raises(sw.RankMismatchError, match=r"enable_parallelism\(trainer, config\)"):
            trainer.train()
        with pytest.raises(ValueError, match="parallel already"):
            sw.enable_parallelism(trainer)
        assert trainer.accelerator.num_processes == trainer.args.world_size == 2

        model = language_model()
        sw.enable_parallelism(model)
        model = accelerate.Accelerator(cpu=True).prepare(model)
        with pytest.raises(sw.RankMismatchError, match=r"parallelism\(accelerator, config\)"):
            model(**collate(samples(2, seed=dist.get_rank())))


@pytest.mark.ranks(2)
def test_data_that_differs_within_a_group(tmp_path):
    def collate_apart(rows):
        return collate(random.Random(dist.get_rank()).sample(samples(9), 2))

    with launched():
        trainer = build(tmp_path, collator=collate_apart)
        sw.enable_parallelism(trainer)
        with pytest.raises(sw.RankMismatchError, match="only from the global generators"):
            trainer.train()


@pytest.mark.ranks(4)
def test_sizes(tmp_path):
    with launched():
        trainer = build(tmp_path)
        for degree in (3, 8):
            with pytest.raises(ValueError, match=f"{degree}, which does not divide the 4"):
                sw.enable_parallelism(trainer, sw.ContextParallelConfig(ring_degree=degree))
        apart = sw.ContextParallelConfig(ring_degree=2 if dist.get_rank() else 3)
        with pytest.raises(sw.RankMismatchError, match=r"sizes: \(3, 2, 2, 2\)"):
            sw.enable_parallelism(trainer, apart)
        with pytest.raises(ValueError, match="got int"):
            sw.enable_parallelism(trainer, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["cp_size", "sp_size", "tp_size"])
def test_accelerates_own_parallelism(name):
    with launched():
        accelerator = accelerate.Accelerator(cpu=True)
        # On a CPU, accelerate's constructor would refuse the config itself.
        accelerator.state.parallelism_config = accelerate.ParallelismConfig(**{name: 2})
        with pytest.raises(ValueError, match=f"{name}=2"):
            sw.enable_parallelism(accelerator)


@pytest.mark.ranks(2)
def test_an_accelerator_in_the_wrong_state():
    with launched():
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(torch.utils.data.DataLoader(range(4)))
        with pytest.raises(ValueError, match=r"before accelerator\.prepare"):
            sw.enable_parallelism(accelerator)
        accelerator.state.distributed_type = accelerate.DistributedType.MEGATRON_LM
        with pytest.raises(ValueError, match="not been tested with MEGATRON_LM"):
            sw.enable_parallelism(accelerator)
    with launched():
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        with pytest.raises(ValueError, match="2 ranks are running, but accelerate sees one"):
            sw.enable_parallelism(accelerate.Accelerator(cpu=True))


def helper(tensor, total=dist.all_reduce):
    total(tensor)


class Summing(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        helper(loss.detach().clone())
        return loss


class Gathering(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.losses = self.accelerator.gather(loss.detach())
        return loss


@pytest.mark.ranks(2)
def test_trainers_that_were_not_tested(tmp_path):
    import trl

    class Student(trl.SFTTrainer):
        __module__ = "trl.experimental.student"
        __init__ = transformers.Trainer.__init__

    with launched():
        args = transformers.TrainingArguments(**settings(tmp_path, max_steps=1))
        parts = language_model(), args, collate, samples(2)
        with pytest.raises(ValueError, match=r"not been tested with .*\.Student"):
            sw.enable_parallelism(Student(*parts))
        sw.enable_parallelism(trainer := Summing(*parts))
        with pytest.raises(ValueError, match=r"Summing\.compute_loss calls get_world_size"):
            trainer.train()
        sw.disable_parallelism(trainer)
        trainer = Gathering(*parts)
        sw.enable_parallelism(trainer)
        trainer.train()
        assert trainer.losses.shape == (1,)
        with pytest.raises(ValueError, match="hyperparameter_search"):
            trainer.hyperparameter_search()


@pytest.mark.ranks(2)
def test_grpo_settings(tmp_path):
    import datasets
    import trl

    def grpo(**changes):
        return trl.GRPOTrainer(
            language_model(),
            lambda completions, **_: list(map(len, completions)),
            trl.GRPOConfig(**settings(tmp_path, **{"num_generations": 4} | changes)),
            train_dataset=datasets.Dataset.from_dict({"prompt": texts(4)}),
            processing_class=tokenizer(),
        )

    with launched():
        with pytest.raises(ValueError, match=r"sample 2 completions .* num_generations=4"):
            sw.enable_parallelism(grpo())
        with pytest.warns(UserWarning, match="generation_batch_size is 4, not 8"):
            sw.enable_parallelism(grpo(generation_batch_size=8))
        trainer = grpo(gradient_accumulation_steps=2)
        trainer.use_vllm = True
        with pytest.raises(ValueError, match="GRPOTrainer with use_vllm=True"):
            sw.enable_parallelism(trainer)


@pytest.mark.ranks(2)
def test_enabling_twice_and_disabling(tmp_path):
    with launched():
        trainer = build(tmp_path)
        args = trainer.args
        before = [dict(vars(each)) for each in (trainer, trainer.accelerator, trainer.model)]
        sw.enable_parallelism(trainer)
        assert (args.world_size, trainer.args.world_size) == (2, 1)
        with pytest.raises(ValueError, match="Trainer is parallel already"):
            sw.enable_parallelism(trainer)
        sw.disable_parallelism(trainer)
        assert [vars(each) for each in (trainer, trainer.accelerator, trainer.model)] == before
        assert trainer.train().global_step == 2
