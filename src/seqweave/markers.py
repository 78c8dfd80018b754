"""Functions that the tracer puts in its graph unread, for the graph pass to run.

The tracer sees whole tensors alone. So code that shards one, or asks whether one is sharded, must
be a marker. Its arguments are tensors, numbers, strings, and lists and dicts of those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from seqweave import _torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

MARKERS: list[Callable[..., Any]] = []


def marker(shapes: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """`shapes` stands in for the function in the tracer, and gives results of the right shapes."""

    def register(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # With no parallel model, the tracer reads it as it would any function.
            if not is_dynamo_compiling() and _torch.compiler.is_finding_shapes():
                return shapes(*args, **kwargs)
            return function(*args, **kwargs)

        MARKERS.append(_torch.compiler.never_compiled(call))
        return cast(_Function, call)

    return register
