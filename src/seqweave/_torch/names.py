"""Look up a private name of torch. One that has moved costs only the feature that uses it."""

from __future__ import annotations

import pkgutil
from typing import Any, NoReturn

import torch

_REQUIRED: Any = object()


def private(path: str, default: Any = _REQUIRED) -> Any:
    """The object at "module:name". With no `default`, one that has moved raises when it is used."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Moved(path) if default is _REQUIRED else default


def place(path: str) -> tuple[Any, str] | None:
    """The owner and the attribute's name, for a patch. None if it has moved."""
    module, _, name = path.partition(":")
    owner, _, attribute = name.rpartition(".")
    return None if private(path, None) is None else (private(f"{module}:{owner}"), attribute)


class Moved:
    """It is false, and raises if it is called, or used as a class."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __bool__(self) -> bool:
        return False

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"torch {torch.__version__} has moved {self.path.replace(':', '.')}, which seqweave "
            "needs for this; upgrade seqweave, or install an earlier torch"
        )

    __call__ = __instancecheck__ = refuse

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type("Moved", (), {"__init__": self.refuse}),)
