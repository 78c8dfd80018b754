"""Hooks that give a module's forward its own scope, also when a checkpoint replays it."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import nn

from seqweave import _torch, hooks, scope
from seqweave.models.manual import sdpa_interception
from seqweave.scope import Scope

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Entry(NamedTuple):
    """What to restore when a forward ends."""

    token: str
    scope: Scope
    started: bool | None
    saved: Any
    outer: _Entry | None


_innermost = scope.PerThread(None)


class Frame:
    """Subclasses fill in the steps: `enter` before the forward, `leave` and `exit` after it."""

    def __init__(self, path: str) -> None:
        self._path, self._pattern = path, scope.without_indices(path)
        self._token = f"{type(self).__name__} {self._pattern}"

    @property
    def layer(self) -> str:
        """The path. Compiled, it has no indices, so that repeated blocks can share a graph."""
        return self._pattern if torch.compiler.is_dynamo_compiling() else self._path

    def attach(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        """The frame goes inside the hooks that the module has already."""
        hooks.before(module, self._push, undo)
        hooks.after(module, self._pop, undo, always=True)
        hooks.after(module, self._leave, undo)

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        """The scope of the forward, and something to save for the later steps."""
        raise NotImplementedError

    def arguments(self, arguments: CallArguments, saved: Any) -> CallArguments | None:
        """The forward's arguments, if they change."""
        return None

    def leave(self, module: nn.Module, output: Any, saved: Any) -> Any:
        return output

    def exit(self, module: nn.Module, saved: Any) -> None:
        """Runs even if the forward raised."""

    @_torch.compiler.never_compiled
    def _push(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inside, saved = self.enter(module, (args, kwargs))
        intercepts = inside.router is not None or inside.backend != "auto"
        started = sdpa_interception.start() if intercepts else None
        cell = _innermost.cell
        entry = _Entry(self._token, scope.state.scope, started, saved, cell.value)
        scope.assign(cell, "value", entry)
        scope.state.switch(inside)
        return self.arguments((args, kwargs), saved)

    @_torch.compiler.never_compiled
    def _leave(self, module: nn.Module, args: object, output: Any) -> Any:
        return self.leave(module, output, _innermost.cell.value.saved)

    @_torch.compiler.never_compiled
    def _pop(self, module: nn.Module, args: object, output: object) -> None:
        entry = _innermost.cell.value
        if entry is not None and entry.token == self._token:  # or an earlier hook raised
            self.exit(module, entry.saved)
            scope.assign(_innermost.cell, "value", entry.outer)
            scope.state.switch(entry.scope)
            sdpa_interception.stop(entry.started)


def may_attend(model: nn.Module) -> dict[str, nn.Module]:
    """The model and those of its modules whose own forward could call attention, by path."""
    found: dict[nn.Module, str] = {model: ""}
    for path, module in hooks.modules_of(model).items():
        stock = type(module).forward.__module__.startswith("torch.nn.")
        if not stock or isinstance(module, nn.MultiheadAttention):
            found.setdefault(module, path)
    return {path: module for module, path in found.items()}
