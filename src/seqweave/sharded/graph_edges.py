"""Aliases across a graph's edge. A link that is made inside a graph cannot outlast it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from seqweave import _torch
from seqweave.sharded import aliases
from seqweave.sharded.lazy import Lazy
from seqweave.sharded.tensor import Sharded, Wrapper, to_local

_REFUSAL = (
    "a view of a sharded tensor had to be gathered, so it is a copy, and it passes the edge of a "
    "compiled graph where one of the two is changed in place; clone() the view"
)


class _Severed(aliases.Link):
    """It cannot carry a write, so it refuses one."""

    def pull(self) -> None:
        source = self.source()
        if source is not None and aliases.has_changed(self.source_stamp, source):
            raise ValueError(_REFUSAL)

    def push(self) -> None:
        if self.source() is not None:
            raise ValueError(_REFUSAL)


class Effects(NamedTuple):
    written: list[int]  # inputs
    copies: list[tuple[int, int]]  # an output, and a value with its source, counting inputs first

    def apply(self, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
        """After a run of the graph."""
        for index in self.written:
            tensor = _data(inputs[index])
            others = [each for each in inputs if each is not inputs[index] and _has_memory(each)]
            if any(_are_copies(tensor, _data(each)) for each in others):
                raise ValueError(_REFUSAL)
            aliases.note_write(tensor)
            aliases.push(tensor)
        values = [*inputs, *outputs] if self.copies else ()
        for index, source in self.copies:
            aliases.link(_Severed(_data(values[source]), outputs[index], weak=True), outputs[index])
        return aliases.watched(outputs)


class Edges:
    """Watches a graph's inputs while the graph pass runs it."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = inputs
        self.stamps = {n: aliases.stamp(each) for n, each in enumerate(inputs) if _has_memory(each)}

    def effects(self, outputs: Sequence[Any]) -> Effects:
        if any(isinstance(each, Lazy) and each.contents.was_changed() for each in self.inputs):
            raise ValueError("a compiled block changes the attention mask in place; clone() it")
        written = [n for n, old in self.stamps.items() if aliases.has_changed(old, self.inputs[n])]
        values = [(n, each) for n, each in enumerate([*self.inputs, *outputs]) if _has_memory(each)]
        copies = [
            (index, source)
            for index, output in enumerate(outputs)
            if _has_memory(output) and aliases.links_of(output)
            for source, each in values
            if _are_copies(output, each)
        ]
        return Effects(written, copies)


def _has_memory(value: Any) -> bool:
    if isinstance(value, Wrapper):
        return isinstance(value, (Sharded, aliases.Gathered))
    return isinstance(value, Tensor) and not _torch.dispatch.has_own_dispatch(type(value))


def _data(tensor: Tensor) -> Tensor:
    return tensor.like() if isinstance(tensor, Wrapper) else tensor


def _are_copies(one: Tensor, other: Tensor) -> bool:
    """Whether they would share memory on one device, and do not here."""
    first, second = _origins(one), _origins(other)
    return first[0] is not second[0] and not {*map(id, first)}.isdisjoint(map(id, second))


def _origins(tensor: Tensor) -> list[Any]:
    """Its storage, and those from which that was copied."""
    sources = [each for link in aliases.links_of(tensor) if (each := link.source()) is not None]
    return [
        to_local(tensor).untyped_storage(),
        *[own for each in sources for own in _origins(each)],
    ]
