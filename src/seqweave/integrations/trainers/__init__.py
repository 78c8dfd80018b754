"""transformers' `Trainer`, TRL's trainers and accelerate's `Accelerator`.

They take each process for a data-parallel replica. Here a replica is a context group, so they are
shown a world of groups: its ranks read one batch, and count as one wherever processes are counted.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from seqweave.errors import RankMismatchError

__all__ = ["accepts", "advise", "install", "remove"]

GROUPED = "_seqweave_grouped"  # on a model that an enabled trainer or accelerator has sharded
_UNDO = "_seqweave_replicas"


def _is(target: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(target, getattr(sys.modules[module], name))


def _is_trainer(target: Any) -> bool:
    return _is(target, "transformers.trainer", "Trainer")


def _accelerator_of(target: Any) -> Any:
    return target.accelerator if _is_trainer(target) else target


def accepts(target: Any) -> bool:
    return _is_trainer(target) or _is(target, "accelerate.accelerator", "Accelerator")


def install(target: Any, cp: Any, enable: partial[None], disable: Callable[[Any], None]) -> None:
    """Divide the world into context groups. `enable` shards a model with the caller's options."""
    from seqweave.integrations.trainers import accelerator, trainer

    if _UNDO in vars(_accelerator_of(target)):
        raise ValueError(
            f"this {type(target).__name__} is parallel already; call disable_parallelism first"
        )
    if enable.keywords["sharded_inputs"]:
        raise ValueError("a data loader gives whole sequences, so sharded_inputs=True cannot apply")
    integration = trainer if _is_trainer(target) else accelerator
    if enable.keywords["plan"] is None:
        # A trainer's loss uses the outputs alike on all ranks, so the logits can stay sharded.
        sharded = integration is trainer or enable.keywords["sharded_outputs"]
        enable = partial(accelerator.shard_if_layered, enable, sharded_outputs=sharded)
    with ExitStack() as undo:
        try:
            integration.install(target, cp, enable, disable, undo)
        except AttributeError as error:
            raise ValueError(
                f"seqweave needs {error.name} of this {type(target).__name__}, which this version "
                "of transformers, TRL or accelerate lacks; see the README for those that are tested"
            ) from error
        vars(_accelerator_of(target))[_UNDO] = undo.pop_all()


def remove(target: Any) -> None:
    vars(_accelerator_of(target)).pop(_UNDO, ExitStack()).close()


def advise(error: BaseException) -> None:
    """Add the remedy to a mismatch between ranks that arose under a trainer or an accelerator."""
    if isinstance(error, RankMismatchError) and (remedy := _remedy()):
        error.args = (f"{error}\n{remedy}",)


def _remedy() -> str | None:
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    trainer = next(filter(_is_trainer, callers), None)
    marks = {name for each in callers if isinstance(each, nn.Module) for name in vars(each)}
    if GROUPED in marks or (trainer is not None and _UNDO in vars(trainer.accelerator)):
        return (
            "The ranks of a context group each read the batch, so the dataset, the collator and "
            "the loop must draw only from the global generators, seeded alike within the group."
        )
    if trainer is not None:
        return (
            f"{type(trainer).__name__} gives each rank its own batch. Enable the trainer instead "
            "of the model:\n  seqweave.enable_parallelism(trainer, config)"
        )
    if "_is_accelerate_prepared" in marks:
        return (
            "accelerate gives each rank its own batch. Enable the accelerator instead of the "
            "model, before prepare:\n  seqweave.enable_parallelism(accelerator, config)"
        )
    return None
