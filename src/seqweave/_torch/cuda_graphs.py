"""Private names of Inductor's CUDA graphs, which it makes of each partition of a compiled graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from seqweave._torch.compiler import keep_out_of_cuda_graphs
from seqweave._torch.names import place

Function = Callable[[list[Any]], Any]  # it empties the list of its inputs
# Gives a function's graphed form, which never sees tensors at these places among its inputs.
Capture = Callable[[Function, Collection[int]], Function]


@functools.cache
def wrap_partitions(name: str, wrapper: Callable[[Function, Capture], Function]) -> None:
    """Run each partition that calls this op through `wrapper`, which decides when to capture it."""
    if (found := place("torch._inductor.compile_fx:cudagraphify")) is None:
        return keep_out_of_cuda_graphs(name)
    cudagraphify, words = getattr(*found), set(name.split("::"))

    def choose(model: Function, static_input_idxs: Sequence[int] = (), **options: Any) -> Any:
        def capture(function: Function, hidden: Collection[int]) -> Any:
            static = tuple(at for at in static_input_idxs if at not in hidden)
            return cudagraphify(function, static, **options)

        if words.issubset(getattr(getattr(model, "__code__", None), "co_names", ())):
            return wrapper(model, capture)
        return cudagraphify(model, static_input_idxs, **options)

    return setattr(*found, choose)


def cut_at(name: str) -> None:
    """Compile everything again, with each call of this op between two CUDA graphs."""
    keep_out_of_cuda_graphs(name)
    torch._dynamo.reset_code_caches()
