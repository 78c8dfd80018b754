"""Let all ranks draw the first rank's random numbers, from torch, Python or NumPy."""

from __future__ import annotations

import json
import pickle
import random
import sys
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from seqweave import _torch
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.host_channel import HostChannel
from seqweave.encoding import freeze

GROUPS = 5  # of generators, each with a digest
States = list[tuple[Any, bytes]]  # generators, each with a state

# The first rank's states, by group and digest. Python's is seldom seeded, and seldom changes.
_heard: weakref.WeakKeyDictionary[HostChannel, dict[int, tuple[int, list[bytes]]]]
_heard = weakref.WeakKeyDictionary()


def is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (numpy.Generator, numpy.RandomState) if numpy else ()
    return isinstance(value, (torch.Generator, *kinds)) or type(value) is random.Random


class Generators:
    """The states of the default generators, and of any among `values`, at one moment."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        numpy = sys.modules.get("numpy.random")
        groups = (
            [torch.default_generator],
            _of_accelerator(),
            [random],
            [numpy] if numpy else [],
            list(filter(is_generator, values)),
        )
        self.groups = [[(each, _state(each)) for each in group] for group in groups]
        # Zero for a group that this rank lacks.
        self.digests = [_digest(group) if group else 0 for group in self.groups]

    def restore(self) -> None:
        give_back([each for group in self.groups for each in group])

    def adopt_first(self, cp_group: CPGroup, seen: Sequence[Sequence[int]] = ()) -> States:
        """Take the first rank's states. `seen` has every rank's digests, if they have been sent.

        Returns what `give_back` takes.
        """
        if (channel := cp_group.transport.channel) is None:
            return []
        doing, heard, own = "sharing the random state", _heard.setdefault(channel, {}), []
        if not seen:
            cp_group.agree({"operation": "a model's random state"}, None, self.digests)
            seen = list(map(json.loads, channel.all_gather_text(doing, str(self.digests))))
        for index, digests in enumerate(zip(*seen, strict=True)):
            if 0 in digests or len(set(digests)) == 1:
                continue
            group = self.groups[index]
            if heard.get(index, (0,))[0] != digests[0]:
                first = channel.all_gather_text(doing, " ".join([each.hex() for _, each in group]))
                heard[index] = digests[0], list(map(bytes.fromhex, first[0].split()))
            if self.digests[index] != digests[0]:
                own += group
                give_back(list(zip([each for each, _ in group], heard[index][1], strict=True)))
        return own


@_torch.compiler.never_compiled
def give_back(states: States) -> None:
    for generator, state in states:
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif hasattr(type(generator), "bit_generator"):
            generator.bit_generator.state = pickle.loads(state)
        else:
            (getattr(generator, "setstate", None) or generator.set_state)(pickle.loads(state))


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return freeze(generator.get_state()).content
    if hasattr(type(generator), "bit_generator"):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps((getattr(generator, "getstate", None) or generator.get_state)())


def _digest(group: States) -> int:
    return 1 + zlib.crc32(b"".join([state for _, state in group]))


def _of_accelerator() -> list[torch.Generator]:
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    generators = getattr(module, "default_generators", ())  # empty until the device is in use
    return [generators[module.current_device()]] if module and generators else []
