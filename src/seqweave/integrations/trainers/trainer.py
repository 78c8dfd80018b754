"""What a `Trainer` counts and saves for each process without asking its accelerator."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from seqweave.integrations.trainers import completions, refusals, world_calls
from seqweave.integrations.trainers.accelerator import GroupedAccelerator
from seqweave.integrations.trainers.overrides import StateView, inside, replaced, wrap
from seqweave.integrations.trainers.replicas import Replicas

_LOADERS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")
# Before each, a callback may have drawn a number on one rank alone.
_DRAWING = ("get_batch_samples", "training_step", "evaluation_loop", "prediction_step")
_FSDP_CHECKPOINTS = (
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "_load_from_checkpoint",
    "_load_best_model",
)


def install(
    trainer: Any,
    cp: Any,
    enable: Callable[..., None],
    disable: Callable[[Any], None],
    undo: ExitStack,
) -> None:
    accelerator = trainer.accelerator
    refusals.check_trainer(trainer)
    refusals.check_accelerator(accelerator, tensor_ranks := trainer.get_tp_size())
    replicas = Replicas(cp, accelerator.device, trainer.args.ddp_timeout, tensor_ranks)
    grouped = GroupedAccelerator(accelerator, replicas, enable, disable, undo)

    # The caller's arguments may serve another trainer. `process_index` decides who saves and
    # logs, so it stays the rank except where it picks data or a generator.
    args = copy.copy(trainer.args)
    args.distributed_state = StateView(args.distributed_state, num_processes=replicas.count)
    gather = partial(accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object)
    undo.enter_context(replaced(trainer, args=args, gather_function=gather, _eval_dataloaders={}))
    wrap(
        trainer,
        undo,
        **dict.fromkeys(_LOADERS, inside(partial(_as_replica, args, replicas))),
        **dict.fromkeys(_FSDP_CHECKPOINTS, inside(grouped.each_rank)),
        **dict.fromkeys(_DRAWING, partial(_drawing_alike, replicas)),
        _prepare_for_training=partial(_prepare_for_training, trainer),
        store_flos=partial(_store_flos, trainer, replicas),
        _save_rng_state=partial(_save_rng_state, args, replicas),
        _load_rng_state=partial(_load_rng_state, args, replicas),
        get_tp_size=lambda _: 1,  # those ranks are part of one replica now
        hyperparameter_search=refusals.refuse_search,
    )
    if hasattr(trainer, "get_resumed_dataloader"):  # or a dispatcher raises when it is resumed
        wrap(trainer, undo, get_resumed_dataloader=grouped.skip_first_batches)
    wrap(trainer.callback_handler, undo, call_event=inside(partial(_gathering, replicas)))
    if replicas.size > 1:
        world_calls.refuse(trainer, undo)
    if completions.are_sampled(trainer):
        completions.install(trainer, replicas, undo)
    others = getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())
    others = *others, *(getattr(trainer, "teacher_models", None) or {}).values()
    for model in (trainer.model, *others):
        if isinstance(model, nn.Module):
            grouped.shard(model)


def _drawing_alike(
    replicas: Replicas, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    replicas.share_generators()
    return method(*args, **kwargs)


def _gathering(replicas: Replicas) -> AbstractContextManager[None]:
    """TRL's callbacks import accelerate's gather by name, and that spans the world."""
    callbacks = sys.modules.get("trl.trainer.callbacks")
    return replaced(callbacks, gather_object=replicas.gather_object) if callbacks else nullcontext()


def _as_replica(args: Any, replicas: Replicas) -> AbstractContextManager[None]:
    view = StateView(args.distributed_state, process_index=replicas.index)
    return replaced(args, distributed_state=view)


def _prepare_for_training(
    trainer: Any, prepare: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`evaluate` marks a model as prepared, and a later `train` would then run it without DDP."""
    kinds = DistributedDataParallel, FSDPModule
    averages = any(isinstance(each, kinds) for each in trainer.model_wrapped.modules())
    if not averages and not trainer.is_deepspeed_enabled:
        vars(trainer.model).pop("_is_accelerate_prepared", None)
        trainer.model_wrapped = trainer.model
    return prepare(*args, **kwargs)


def _store_flos(trainer: Any, replicas: Replicas, store: Callable[[], None]) -> None:
    if not replicas.is_first:  # they are summed over the world
        trainer.current_flos *= 0  # in the type that the first rank sends
    store()


def _save_rng_state(
    args: Any, replicas: Replicas, save: Callable[[str], None], output_dir: str
) -> None:
    """One file for each replica, so a run may resume with context groups of another size."""
    if replicas.is_first:
        with _as_replica(args, replicas):
            save(output_dir)


def _load_rng_state(
    args: Any, replicas: Replicas, load: Callable[[str | None], None], checkpoint: str | None
) -> None:
    with _as_replica(args, replicas):
        load(checkpoint)
    replicas.share_generators()
