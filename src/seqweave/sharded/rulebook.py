"""The table of rules, and the decorators that fill it.

A rule takes the function and its arguments. It gives `NotImplemented` to decline, and is skipped if
its signature does not bind them. There are three kinds, tried in this order unless one has a higher
`priority`:

| Kind            | What it does                                                               |
|-----------------|----------------------------------------------------------------------------|
| `recipe`        | looks only at shapes and shardings, and gives a `Recipe`, which is cached  |
| `decomposition` | calls other operations, as the model would                                 |
| `collective`    | computes on shards, and may communicate; whole gradients are partial sums  |
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]


class Kind(enum.IntEnum):
    RECIPE, DECOMPOSITION, COLLECTIVE = range(3)


class Rule(NamedTuple):
    implementation: Function
    kind: Kind
    priority: int


class DeclinedError(Exception):
    """A rule's helper raises it to decline the call, before anything has been sent."""


# By torch's function, or by "package:name" for a library's plain Python function.
RULES: dict[Function | str, list[Rule]] = {}
# As a rule's target: custom ops, and operations with a tensor subclass that has its own dispatch.
OPAQUE = "any:opaque"
# The functions that may change a tensor without giving it a new version.
UNSEEN_WRITERS: set[Function] = set()
# The functions that ask what a tensor is like, and need no rank's data.
QUESTIONS: dict[Function, Function] = {}
_READERS = "__index__", "__int__", "__invert__", "__iter__"


def register_rule(kind: Kind, *targets: str | Function, priority: int = 0) -> Callable[[Any], Any]:
    """For functions, or for all that torch has under space-separated names."""

    def register(implementation: Function) -> Function:
        for target in targets:
            named = isinstance(target, str)
            found = [each for n in target.split() for each in spellings(n)] if named else [target]  # type: ignore[union-attr]
            for function in dict.fromkeys(found):
                rules = RULES.setdefault(function, [])
                rules.append(Rule(implementation, kind, priority))
                rules.sort(key=lambda each: (-each.priority, each.kind))
        return implementation

    return register


recipe = functools.partial(register_rule, Kind.RECIPE)
decomposition = functools.partial(register_rule, Kind.DECOMPOSITION)
collective = functools.partial(register_rule, Kind.COLLECTIVE)


def question(*texts: str) -> Callable[[Any], Any]:
    def register(answer: Function) -> Function:
        names = [name for text in texts for name in text.split()]
        QUESTIONS.update({each: answer for name in names for each in spellings(name)})
        return answer

    return register


def spellings(name: str) -> list[Any]:
    """What `__torch_function__` is handed for this name. "name=" is assignment to an attribute."""
    if ":" in name:
        return [name]
    if "." in name:
        return [attrgetter(name)(torch)]
    member: Any = getattr(Tensor, name.removesuffix("="), None)
    if inspect.isgetsetdescriptor(member) or isinstance(member, property):
        member = member.__set__ if name.endswith("=") else member.__get__
    homes = () if name.startswith("__") else (torch, functional, torch.linalg, torch.special)
    found = member, *(vars(home).get(name) for home in homes)
    return [each for each in found if callable(each) and not isinstance(each, type)]


@functools.lru_cache(maxsize=4096)
def binds(implementation: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(implementation).bind(*range(1 + positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def writes_first(function: Function, kwargs: dict[str, Any]) -> bool:
    """Whether a function of torch changes its first argument in place."""
    name = getattr(function, "__name__", "")
    if name.startswith("__"):
        return name.startswith(("__i", "__set")) and name not in _READERS
    return name.endswith("_") or bool(kwargs.get("inplace"))
