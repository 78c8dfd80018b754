"""Refuse a call for which the ranks' copies of a model differ, without reading it at every call.

Each call's opening handshake carries a digest of what has changed since the last. The weights are
compared at the first call, after a change outside training, and when the digests differ.
"""

from __future__ import annotations

import functools
import json
import math
import operator
import zlib
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqweave import _torch, optimizer_steps
from seqweave.comm.host_channel import HostChannel
from seqweave.errors import RankMismatchError
from seqweave.models.inventory import SWITCHES, Inventory, shown
from seqweave.ops.digests import noise
from seqweave.sharded.other_groups import MESH_ADVICE
from seqweave.sharded.tensor import Wrapper

COMPARE = 0  # the digest that asks for a comparison
_PLAIN = frozenset((Tensor, nn.Parameter))
_SAMPLED, _SAMPLE = 8, 256  # tensors of an optimizer's step, and elements of each
_ROW = 2**16 + 1  # elements, after which the signs repeat; odd, unlike the rows of a matrix
_CHUNK = 64 * _ROW  # elements that an accelerator converts to float32 at once
_ROUNDING = 1e-4  # of a tensor's norm


class Weights:
    """What one rank knows of its copy of a model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.sample: Tensor | None = None  # of the changed tensors, still on their device
        self._inventory: Inventory | None = None
        self._stamps: list[Any] = []
        self._settings: list[Any] = []
        self._changed: set[str] = set()  # settings that the caller has changed
        self._own: set[str] = set()  # attributes that a forward writes, such as a timer
        self._agreed = self._trained = False
        self._calls = self._identity = 0  # by which another model of its kind is told from it
        self._steps = optimizer_steps.count

    def generators(self) -> list[Any]:
        return self._inventory.generators.read() if self._inventory else []

    def has_gradient_hooks(self) -> bool:
        tensors = self._inventory.tensors.read() if self._inventory else self.model.parameters()
        return _torch.autograd.any_gradient_hooks(filter(_is_plain, tensors))

    def digest(self) -> int:
        """Of what has changed since the last call, apart from `sample`. This begins a call."""
        self.sample = None
        if not self._inventory or self._inventory.read_structure() != self._inventory.structure:
            self._inventory, self._agreed = Inventory(self.model), False
            self._settings, self._stamps = self._inventory.read_settings(), []
        settings = self._changed_settings()
        self._changed.update(settings)
        tensors = self._inventory.tensors.read()
        before, self._stamps = self._stamps, _stamps(tensors)
        changed = list(compress(range(len(before)), map(operator.ne, before, self._stamps)))
        if changed:  # an optimizer writes at every step, and offloading moves without writing
            written = [n for n in changed if before[n][1] != self._stamps[n][1]]
            self._agreed &= self._trained or self._inventory.saved.isdisjoint(written)
            self._trained = False
        if self._steps != optimizer_steps.count and before:
            trained = [
                n for n in self._inventory.saved if getattr(tensors[n], "requires_grad", False)
            ]
            self._steps, changed = optimizer_steps.count, sorted({*changed, *trained})
        self._trained |= torch.is_grad_enabled()
        if not self._agreed:
            return COMPARE
        if changed:
            self.sample = self._sample([tensors[n] for n in changed])
        return 1 + zlib.crc32(repr((self._identity, changed, settings)).encode())

    def end_call(self) -> None:
        if self._inventory:
            self._own.update(self._changed_settings())

    def _changed_settings(self) -> dict[str, Any]:
        assert self._inventory
        before, now = self._settings, self._inventory.read_settings()
        self._settings, count = now, len(self._inventory.settings.keys)
        if all(map(operator.is_, before[:count], now)) and before[count:] == now[count:]:
            return {}
        found = zip(
            self._inventory.setting_names(), map(shown, before), map(shown, now), strict=True
        )
        return {name: new for name, old, new in found if old != new and name not in self._own}

    def _sample(self, tensors: list[Any]) -> Tensor:
        """Other tensors at each call, so that all have their turn."""
        stride = math.ceil(len(tensors) / _SAMPLED)
        chosen = [
            each.data.flatten()
            for each in tensors[self._calls % stride :: stride]
            if _is_whole(each)
        ]
        parts = [each[:: max(len(each) // _SAMPLE, 1)].float() for each in chosen]
        return _joined(parts)

    def settle(self, channel: HostChannel, digests: list[int]) -> None:
        """Given every rank's digest, raise on all of them if their copies differ."""
        self._calls += 1
        if len(set(digests)) == 1 and digests[0] != COMPARE:
            return
        self._agreed, self._calls = False, 1  # one rank may have enabled the model anew
        texts = channel.all_gather_text("comparing a model's weights", json.dumps(self._summary()))
        first, *others = map(json.loads, texts) if len(set(texts)) > 1 else [None]
        for rank, other in enumerate(others, 1):
            if difference := _difference(first, other, rank):
                raise RankMismatchError(
                    f"the ranks' models differ: {difference}. Seed the ranks alike before building "
                    f"the model, and load the same weights and adapters on each. {MESH_ADVICE}"
                )
        self._agreed, self._identity = True, zlib.crc32(texts[0].encode())

    def _summary(self) -> dict[str, Any]:
        assert self._inventory
        tensors = dict(
            zip(self._inventory.tensors.names, self._inventory.tensors.read(), strict=True)
        )
        whole = {name: each.data for name, each in tensors.items() if _is_whole(each)}
        sums = _joined([_sums(each) for each in whole.values()]).view(-1, 3).tolist()
        names = self._inventory.setting_names()
        settings = dict(zip(names, map(shown, self._settings), strict=True))
        counted = [
            name
            for name in settings
            if name in self._inventory.floats or name in self._changed or name.endswith(SWITCHES)
        ]
        return {
            "parts": self._inventory.names,
            "tensors": dict(zip(whole, sums, strict=True)),
            "settings": {name: each for name, each in settings.items() if name not in self._own},
            "counted": counted,
        }


def _difference(first: Any, other: Any, rank: int) -> str | None:
    for name in sorted({*first["parts"]} ^ {*other["parts"]}):
        having, lacking = (0, rank) if name in first["parts"] else (rank, 0)
        return f"rank {having} has {name}, and rank {lacking} does not"
    for name, ours in first["tensors"].items():
        if theirs := other["tensors"].get(name):
            allowed = _ROUNDING * ours[0] + 1e-6 * abs(ours[1])
            pairs = zip(ours, theirs, strict=True)
            if repr(ours) != repr(theirs) and not all(abs(a - b) <= allowed for a, b in pairs):
                return f"{name} has other values on rank {rank} than on rank 0"
    for name in first["counted"] + other["counted"]:
        if name in first["settings"] and name in other["settings"]:
            ours, theirs = first["settings"][name], other["settings"][name]
            if ours != theirs and repr(ours) != repr(theirs):  # NaN is itself
                return f"{name} is {theirs} on rank {rank}, and {ours} on rank 0"
    return None


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN


def _stamps(tensors: list[Any]) -> list[tuple[int, int]]:
    """Each tensor's address and version. Inference tensors have no version."""
    version = _torch.dispatch.version
    return [
        (each.data_ptr(), 0 if each.is_inference() else version(each))
        if type(each) in _PLAIN and not each.is_sparse
        else (0, 0)
        for each in tensors
    ]


def _is_whole(tensor: Any) -> bool:
    """FSDP, ZeRO and tensor parallelism hold a part on each rank, and offloading holds none."""
    if (
        not isinstance(tensor, Tensor)
        or isinstance(tensor, Wrapper)
        or nn.parameter.is_lazy(tensor)
    ):
        return False
    parted = (*_torch.modules.FSDP_PART_FLAGS, "ds_id")
    if any(getattr(tensor, name, False) is not False for name in parted):
        return False
    if _torch.dispatch.has_own_dispatch(type(tensor)) and type(tensor.data) is not Tensor:
        return False
    data = tensor.data
    is_real = data.layout is torch.strided and not (data.is_complex() or data.is_quantized)
    return is_real and data.numel() > 0 and data.data_ptr() != 0


def _sums(tensor: Tensor) -> Tensor:
    """The norm, the sum, and a sum with random signs, which sees the order of the values.

    A random change moves both sums by about its own norm.
    """
    found, signs = [], _signs(tensor.device)
    for chunk in tensor.flatten().split(_ROW if tensor.is_cpu else _CHUNK):
        values = functional.pad(chunk.float(), (0, -len(chunk) % min(len(chunk), _ROW)))
        values = values.view(-1, min(len(chunk), _ROW))
        signed = (values * signs[: values.size(1)]).sum()
        found.append(torch.stack([values.norm(), values.sum(), signed]))
    each = torch.stack(found)
    return torch.cat([each[:, :1].norm(dim=0), each[:, 1:].sum(0)])


@functools.cache
def _signs(device: torch.device) -> Tensor:
    with torch.inference_mode(False), _torch.dispatch.without_dispatch_modes():
        return (noise(_ROW, device) >> 20 & 1) * 2.0 - 1


def _joined(vectors: list[Tensor]) -> Tensor:
    """On one device, so that reading them takes one wait."""
    if not vectors:
        return torch.zeros(0, device="cpu")
    device = next((each.device for each in vectors if not each.is_cpu), "cpu")
    return torch.cat([each.to(device, non_blocking=True) for each in vectors])
