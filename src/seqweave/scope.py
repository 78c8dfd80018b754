"""Defaults that a `with` block or an enclosing module gives to the attention calls inside it."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.backends.registry import check_name
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.markers import marker


class Scope(NamedTuple):
    cp: ContextParallel | None = None
    layout: Layout | None = None
    kv_layout: Layout | None = None
    backend: str = "auto"
    layer: str = ""  # a module's path, which the ranks compare and errors name
    router: Router | None = None
    checkpoint: object = None  # the one that was open when the router was entered
    stream: int = 0  # ranks that each attend alone, with one seed, drop other weights by this

    @property
    def where(self) -> str:
        return f" in layer {self.layer}" if self.layer else ""


class Router(Protocol):
    """Hears of each attention call in a model, and says how its tensors are sharded."""

    def route(
        self,
        around: Scope,
        query: Tensor,
        key: Tensor,
        cp: ContextParallel | None,
        layout: Layout | None,
        ordered: bool,
    ) -> Scope:
        """The defaults for a call with these arguments, `ordered` if it counts or places keys."""


class _Cell:
    def __init__(self, value: Any) -> None:
        self.value = value


class PerThread(threading.local):
    """A value for each thread, as `.cell.value`.

    torch.compile cannot trace a ContextVar, and loses what it assigns to a threading.local itself.
    """

    def __init__(self, value: Any) -> None:
        self.cell = _Cell(value)


# Compiled code reads a scope whose layer has no indices, so that repeated blocks share a graph.
_current, _compiled = PerThread(Scope()), PerThread(Scope())


class _State:
    @property
    def scope(self) -> Scope:
        return (_compiled if torch.compiler.is_dynamo_compiling() else _current).cell.value

    def switch(self, scope: Scope) -> None:
        """Not a setter, which torch 2.11 would refuse inside a compiled checkpoint."""
        if torch.compiler.is_dynamo_compiling():
            assign(_compiled.cell, "value", scope)
            assign(_current.cell, "value", scope)
            switch_in_graph(scope.backend, scope.layer)
        else:
            _current.cell.value = scope
            _compiled.cell.value = Scope(*scope[:4], without_indices(scope.layer), *scope[5:])


@marker(lambda backend, layer: None)
def switch_in_graph(backend: str, layer: str) -> None:
    """The graph pass runs long after the tracer has left a scope, and enters it again here."""
    if not torch.compiler.is_dynamo_compiling():
        state.switch(state.scope._replace(backend=backend, layer=layer))


@functools.lru_cache(maxsize=4096)
def without_indices(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


state = _State()


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    outer = state.scope
    state.switch(scope)
    try:
        yield
    finally:
        state.switch(outer)


@contextlib.contextmanager
def attention_backend(name: str) -> Iterator[None]:
    """Use a backend for the calls inside that name none.

    Args:
        name: The backend's name, or "auto".

    Raises:
        ValueError: No backend has that name.
    """
    check_name(name)
    with entered(state.scope._replace(backend=name)):
        yield


@_torch.compiler.never_compiled
def assign(target: object, name: str, value: object) -> None:
    """`setattr` as a `forward_only` effect."""
    if torch.compiler.is_dynamo_compiling():
        _torch.compiler.unchecked_side_effect(_assign, target, name, value)
    else:
        setattr(target, name, value)


def forward_only(effect: Callable[..., None], *arguments: Any) -> None:
    """Run a side effect that backward need not repeat. A compiled checkpoint refuses any other."""
    if torch.compiler.is_compiling():
        _torch.compiler.unchecked_side_effect(effect, *arguments)
    else:
        effect(*arguments)


def _assign(target: object, name: str, value: object) -> None:
    setattr(target, name, value)
