"""TRL's trainers that sample completions: a context group samples and scores them together."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from accelerate.utils import set_seed
from torch import Tensor

from seqweave.integrations.trainers.overrides import inside, replaced, wrap
from seqweave.integrations.trainers.replicas import Replicas

_MODULES = [f"trl.trainer.{each}_trainer" for each in ("grpo", "rloo", "distillation")]


def _modules(trainer: Any) -> list[Any]:
    names = {base.__module__ for base in type(trainer).__mro__}
    return [sys.modules[name] for name in _MODULES if name in names]


def are_sampled(trainer: Any) -> bool:
    return bool(_modules(trainer))


def install(trainer: Any, replicas: Replicas, undo: ExitStack) -> None:
    """Redo what the config and the trainer derived from the number of ranks."""
    args, name = trainer.args, type(trainer).__name__
    for option in ("use_vllm", "use_transformers_continuous_batching"):
        if getattr(trainer, option, False):
            raise ValueError(
                f"{name} with {option}=True samples on each rank apart, but the ranks of a "
                f"context group must sample together; set {option}=False"
            )
    size = args.per_device_train_batch_size * replicas.count * args.gradient_accumulation_steps
    if hasattr(args, "generation_batch_size"):
        size = args.generation_batch_size = _generation_batch_size(trainer, replicas)
    rows: Any = partial(deque, maxlen=size)
    logs: dict[str, Any] = {
        key: defaultdict(rows) if isinstance(value, defaultdict) else rows()
        for key, value in trainer._logs.items()
    }
    undo.enter_context(replaced(trainer, _logs=logs))
    gathering = partial(_gathering, _modules(trainer)[0], replicas)
    wrap(trainer, undo, _prepare_inputs=inside(gathering))
    set_seed(args.seed + replicas.index)


def _generation_batch_size(trainer: Any, replicas: Replicas) -> int:
    args = trainer.args
    steps = args.steps_per_generation
    size = args.per_device_train_batch_size * replicas.count * steps
    if size % args.num_generations:
        raise ValueError(
            f"{replicas.count} context group(s) sample {size} completions at a time, which is not "
            f"a multiple of num_generations={args.num_generations}; raise steps_per_generation "
            f"(now {steps}) or per_device_train_batch_size"
        )
    generations = args.num_generations_eval or args.num_generations
    if args.eval_strategy != "no" and (args.eval_batch_size * replicas.count) % generations:
        raise ValueError(
            f"{replicas.count} context group(s) evaluate {args.eval_batch_size * replicas.count} "
            f"completions at a time, which is not a multiple of the {generations} generations of "
            "a prompt; raise per_device_eval_batch_size"
        )
    # The config derives each of the two from the other, and forgets which one it was given.
    if steps != args.gradient_accumulation_steps and size != args.generation_batch_size:
        warnings.warn(
            f"seqweave keeps steps_per_generation={steps}, so with {replicas.count} context "
            f"group(s) generation_batch_size is {size}, not {args.generation_batch_size}. To "
            "change it, set steps_per_generation",
            stacklevel=2,
        )
    return size


@contextmanager
def _gathering(module: Any, replicas: Replicas) -> Iterator[None]:
    """These trainers import accelerate's gathers by name, and those span the world."""

    def gather(rewards: Tensor) -> Tensor:
        # A judge or a timed test may score the same completion differently on each rank.
        return replicas.gather(replicas.first(rewards.cpu()).to(rewards.device))

    with replaced(module, gather=gather, gather_object=replicas.gather_object):
        yield
