"""Defaults that a `with` block or an enclosing module gives to the attention calls inside it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from seqweave.backends.registry import check_name
from seqweave.planning.layouts import Layout
from seqweave.runtime.context import ContextParallel


class Scope(NamedTuple):
    cp: ContextParallel | None = None
    layout: Layout | None = None
    kv_layout: Layout | None = None
    backend: str = "auto"
    layer: str = ""  # a module's path, which the ranks compare and errors name


class _State(threading.local):  # torch.compile can trace this, and not a ContextVar
    def __init__(self) -> None:
        self.scope = Scope()


state = _State()


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    outer, state.scope = state.scope, scope
    try:
        yield
    finally:
        state.scope = outer


@contextlib.contextmanager
def attention_backend(name: str) -> Iterator[None]:
    """Use this backend for the calls inside that name none."""
    check_name(name)
    with entered(state.scope._replace(backend=name)):
        yield
