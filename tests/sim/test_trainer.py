"""transformers' Trainer, which starts NCCL and DDP itself, against its run on one GPU."""

import os
import tempfile
from pathlib import Path

import torch

import seqweave as sw
from tests.models.trainers import parts
from tests.models.trainers.runs import assert_same
from tests.models.trainers.test_trainer import build
from tests.sim import events, scripts


def train():
    counts = []
    with tempfile.TemporaryDirectory() as folder:
        # DDP itself waits in its first ten steps, to time them.
        options = {"use_cpu": False, "dataloader_pin_memory": True, "max_steps": 12}
        options |= {"learning_rate": 0.005}
        trainer = build(folder, parts.language_model(num_hidden_layers=3), **options)
        if trainer.args.world_size > 1:
            sw.enable_parallelism(trainer)
        step = trainer.training_step

        def counted(*arguments):
            with events.recording() as seen:
                loss = step(*arguments)
            counts.append((len(seen.waits), len(seen.pageable_copies), repr(seen)))
            return loss

        trainer.training_step = counted
        trainer.train()
    rank, ranks = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    assert trainer.model.device == torch.device(f"cuda:{rank}")
    name = f"{rank} of {ranks}"
    torch.save((parts.outcome(trainer), counts[-1]), Path(os.environ["RESULTS"], name))


def test_a_trainer_matches_and_waits_at_most_once_more_in_a_step(tmp_path):
    scripts.run(train, ranks=1, RESULTS=str(tmp_path), CUDA_VISIBLE_DEVICES="0")
    scripts.run(train, ranks=2, RESULTS=str(tmp_path))
    (expected, theirs), *ranks = (
        torch.load(tmp_path / name, "cpu") for name in ("0 of 1", "0 of 2", "1 of 2")
    )
    for outcome, ours in ranks:
        assert_same(outcome, expected)
        assert ours[0] <= theirs[0] + 1 and ours[1] <= theirs[1], (theirs, ours)
