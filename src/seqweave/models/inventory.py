"""Where a model keeps its tensors, settings and generators, so that each is quick to read."""

from __future__ import annotations

import argparse
import dataclasses
import numbers
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from seqweave import _torch, hooks
from seqweave.models.generators import is_generator

# PEFT's, and dropout's.
SWITCHES = "training", "_disable_adapters", "_active_adapter", "merged_adapters"
# `save_pretrained` notes these in a config, and only the main process calls it.
_SAVED = "architectures", "auto_map", "dtype", "transformers_version"
_SCALARS = numbers.Real, str, type(None)
_LONGEST = 64  # items of a list or a dict of settings


def shown(value: Any) -> Any:
    """As JSON can hold it."""
    if type(value) in (bool, int, str, type(None)):
        return value
    return float(value) if isinstance(value, numbers.Real) else type(value).__name__


class Slots:
    """Entries of dicts, which are read with no loop in Python."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.owners: list[dict[Any, Any]] = []
        self.keys: list[Any] = []

    def add(self, path: str, owner: dict[Any, Any], key: Any) -> str:
        self.names.append(f"{path}.{key}".lstrip("."))
        self.owners.append(owner)
        self.keys.append(key)
        return self.names[-1]

    def read(self) -> list[Any]:
        return list(map(dict.get, self.owners, self.keys))


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.parts, self.tensors, self.settings, self.lists = Slots(), Slots(), Slots(), Slots()
        self.generators = Slots()
        self.names: list[str] = []  # its modules and parameters
        self.saved: set[int] = set()  # the places of the parameters among the tensors
        self.floats: set[str] = set()  # the names of the settings that hold one
        self._containers: list[dict[Any, Any]] = []
        self._configs: set[int] = set()
        for module, path in {each: path for path, each in hooks.modules_of(model).items()}.items():
            self._add_module(path, module)
        self.structure = self.read_structure()

    def read_structure(self) -> tuple[int, list[int]]:
        """If this changes, the inventory is out of date."""
        return sum(map(len, self._containers)), list(map(id, self.parts.read()))

    def read_settings(self) -> list[Any]:
        return self.settings.read() + list(map(repr, self.lists.read()))

    def setting_names(self) -> list[str]:
        return self.settings.names + self.lists.names

    def _add_module(self, path: str, module: nn.Module) -> None:
        children = _torch.modules.own_children(module)
        parameters = _torch.modules.own_parameters(module)
        buffers = _torch.modules.own_buffers(module)
        self._containers += children, parameters, buffers
        self.names.append(f"{path or 'the model'} ({type(module).__name__})")
        for name in children:
            self.parts.add(path, children, name)
        for name in parameters:
            self.saved.add(len(self.tensors.names))
            self.names.append(self.tensors.add(path, parameters, name))
        for name in buffers:
            self.tensors.add(path, buffers, name)
        for name in vars(module):
            self._add(path, vars(module), name, depth=2)

    def _add(self, path: str, owner: dict[Any, Any], key: Any, depth: int) -> None:
        value, inner = owner[key], f"{path}.{key}"
        if is_generator(value):
            self.generators.add(path, owner, key)
        elif str(key).startswith("_") and key not in SWITCHES:
            return
        elif isinstance(value, Tensor):
            self.tensors.add(path, owner, key)
        elif isinstance(value, _SCALARS):
            self._note_floats(self.settings.add(path, owner, key), [value])
        elif type(value) in (list, tuple) and len(value) <= _LONGEST:
            if all(isinstance(each, _SCALARS) for each in value) and (value or key in SWITCHES):
                self._note_floats(self.lists.add(path, owner, key), value)
            for at in [at for at, each in enumerate(value) if is_generator(each)]:
                self.generators.add(inner, dict(enumerate(value)), at)
        elif depth and (entries := self._entries(key, value)):
            self.parts.add(path, owner, key)
            for name in entries:
                if not (str(key).endswith("config") and name in _SAVED):
                    self._add(inner, entries, name, depth - 1)

    def _entries(self, key: Any, value: Any) -> dict[Any, Any]:
        """Of a dict, such as a LoRA's scales, or of a config that no other module has brought."""
        if type(value) is dict:
            return value if len(value) <= _LONGEST else {}
        is_plain = isinstance(value, (SimpleNamespace, argparse.Namespace))
        is_config = is_plain or key == "config" or dataclasses.is_dataclass(value)
        if not is_config or isinstance(value, type) or id(value) in self._configs:
            return {}
        self._configs.add(id(value))
        return getattr(value, "__dict__", {})

    def _note_floats(self, name: str, values: Any) -> None:
        if any(type(shown(each)) is float for each in values):
            self.floats.add(name)
