"""The executor's loop, unrolled for a forward that is one kernel launch between collectives.

Those are the calls that wait for the host: Ulysses or an all-gather on an image, and decoding. A
replay is read off a run of the executor, and makes the same transfers and the same launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.backends import hardware
from seqweave.backends.kernel import Kernel
from seqweave.backends.protocol import Options
from seqweave.backends.selections import Selection, Sliced
from seqweave.comm.transport import Transport
from seqweave.ops.attention.accumulators import merged_output
from seqweave.ops.attention.executor import Forward
from seqweave.ops.attention.wire import Wire, in_bytes
from seqweave.schedule.stages import Buffer, Round, Schedule

_PLACES = {"query": [0], "key": [1, 2]}  # among query, key and value
_COLLECTIVES = "alltoall", "allgather"


class _Fetch(NamedTuple):
    wire: Wire
    contents: str
    places: list[int]  # of the tensors that it sends, and replaces with what arrives


@dataclass(frozen=True)
class Replay:
    schedule: Schedule  # for a capture, which needs its index tensors, and cannot make them anew
    kernel: Kernel
    options: Options
    fetches: list[_Fetch]
    reduce: Wire | None
    shape: tuple[int, ...]  # of the output

    @classmethod
    def of(cls, run: Forward) -> Replay | None:
        """From a finished run that had no sinks, dropout or tensor mask, and gave no LSE."""
        schedule, kernel = run.schedule, run.kernel
        jobs = [job for stage in schedule.forward for job in stage.jobs]
        launches = [launch for job in jobs for launch in kernel.launches(job)]
        if len(jobs) != 1 or len(launches) != 1:
            return None
        (job,), (launch,) = jobs, launches
        selections = (launch.rows, job.query), (launch.columns, job.key)
        if not all(_is_whole(*each, run.batch) for each in selections) or launch.is_biased:
            return None

        buffers, fetches = {"query": schedule.query, "key": schedule.key}, []
        for round in (each for stage in schedule.forward for each in stage.fetch):
            for route in round.routes:
                if route.source is not buffers[route.buffer.side]:
                    return None
                buffers[route.buffer.side] = route.buffer
            if round.method in _COLLECTIVES:
                places = [at for route in round.routes for at in _PLACES[route.buffer.side]]
                contents = run.contents(round, run.input_names)
                fetches.append(_Fetch(run.wire(round, results=False), contents, places))
            elif not round.copies_source:
                return None
        places = [at for each in fetches for at in each.places]
        if (job.query, job.key) != (*buffers.values(),) or len(set(places)) < len(places):
            return None

        shape = run.batch, schedule.query.tokens.count, len(schedule.query.heads), run.value_size
        options = kernel.options(job, launch, overlapped=False)
        rounds = [each for stage in schedule.forward for each in stage.reduce]
        if not rounds and job.query is schedule.query:
            return cls(schedule, kernel, options, fetches, None, shape)
        if len(rounds) != 1 or not _returns_all(run, rounds[0], job.query):
            return None
        return cls(schedule, kernel, options, fetches, run.wire(rounds[0], results=True), shape)

    def is_usable(self, transport: Transport) -> bool:
        """Only the executor lists its work, names it in the profiler, and serves a capture."""
        watched = transport.records or _torch.dispatch.is_profiling()
        return not (watched or hardware.is_capturing(self.kernel.device))

    def __call__(self, transport: Transport, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        tensors, kernel = [query, key, value], self.kernel
        arrivals = []
        for wire, contents, places in self.fetches:
            outbox = self._empty(wire.outbox_size)
            wire.pack(wire.source_slabs, [tensors[at] for at in places], outbox)
            arrivals.append(self._start(transport, wire, contents, outbox))
            del outbox
        for wire, _, places in self.fetches:
            arrived = in_bytes(wire.buffer_slab.slots, wire.ordered(_awaited(*arrivals.pop(0))))
            for at in places:
                tensors[at] = arrived.pop(0)
        transport.await_handshake()
        query, key, value = map(kernel.readable, tensors)
        out, lse = kernel.backend.forward(query, key, value, self.options)
        del tensors, query, key, value  # what arrived, before the results take their memory
        if self.reduce is None:
            return out
        wire, results = self.reduce, [out]
        if lse is not None and self.schedule.merges_once:
            results.append(lse.mT.unsqueeze(3))
        arrival = self._start(transport, wire, "output", wire.outbox_of(results, self._empty))
        del out, lse, results
        return self._output(wire, _awaited(*arrival))

    def _output(self, wire: Wire, inbox: Tensor) -> Tensor:
        if self.schedule.merges_once:
            return merged_output(*in_bytes(wire.source_slabs[0].slots, inbox))
        slots = [slab.slots[0] for slab in wire.source_slabs]
        out = torch.empty(self.shape, dtype=slots[0].dtype, device=inbox.device)
        for slot, part in zip(slots, in_bytes(slots, inbox), strict=True):
            slot.in_tensor(out).copy_(part)
        return out

    def _start(
        self, transport: Transport, wire: Wire, contents: str, outbox: Tensor
    ) -> tuple[Callable[[], None], Tensor]:
        inbox = self._empty(wire.inbox_size)
        return transport.start("forward", contents, wire.messages, outbox, inbox), inbox

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.kernel.device)


def _awaited(wait: Callable[[], None], inbox: Tensor) -> Tensor:
    wait()
    return inbox


def _is_whole(selection: Selection, buffer: Buffer, batch: int) -> bool:
    sizes: Sequence[int] = batch, buffer.tokens.count, len(buffer.heads)
    return isinstance(selection, Sliced) and selection == tuple(map(range, sizes))


def _returns_all(run: Forward, round: Round, computed: Buffer) -> bool:
    """Whether this round alone makes the output, by copies or by one merge."""
    schedule, (route, *others) = run.schedule, round.routes
    ends = route.buffer is computed and route.source is schedule.query
    if others or not ends or round.method not in _COLLECTIVES:
        return False
    if not schedule.merges_once:
        return route.sole and not schedule.returns_lse and bool(run.wire(round, True).source_slabs)
    slots = [slot for slab in run.wire(round, True).source_slabs for slot in slab.slots]
    if len(slots) != 2 or route.sole or not run.kernel.backend.has_lse:
        return False
    first = slots[0]
    return len(first.shape) == 5 and not first.step and _is_whole(first.where, computed, run.batch)
