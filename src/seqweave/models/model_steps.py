"""Keep the ranks in step: an error in one rank's call of a model reaches its peers at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from seqweave import _torch, hooks, host_copies, scope
from seqweave.comm import steps
from seqweave.context import ContextParallel
from seqweave.errors import CommunicationError
from seqweave.integrations import trainers
from seqweave.models import devices

_open = scope.PerThread(())  # the contexts that have a step open
_OPENING = "a model's forward"
_ALONE = (
    "If this rank called the model by itself, as in validation on the main process alone: call "
    "seqweave.disable_parallelism(model) before that, and enable_parallelism again after it. "
    "One rank may do both by itself."
)


class Step:
    """Encloses a call of a model. Only the outermost counts, and a checkpoint's replay does not."""

    @_torch.compiler.never_compiled
    def __init__(self, cp: ContextParallel) -> None:
        self.cp, self.outer = cp, _open.cell.value
        is_eager = not torch.compiler.is_dynamo_compiling()
        if is_eager and cp.size > 1 and _torch.autograd.functorch_transforms_active():
            raise ValueError("torch.func cannot transform a parallel model; use autograd.grad")
        replay = is_eager and _torch.autograd.in_backward()
        self.opens = cp.size > 1 and not replay and not any(cp is each for each in self.outer)

    @_torch.compiler.never_compiled
    def __enter__(self) -> None:
        if self.opens:
            self.cp._open_forward()
            scope.assign(_open.cell, "value", (*self.outer, self.cp))
            host_copies.begin_call()

    @_torch.compiler.never_compiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.opens:
            return
        scope.assign(_open.cell, "value", self.outer)
        host_copies.end_call()
        if error is None:
            self.cp._close_forward()
        else:
            self.cp._fail_forward(error)
            trainers.advise(error)
            if isinstance(error, CommunicationError) and str(error).startswith(_OPENING):
                error.args = (f"{error}\n{_ALONE}",)


@contextlib.contextmanager
def request(contexts: Iterable[ContextParallel]) -> Iterator[None]:
    """Encloses several calls of models. An error between two of them reaches the peers too."""
    groups = {channel: cp for cp in contexts if (channel := cp._cp_group.peers)}
    for channel in groups:
        steps.begin_epoch(channel)
    for channel in groups:
        channel.requests += 1
    try:
        yield
    except BaseException as error:
        for cp in groups.values():
            cp._fail_forward(error)
        raise
    finally:
        for channel in groups:
            channel.requests -= 1


def keep_in_step(model: nn.Module, cp: ContextParallel, undo: ExitStack) -> None:
    """Make each call a step, with its hooks. A model that was compiled earlier skips the outer."""
    for name in ("forward", _torch.modules.MODULE_CALL):
        hooks.override(model, name, _in_step, cp, undo=undo)


@partial(_torch.compiler.never_compiled, callees=False)
def _in_step(
    model: nn.Module, method: Callable[..., Any], cp: ContextParallel, /, *args: Any, **kwargs: Any
) -> Any:
    with Step(cp):
        (args, kwargs), copies = devices.inputs_follow(model, (args, kwargs))
        output = method(*args, **kwargs)
        devices.write_back(copies)
        return output
