"""Let all ranks draw the first rank's random numbers."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Generator, Tensor

from seqweave import _torch
from seqweave.comm.cp_group import CPGroup
from seqweave.context import ContextParallel
from seqweave.encoding import freeze, integers, target_of
from seqweave.ops.effects import mark_communicating

OwnStates = list[tuple[Generator, Tensor]]


def digests(cp: ContextParallel, values: Iterable[Any] = ()) -> Tensor:
    """Of the host's generators and of the device's, for a step's opening handshake to carry."""
    if torch.compiler.is_dynamo_compiling():
        return _digests_op(cp._handle)
    return integers(_states([each for each in values if isinstance(each, Generator)])[3])


def adopt_first(
    cp: ContextParallel, values: Iterable[Any] = (), seen: Tensor | None = None
) -> OwnStates:
    """Give the default generators, and any among `values`, the states that the first rank's have.

    Where they agree, as they usually do, this is one handshake, or none if every rank's `digests`
    have been `seen`. Returns what `give_back` takes.
    """
    if torch.compiler.is_dynamo_compiling():
        if cp.check:
            _adopt_op(cp._handle, seen)
        return []
    return _adopt(cp._cp_group, [each for each in values if isinstance(each, Generator)], seen)


@_torch.compiler.never_compiled
def give_back(own: OwnStates) -> None:
    for generator, state in own:
        generator.set_state(state)


def default_states() -> OwnStates:
    return [(each, each.get_state()) for each in (torch.default_generator, *_of_accelerator())]


def _states(given: list[Generator]) -> tuple[Any, list[list[Tensor]], list[bytes], list[int]]:
    groups = [torch.default_generator, *given], _of_accelerator()
    states = [[each.get_state() for each in group] for group in groups]
    contents = [b"".join([freeze(each).content for each in group]) for group in states]
    return groups, states, contents, [zlib.crc32(each) // 2 + 1 if each else 0 for each in contents]


def _adopt(cp_group: CPGroup, given: list[Generator], heard: Tensor | None) -> OwnStates:
    channel = cp_group.transport.channel
    if channel is None:
        return []
    groups, states, contents, ours = _states(given)
    fields = {"operation": "a model's random state"}
    theirs = cp_group.agree(fields, None, ours) if heard is None else heard.tolist()
    own: OwnStates = []
    for index, seen in enumerate(zip(*theirs, strict=True)):
        if 0 in seen or (cp_group.check and len(set(seen)) == 1):  # no device, or nothing to do
            continue
        first = bytearray(channel.all_gather("sharing the random state", contents[index])[0])
        if first != contents[index]:
            parts = torch.frombuffer(first, dtype=torch.uint8).split(
                [len(s) for s in states[index]]
            )
            own += zip(groups[index], states[index], strict=True)
            give_back(
                [(each, part.clone()) for each, part in zip(groups[index], parts, strict=True)]
            )
    return own


def _of_accelerator() -> list[Generator]:
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    generators = getattr(module, "default_generators", ())  # empty until the device is in use
    return [generators[module.current_device()]] if module and generators else []


@torch.library.custom_op(
    "seqweave::adopt_generator", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _adopt_op(handle: Tensor, seen: Tensor | None) -> None:
    """A graph cannot give the states back at the right moment, so the ranks keep them."""
    _adopt(target_of(handle), [], seen)


@torch.library.custom_op(
    "seqweave::generator_digests", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _digests_op(handle: Tensor) -> Tensor:
    return integers(_states([])[3])


_adopt_op.register_fake(lambda *_: None)
mark_communicating(_adopt_op)
_digests_op.register_fake(lambda handle: handle.new_empty(2))
mark_communicating(_digests_op)
