"""Reach references such as `rms_norm = RMSNorm.apply` that were taken before enabling.

From torch 2.14 they lead straight into C++, past the wrapper that `functions` installs.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import BuiltinMethodType, ModuleType
from typing import Any

import torch

from seqweave.sharded.rulebook import Function
from seqweave.sharded.rules.metadata import NeedsMemoryError
from seqweave.sharded.tensor import Sharded

_FunctionClass = type(torch.autograd.Function)


def renew(holders: Iterable[Any]) -> None:
    """Those among the attributes of `holders`, or of any Python module. The others will raise."""
    _refuse_shards_in_forward()
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    for names in [getattr(each, "__dict__", {}) for each in (*holders, *modules)]:
        for name, value in list(names.items()):
            kept = type(value) is BuiltinMethodType and value.__name__ == "apply"
            if kept and isinstance(value.__self__, _FunctionClass):
                names[name] = value.__self__.apply


@functools.cache
def _refuse_shards_in_forward() -> None:
    """Only a class that exists by now can have such a reference."""
    classes: list[type] = [torch.autograd.Function]
    for cls in classes:
        classes += cls.__subclasses__()
        if "forward" in vars(cls) and not cls.__module__.startswith(("torch.", "seqweave.")):
            cls.forward = staticmethod(_refusing(cls.__name__, cls.forward))  # type: ignore[attr-defined]


def _refusing(name: str, forward: Function) -> Function:
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        if Sharded in [type(each) for each in (*args, *kwargs.values())]:
            raise NeedsMemoryError(  # on which the module that made the call is run as opaque
                f"a reference to {name}.apply was taken before enable_parallelism, where seqweave "
                f"cannot see it; call {name}.apply by that name"
            )
        return forward(*args, **kwargs)

    return call
