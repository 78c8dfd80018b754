"""Let `mode="reduce-overhead"` capture attention, with its transfers, among the other operations.

A replay runs none of our code. So a graph serves only the layouts and masks that it was captured
with, and only when the ranks expect all of its calls. Otherwise its function runs as it is.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave._torch.cuda_graphs import Capture, Function
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.terms import Terms
from seqweave.encoding import freeze

OP = "seqweave::attention_inference"
_PATIENCE = 16  # steps in a row that could use no graph
_MOST = 32  # graphs of one partition

Calls = dict[CPGroup, list[Terms]]


class _FirstRun(threading.local):
    calls: Calls | None = None  # those that a partition has made so far


first_run = _FirstRun()


@dataclass
class _Variant:
    calls: Calls
    graph: Function | None = None


class Partition:
    """A stretch of a compiled graph that has attention inside."""

    def __init__(self, function: Function, capture: Capture) -> None:
        self._function, self._capture = function, capture
        self._variants: dict[Hashable, _Variant] = {}
        self._missed: set[Hashable] = set()  # the steps since the last replay
        self._given_up = False

    def __call__(self, inputs: list[Any]) -> Any:
        if self._given_up:
            return self._function(inputs)
        on_host = {at: each for at, each in enumerate(inputs) if _is_on_host(each)}
        sizes = [each for each in inputs if isinstance(each, int)]
        key = *map(freeze, on_host.values()), *sizes
        variant = self._variants.get(key)
        if variant is None:
            return self._run_first(key, inputs)
        if any(group.transport.records for group in variant.calls):  # a replay would list nothing
            return self._function(inputs)
        if not all(group.expects(calls) for group, calls in variant.calls.items()):
            self._miss(variant.calls)
            return self._function(inputs)
        variant.graph = variant.graph or self._graphed(variant.calls, inputs, on_host)
        if variant.graph is None:
            return self._function(inputs)
        self._missed.clear()
        for at in on_host:
            inputs[at] = 0
        with contextlib.ExitStack() as stack:
            for group, calls in variant.calls.items():
                stack.enter_context(group.replaying(calls))
            return variant.graph(inputs)

    def _run_first(self, key: Hashable, inputs: list[Any]) -> Any:
        """Outside the graphs' memory pool, since the plans that it makes hold index tensors."""
        calls: Calls = defaultdict(list)
        first_run.calls = calls
        try:
            outputs = self._function(inputs)
        finally:
            first_run.calls = None
        self._variants[key] = _Variant(calls)
        self._miss(calls)
        return outputs

    def _miss(self, calls: Calls) -> None:
        self._missed.add(tuple(group.step or object() for group in calls))
        if len(self._missed) > _PATIENCE or len(self._variants) > _MOST:
            self._give_up()

    def _give_up(self) -> None:
        self._given_up = True
        _torch.cuda_graphs.cut_at(OP)

    def _graphed(self, calls: Calls, inputs: list[Any], on_host: dict[int, Any]) -> Function | None:
        """After a trial, which sends nothing: Inductor could not go on from a failed capture."""
        try:
            with contextlib.ExitStack() as stack:
                for group in calls:
                    stack.enter_context(group.capturing())
                _try_capture(self._function, list(inputs))
        except Exception as error:
            warnings.warn(
                f"attention could not be captured, so it will run between CUDA graphs: {error}",
                stacklevel=1,
            )
            self._give_up()
            return None
        copies = {at: each.clone() for at, each in on_host.items()}

        def function(inputs: list[Any]) -> Any:
            for at, each in copies.items():
                inputs[at] = each
            return self._function(inputs)

        return self._capture(function, copies)


def _is_on_host(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


def _try_capture(function: Function, inputs: list[Any]) -> None:
    stream = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            function(inputs)
    finally:
        torch.cuda.set_stream(stream)  # which a capture that cannot end does not restore
