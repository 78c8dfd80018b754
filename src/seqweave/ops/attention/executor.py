"""The one loop: start the next stage's transfers, compute this stage's tiles, merge.

One step of a ring, on the rank that holds the queries Q:

    forward     K/V of the next step  <-- its owner         (in flight)
                out, lse = merge(out, lse, kernel(Q, K, V))
    backward    K/V of the next step  <-- its owner         (in flight)
                dQ += ..., dK, dV = kernel(dO, Q, K, V, out, lse)
                dK, dV                --> their owner       (in flight during the next step)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.backends.graphs import kept
from seqweave.backends.kernel import Kernel
from seqweave.backends.launches import Launch
from seqweave.backends.protocol import at_least_float32, cast
from seqweave.comm.record import KernelCall
from seqweave.comm.transport import TensorSpec, Transport
from seqweave.ops.attention.accumulators import GradAccumulator, OnlineSoftmax, merged_output
from seqweave.ops.attention.wire import Column, Slot, Wire, in_bytes, selection
from seqweave.schedule.stages import Buffer, Job, Round, Route, Schedule, Side, Stage

Wait = Callable[[], None]
_END = Stage()


def _finish(waits: list[Wait]) -> None:
    while waits:  # each lets go of its buffers as it is dropped
        waits.pop(0)()


def _in_range(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, under its name in torch's profiler."""
    return torch.profiler.record_function(f"seqweave::{function.__name__}")(function)


class _Pass:
    """One direction of one call. Its subclasses say what a launch computes and what it adds to."""

    operation: str
    input_names: ClassVar[dict[Side, str]]
    result_names: ClassVar[dict[Side, str]]
    accumulator: type[GradAccumulator]

    def __init__(
        self, schedule: Schedule, kernel: Kernel, transport: Transport, key: Tensor, value: Tensor
    ) -> None:
        self.schedule, self.kernel, self.transport = schedule, kernel, transport
        self.batch, _, _, self.head_size = key.shape
        self.value_size, self.dtype, self.device = value.shape[3], key.dtype, kernel.device
        self.inputs: dict[Buffer, list[Tensor]] = {}
        self.totals: dict[Buffer, GradAccumulator] = {}
        self.inboxes: dict[Round, Tensor] = {}  # of the fetches that are in use
        self.held = 0  # bytes of those, and of results on their way here
        self.wires: dict[tuple[Round, bool], Wire] = kept(
            schedule, (self.operation, self.dtype, kernel.dtype), self.device, dict
        )
        self.profiling = _torch.dispatch.is_profiling()

    def run(self, stages: Sequence[Stage]) -> None:
        steps: list[Any] = [self.fetch, self.compute, self.merge, self.reduce]
        fetch, compute, merge, reduce = map(_in_range, steps) if self.profiling else steps
        if jobs := [job for stage in stages for job in stage.jobs]:
            self.kernel.classify(jobs)
        fetching = [fetch(each) for each in stages[0].fetch]
        reducing: list[Wait] = []
        for stage, following in zip(stages, (*stages[1:], _END), strict=True):
            _finish(fetching)
            fetching = [fetch(each) for each in following.fetch]
            for job in stage.jobs:
                self.transport.await_handshake()  # even with nothing sent, before any long work
                for launch in self.kernel.launches(job):
                    merge(job, launch, compute(job, launch, bool(fetching or reducing)))
                    self.note(launch)
            _finish(reducing)
            for each in stage.release:  # before the results are packed, which lowers the peak
                self.release(each)
            reducing = [reduce(each) for each in stage.reduce]
        _finish(reducing)
        self.transport.await_handshake()

    def note(self, launch: Launch) -> None:
        for record in self.transport.records:
            call = KernelCall(self.operation, self.kernel.backend.name, launch.tiles, launch.pairs)
            record.kernel_calls.append(call)

    def fetch(self, round: Round) -> Wait:
        """Start sending rows of the sources, and receiving the routes' buffers."""
        tensors = [each for route in round.routes for each in self.inputs[route.source]]
        if round.copies_source:
            self.inputs[round.routes[0].buffer] = tensors
            return lambda: None
        wire = self.wire(round, results=False)
        outbox = self.allocate(round, wire.outbox_size)
        wire.pack(wire.source_slabs, tensors, outbox)
        arrival = self.start(round, wire, outbox, self.input_names)

        def finish() -> None:
            inbox = arrival()
            if (ordered := wire.ordered(inbox)) is not inbox:
                self.transport.buffers.give_back(inbox)
            self.inboxes[round] = ordered
            self.unpack(round, wire, ordered)

        return finish

    def release(self, round: Round) -> None:
        if round not in self.schedule.kept and not round.copies_source:
            self.held -= self.wires[round, False].inbox_size
            self.transport.buffers.give_back(self.inboxes.pop(round))
        for route in round.routes:
            del self.inputs[route.buffer]

    def reduce(self, round: Round) -> Wait:
        """Start returning the buffers' results, and receiving those of the sources."""
        wire = self.wire(round, results=True)
        tensors = [each for route in round.routes for each in self.results_of(route)]
        outbox = wire.outbox_of(tensors, partial(self.allocate, round))
        arrival = self.start(round, wire, outbox, self.result_names)

        def finish() -> None:
            inbox = arrival()
            for slots, _ in wire.source_slabs:
                for number, route in enumerate(round.routes):
                    own = [slot for slot in slots if slot.route == number]
                    total, parts = self.total(route.source), in_bytes(own, inbox)
                    if route.sole:
                        targets = total.unset([part.dtype for part in parts])
                        for slot, target, part in zip(own, targets, parts, strict=True):
                            slot.in_tensor(target).copy_(part)
                    elif parts[0].dim() == 4:
                        total.add(own[0].where, parts, keep=False)
                    else:
                        self.add_pieces(total, own[0], parts)
            self.held -= wire.inbox_size
            self.transport.buffers.give_back(inbox)

        return finish

    def add_pieces(self, total: GradAccumulator, slot: Slot, parts: Sequence[Tensor]) -> None:
        total.add_pieces(slot.where, slot.step, parts)

    def start(
        self, round: Round, wire: Wire, outbox: Tensor, names: dict[Side, str]
    ) -> Callable[[], Tensor]:
        """Start a round. The result waits for it, and gives the inbox."""
        held, self.held = self.held, self.held + wire.inbox_size
        if round.method == "local":
            return lambda: outbox
        inbox = self.allocate(round, wire.inbox_size)
        contents = self.contents(round, names)
        arrival = self.transport.start(self.operation, contents, wire.messages, outbox, inbox, held)

        def wait() -> Tensor:
            nonlocal outbox
            arrival()
            self.transport.buffers.give_back(outbox)
            del outbox
            return inbox

        return _in_range(wait) if self.profiling else wait

    def contents(self, round: Round, names: dict[Side, str]) -> str:
        return "; ".join([names[route.buffer.side] for route in round.routes])

    def allocate(self, round: Round, size: int) -> Tensor:
        # The steps of a ring take turns with a few buffers. Ulysses' may be kept for backward.
        in_turns = round.routes[0].buffer.side == "key" and round.method != "allgather"
        if in_turns and round not in self.schedule.kept:
            return self.transport.buffers.take(size, self.device)
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def unpack(self, round: Round, wire: Wire, inbox: Tensor) -> None:
        slots = wire.buffer_slab.slots
        for slot, tensor in zip(slots, in_bytes(slots, inbox), strict=True):
            self.inputs.setdefault(round.routes[slot.route].buffer, []).append(tensor)

    def wire(self, round: Round, results: bool) -> Wire:
        if (round, results) not in self.wires:
            of = self.result_columns if results else partial(self.input_columns, round)
            columns, ranks = list(map(of, round.routes)), (self.transport.rank, self.transport.size)
            self.wires[round, results] = Wire(
                round, columns, results, self.batch, *ranks, self.device
            )
        return self.wires[round, results]

    def total(self, buffer: Buffer) -> GradAccumulator:
        if buffer not in self.totals:
            shape = self.batch, buffer.tokens.count, len(buffer.heads)
            sizes, dtype = self.result_sizes(buffer.side), at_least_float32(self.dtype)
            self.totals[buffer] = self.accumulator(shape, sizes, dtype, self.device)
        return self.totals[buffer]

    def results_of(self, route: Route) -> list[Tensor]:
        tensors = self.total(route.buffer).tensors()
        del self.totals[route.buffer]
        return tensors

    def input_columns(self, round: Round, route: Route) -> list[Column]:
        sizes = [self.head_size, self.value_size][: 2 if route.buffer.side == "key" else 1]
        return [Column(self.dtype, size) for size in sizes]

    def result_columns(self, route: Route) -> list[Column]:
        # A result that is complete is rounded now; one that is not stays as computed.
        dtype = self.kernel.dtype if route.partial else self.dtype
        return [Column(dtype, size) for size in self.result_sizes(route.buffer.side)]

    def result_sizes(self, side: Side) -> Sequence[int]:
        raise NotImplementedError

    def compute(self, job: Job, launch: Launch, overlapped: bool) -> Sequence[Tensor]:
        raise NotImplementedError

    def merge(self, job: Job, launch: Launch, results: Sequence[Tensor]) -> None:
        raise NotImplementedError


class Forward(_Pass):
    operation = "forward"
    input_names: ClassVar = {"query": "query", "key": "key and value"}
    result_names: ClassVar = {"query": "output"}
    accumulator = OnlineSoftmax

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, needs_lse: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The output with, if it returns, its [batch, tokens, heads, 1] LSE; and what is kept."""
        schedule = self.schedule
        self.inputs = {schedule.query: [query], schedule.key: [key, value]}
        self.kept: list[Tensor] = []
        self.drops_lse = schedule.merges_once and sinks is None and not needs_lse
        if sinks is not None:  # a sink is a key whose value is zero
            self.total(schedule.query).tensors()[1].copy_(sinks[:, None])
        self.run(schedule.forward)
        inboxes = [self.inboxes[each] for each in schedule.kept]
        return self.total(schedule.query).tensors(), inboxes + self.kept

    def compute(self, job: Job, launch: Launch, overlapped: bool) -> Sequence[Tensor]:
        queries, keys = self.inputs[job.query], self.inputs[job.key]
        return self.kernel.forward(job, launch, queries, keys, overlapped)

    def merge(self, job: Job, launch: Launch, results: Sequence[Tensor]) -> None:
        self.total(job.query).add(launch.rows, results)

    def add_pieces(self, total: GradAccumulator, slot: Slot, parts: Sequence[Tensor]) -> None:
        if self.drops_lse:  # which would take as many kernels as the output
            total.add(slot.where, [merged_output(*parts)])
        else:
            super().add_pieces(total, slot, parts)

    def result_sizes(self, side: Side) -> Sequence[int]:
        return self.value_size, 1

    def result_columns(self, route: Route) -> list[Column]:
        out, lse = super().result_columns(route)[0], Column(at_least_float32(self.dtype), 1)
        return [out, lse] if self.schedule.returns_lse else [out]

    def results_of(self, route: Route) -> list[Tensor]:
        out, lse = super().results_of(route)
        if self.schedule.kept:
            self.kept += [out := cast(out, self.dtype), lse]
        return [out, lse] if self.schedule.returns_lse else [out]


class Backward(_Pass):
    """A query buffer holds the query, the merged output and LSE, and the upstream gradient."""

    operation = "backward"
    input_names: ClassVar = {"query": "query, output and its gradient", "key": "key and value"}
    result_names: ClassVar = {"query": "query gradient", "key": "key and value gradients"}
    accumulator = GradAccumulator

    def __call__(self, saved: Sequence[Tensor], grad_out: Tensor) -> list[Tensor]:
        """dQ, dK and dV. `saved` is what forward kept, or else Q, K, V, the output and its LSE."""
        schedule = self.schedule
        if schedule.kept:
            self.restore(saved)
            self.inputs[schedule.query] = [grad_out]
        else:
            query, key, value, out, lse = saved
            self.inputs[schedule.query] = [query, out, _finite(lse), self.upstream(grad_out)]
            self.inputs[schedule.key] = [key, value]
        self.run(schedule.backward)
        return self.total(schedule.query).tensors() + self.total(schedule.key).tensors()

    def compute(self, job: Job, launch: Launch, overlapped: bool) -> Sequence[Tensor]:
        query, out, lse, grad_out = self.inputs[job.query]
        queries, keys = (query, grad_out, out, lse), self.inputs[job.key]
        return self.kernel.backward(job, launch, queries, keys, overlapped)

    def merge(self, job: Job, launch: Launch, results: Sequence[Tensor]) -> None:
        self.total(job.query).add(launch.rows, results[:1])
        self.total(job.key).add(launch.columns, results[1:])

    def result_sizes(self, side: Side) -> Sequence[int]:
        return (self.head_size, self.value_size) if side == "key" else (self.head_size,)

    def input_columns(self, round: Round, route: Route) -> list[Column]:
        inputs, out = super().input_columns(round, route), Column(self.dtype, self.value_size)
        if route.buffer.side == "key" or round in self.schedule.kept:
            return inputs
        lse = Column(at_least_float32(self.dtype), 1)
        return [out] if self.schedule.kept else [*inputs, out, lse, out]

    def kept_specs(self) -> list[TensorSpec]:
        """Of what forward keeps: each round's inbox, and then each chunk's output and LSE."""
        rounds, lse = self.schedule.kept, at_least_float32(self.dtype)
        specs = [TensorSpec((self.wire(each, False).inbox_size,), torch.uint8) for each in rounds]
        for buffer in (each.routes[0].buffer for each in rounds):
            if buffer.side == "query":
                shape = self.batch, buffer.tokens.count, len(buffer.heads)
                specs += [
                    TensorSpec((*shape, self.value_size), self.dtype),
                    TensorSpec((*shape, 1), lse),
                ]
        return specs

    def restore(self, saved: Sequence[Tensor]) -> None:
        rounds, results = self.schedule.kept, iter(saved[len(self.schedule.kept) :])
        for round, inbox in zip(rounds, saved, strict=False):
            self.unpack(round, self.wire(round, results=False), inbox)
            if (first := round.routes[0].buffer).side == "query":
                self.inputs[first] += [next(results), _finite(next(results))]

    def upstream(self, grad_out: Tensor) -> Tensor:
        """Every rank's loss reads the replicated rows, so their upstream gradients add up."""
        if self.schedule.reduce_replicated is None:
            return grad_out
        _, rows, heads = self.schedule.reduce_replicated.routes[0].send[0]
        make = partial(selection, self.batch, rows, heads, self.device)
        where = kept(self.schedule, "replicated rows", self.device, make)
        own = where.take(grad_out)
        peers = [peer for peer in range(self.transport.size) if peer != self.transport.rank]
        arrival = self.transport.exchange(
            self.operation,
            "replicated rows' gradient",
            {peer: [own] for peer in peers},
            {peer: [TensorSpec(own.shape, own.dtype)] for peer in peers},
            self.device,
        )
        dense = torch.contiguous_format
        total = grad_out.to(at_least_float32(self.dtype), memory_format=dense, copy=True)
        for (part,) in arrival().values():
            where.add_to(total, part)
        return cast(total, self.dtype)


def _finite(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, 0)  # a row that sees nothing would give NaN
