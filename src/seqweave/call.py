"""What belongs to one call of a model. A checkpoint keeps it, and its replay gets it back."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from seqweave import scope

# Asked in backward: whether a wrapper will average the gradient that is being computed.
Averager = Callable[[], bool]

# To declare code that has no name of its own. A warning puts the running module's class in.
DECLARE_MODULE = "seqweave.token_wise({module})"


class Gathering(NamedTuple):
    """Why the whole sequence was gathered. For opaque code, `declaration` would avoid it."""

    operation: str
    declaration: str = ""

    def warning(self, layer: str, module: str) -> str:
        where = f" in {layer}" if layer else ""
        text = f"seqweave gathers the whole sequence for {self.operation}{where}, so the ranks"
        advice = f"; if it treats each token alone, write {self.declaration.format(module=module)}"
        return f"{text} repeat that work{advice if self.declaration else ''}"


def _warn_of_opaque_code(gathering: Gathering) -> None:
    if gathering.declaration:
        warnings.warn(gathering.warning("", "its module"), stacklevel=1)


class Call(NamedTuple):
    on_gather: Callable[[Gathering], None] = _warn_of_opaque_code
    averaged: Mapping[int, Averager] = {}  # by their ids, the parameters that DDP averages
    is_parallel: bool = False  # False between calls
    hints: Any = None  # an integration's
    model: nn.Module | None = None
    held: list[Any] | None = None  # in a graph: each trace must find the same tensors alive
    is_causal: bool = False  # as earlier calls have shown, or as a graph's nodes do
    on_causal: Callable[[], None] | None = None
    splits_samples: bool = False  # whether a rank may get whole samples


current = scope.PerThread(Call())


@contextlib.contextmanager
def entered(call: Call) -> Iterator[None]:
    outer, current.cell.value = current.cell.value, call
    try:
        yield
    finally:
        current.cell.value = outer


def report_gather(operation: str, declaration: str = "") -> None:
    current.cell.value.on_gather(Gathering(operation, declaration))


def note_causal() -> None:
    """So that the model's later calls get a layout that balances causal attention."""
    if on_causal := current.cell.value.on_causal:
        on_causal()
