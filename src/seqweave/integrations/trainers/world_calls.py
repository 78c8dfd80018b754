"""Refuse a `Trainer` subclass's collectives over the world, as it makes them.

Each would count a context group once for each of its ranks.
"""

from __future__ import annotations

import inspect
import traceback
from contextlib import ExitStack
from itertools import takewhile
from types import FrameType
from typing import Any

import torch.distributed as dist

from seqweave import _torch
from seqweave.integrations.trainers.overrides import replaced

_COUNTING = {"get_world_size", "all_reduce", "reduce", "gather", "gather_object", "all_gather"}
_COUNTING |= {"all_gather_object", "all_gather_into_tensor", "all_gather_single"}
_COLLECTIVES = "torch.distributed.", "accelerate.utils.operations."
_LIBRARIES = "torch.", "transformers.", "trl.", "accelerate.", "peft.", "seqweave.", "builtins."


def refuse(trainer: Any, undo: ExitStack) -> None:
    if all(f"{base.__module__}.".startswith(_LIBRARIES) for base in type(trainer).__mro__):
        return

    owner, name = _torch.distributed.start_of_every_collective()
    original = getattr(owner, name)

    def check(group: Any) -> Any:
        if group is None or group is dist.group.WORLD:
            _check_caller(trainer)
        return original(group)

    undo.enter_context(replaced(owner, **{name: check}))


def _check_caller(trainer: Any) -> None:
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][2:]
    inner = list(takewhile(lambda each: _is_in(each, _COLLECTIVES), frames))
    counting = [name for each in inner if (name := each.f_code.co_name) in _COUNTING]
    callers = takewhile(lambda each: not _is_in(each, _LIBRARIES), frames[len(inner) :])
    for frame in callers if counting else ():
        if frame.f_locals.get("self") is trainer:
            raise ValueError(
                f"{type(trainer).__name__}.{frame.f_code.co_name} calls {counting[-1]}, which "
                "counts ranks and not context groups; use self.accelerator's gather, "
                "gather_for_metrics, reduce or num_processes"
            )


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(packages)
