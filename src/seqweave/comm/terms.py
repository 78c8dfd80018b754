"""What the ranks compare of one call."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple


class Terms(NamedTuple):
    operation: str  # in backward, it ends with the number of its forward
    layer: str
    settings: Mapping[str, object]
    fingerprint: bytes  # of the settings
    traffic: bytes  # of those that decide the sizes of the call's messages

    @classmethod
    def of(cls, fields: Mapping[str, object], traffic: object = None) -> Terms:
        """By default any of the fields may decide the traffic."""
        settings = dict(fields)
        operation, layer = str(settings.pop("operation")), str(settings.pop("layer", ""))
        fingerprint = digest(repr(settings))
        decisive = fingerprint if traffic is None else digest(repr(traffic))
        return cls(operation, layer, settings, fingerprint, decisive)

    @property
    def fields(self) -> dict[str, object]:
        return {"operation": self.operation, "layer": self.layer or "none", **self.settings}

    @property
    def identity(self) -> tuple[str, str, bytes]:
        return self.operation, self.layer, self.fingerprint

    @property
    def place(self) -> tuple[str, str]:
        """What is the same at every step, whatever its shapes."""
        return self.operation.rstrip("0123456789"), self.layer


def digest(text: str, size: int = 16) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=size).digest()
