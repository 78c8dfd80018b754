"""The tables of rules, and the decorators that fill them.

A rule takes the function and its arguments. It gives the result, or `NotImplemented` to decline.
A function's rules are tried newest first. A call that a rule's signature does not bind is declined.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]

RULES: dict[Function, tuple[Function, ...]] = {}
HOST_RULES: dict[str, tuple[Function, ...]] = {}  # by "package:name"
ALL_RULES: list[Function] = []
CUSTOM_OP: Any = object()  # as a rule's target, every op that is not torch's own


def rule(*targets: str | Function) -> Callable[[Function], Function]:
    """Register a rule for functions, or for all that torch has under space-separated names."""

    def register(implementation: Function) -> Function:
        ALL_RULES.append(implementation)
        for target in targets:
            named = isinstance(target, str)
            found = [each for n in target.split() for each in spellings(n)] if named else [target]  # type: ignore[union-attr]
            for function in dict.fromkeys(found):
                RULES[function] = implementation, *RULES.get(function, ())  # type: ignore[arg-type, index]
        return implementation

    return register


def host_rule(*names: str) -> Callable[[Function], Function]:
    """Register a rule for plain Python functions, named "package:function".

    If every rule declines, the function's own code runs on the sharded tensors.
    """

    def register(implementation: Function) -> Function:
        for name in names:
            HOST_RULES[name] = implementation, *HOST_RULES.get(name, ())
        return implementation

    return register


def spellings(name: str) -> list[Function]:
    """What `__torch_function__` is handed for this name. "name=" is assignment to an attribute."""
    if "." in name:
        return [attrgetter(name)(torch)]
    member: Any = getattr(Tensor, name.removesuffix("="), None)
    if inspect.isgetsetdescriptor(member):
        member = member.__set__ if name.endswith("=") else member.__get__
    homes = () if name.startswith("__") else (torch, functional, torch.linalg, torch.special)
    found = member, *(vars(home).get(name) for home in homes)
    return [each for each in found if callable(each) and not isinstance(each, type)]
