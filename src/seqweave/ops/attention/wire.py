"""A round's two byte buffers, resolved once into the offsets and strides that each call replays.

A message has a row for each token and sample, and a row holds that token's heads of each tensor.
Messages that lie end to end are then one strided tensor, which a kernel reads where it arrived:

    inbox    from rank 0            from rank 1
             | q k v | q k v | ...  | q k v | q k v | ...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.backends.selections import Picked, Selection, Sliced
from seqweave.comm.transport import Messages, aligned
from seqweave.host_copies import upload
from seqweave.layouts.tokens import Tokens, joined
from seqweave.schedule.stages import Piece, Round


class Column(NamedTuple):
    """One tensor of a route."""

    dtype: torch.dtype
    size: int  # its last dimension


class Slot(NamedTuple):
    """A tensor's part of a slab, as [batch, pieces, tokens, heads, size].

    A lone piece has no dimension of pieces, which spares a view at each end.
    """

    route: int
    where: Selection  # in the tensor: these tokens, and the heads of all the pieces
    step: int  # heads from one piece to the next; 0 if all pieces have the same
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in the byte buffer, in elements
    offset: int

    def in_tensor(self, tensor: Tensor) -> Tensor:
        part = self.where.take(tensor)
        if len(self.shape) == 4:
            return part
        batch, token, head, element = part.stride()
        return part.as_strided(self.shape, (batch, self.step * head, token, head, element))


def in_bytes(slots: Sequence[Slot], buffer: Tensor) -> list[Tensor]:
    """Where these slots lie in a byte buffer."""
    views, dtype = [], None
    for slot in slots:
        if slot.dtype != dtype:
            typed = buffer.view(dtype := slot.dtype)
            start = typed.storage_offset()
        views.append(typed.as_strided(slot.shape, slot.strides, start + slot.offset))
    return views


class Slab(NamedTuple):
    """Neighbouring messages whose pieces are evenly spaced, so that one copy packs them all."""

    slots: tuple[Slot, ...]
    joint: Slot | None  # all slots side by side, if one `cat` can fill them


@dataclass
class _Run:
    """A slab while it grows: each route's first piece, and the heads from each to the next."""

    pieces: Sequence[Piece]
    count: int = 1
    steps: tuple[int, ...] = ()

    def takes(self, pieces: Sequence[Piece]) -> bool:
        pairs = list(zip(self.pieces, pieces, strict=True))
        if any(a.rows != b.rows or len(a.heads) != len(b.heads) for a, b in pairs):
            return False
        gaps = [b.heads.start - a.heads.start for a, b in pairs]
        if self.count == 1 and min(gaps) >= 0:
            self.steps = tuple(gaps)
        return gaps == [step * self.count for step in self.steps]


class Box:
    """One end of a round: the pieces of each route, laid out in a byte buffer.

    With `shares`, peers that get the same pieces are sent the same bytes.
    """

    def __init__(
        self,
        pieces: Sequence[Sequence[Piece]],
        columns: Sequence[Sequence[Column]],
        batch: int,
        device: torch.device,
        shares: bool = False,
    ) -> None:
        self.columns, self.batch, self.device = columns, batch, device
        self.size = 0  # bytes
        self.parts: dict[int, slice] = {}  # each peer's message
        self.payloads: dict[int, int] = {}  # its bytes without padding
        runs: list[_Run] = []
        for at, each in enumerate(zip(*pieces, strict=True) if batch else ()):
            widths, rows = self._widths(each), batch * sum(map(len, each[0].rows))
            self.payloads[each[0].peer] = rows * sum(widths)
            if shares and at and [p[1:] for p in each] == [route[at - 1][1:] for route in pieces]:
                self.parts[each[0].peer] = self.parts[pieces[0][at - 1].peer]
                continue
            start, self.size = self.size, self.size + rows * sum(map(aligned, widths))
            self.parts[each[0].peer] = slice(start, self.size)
            if runs and runs[-1].takes(each):
                runs[-1].count += 1
            else:
                runs.append(_Run(each))
        self.runs = runs

    def sizes(self, ranks: int) -> list[int]:
        parts = (self.parts.get(rank, slice(0, 0)) for rank in range(ranks))
        return [part.stop - part.start for part in parts]

    def slabs(self) -> list[Slab]:
        return [self.slab(run, self.parts[run.pieces[0].peer].start) for run in self.runs]

    def slab(self, run: _Run, start: int) -> Slab:
        widths = self._widths(run.pieces)
        row, rows = sum(map(aligned, widths)), run.pieces[0].rows
        tokens, offsets = sum(map(len, rows)), accumulate(map(aligned, widths), initial=start)
        slots = []
        for route, (piece, columns) in enumerate(zip(run.pieces, self.columns, strict=True)):
            step = run.steps[route] if run.count > 1 else 0
            heads = range(piece.heads.start, piece.heads.stop + step * (run.count - 1))
            where = selection(self.batch, rows, heads, self.device)
            for dtype, size in columns:
                across = row // dtype.itemsize
                shape = [self.batch, tokens, len(piece.heads), size]
                strides = [across, self.batch * across, size, 1]
                if run.count > 1:
                    shape.insert(1, run.count)
                    strides.insert(1, tokens * self.batch * across)
                offset = next(offsets) // dtype.itemsize
                slots.append(Slot(route, where, step, dtype, (*shape,), (*strides,), offset))
        joint = None
        if len(slots) > 1 and len(set(chain(*self.columns))) == 1 and row == sum(widths):
            first, heads_in_all = slots[0], sum(slot.shape[-2] for slot in slots)
            joint = first._replace(shape=(*first.shape[:-2], heads_in_all, first.shape[-1]))
        return Slab(tuple(slots), joint)

    def _widths(self, pieces: Sequence[Piece]) -> list[int]:
        """The bytes of each tensor in a row."""
        return [
            len(piece.heads) * size * dtype.itemsize
            for piece, columns in zip(pieces, self.columns, strict=True)
            for dtype, size in columns
        ]


class Wire:
    """A round in one direction: inputs go to the routes' buffers, or `results` come back."""

    def __init__(
        self,
        round: Round,
        columns: Sequence[Sequence[Column]],
        results: bool,
        batch: int,
        rank: int,
        ranks: int,
        device: torch.device,
    ) -> None:
        shares = round.method != "alltoall"
        recv, send = ([getattr(r, end) for r in round.routes] for end in ("recv", "send"))
        if round.method == "allgather" and not results and rank not in (p.peer for p in recv[0]):
            recv = [sorted([*recv[0], recv[0][0]._replace(peer=rank)])]  # it comes back too
        near = Box(send, columns, batch, device, shares and not results)
        far = Box(recv, columns, batch, device, shares and results)
        outbox, inbox = (far, near) if results else (near, far)
        self.outbox_size, self.inbox_size = outbox.size, inbox.size
        splits = (
            (inbox.sizes(ranks), outbox.sizes(ranks)) if round.method == "alltoall" else ([], [])
        )
        sent, received = (
            sum(size for peer, size in box.payloads.items() if peer != rank)
            for box in (outbox, inbox)
        )
        method = round.method if batch else "p2p"  # a collective of nothing is no use
        self.messages = Messages(method, outbox.parts, inbox.parts, sent, received, splits)
        self.source_slabs = near.slabs()
        # At the buffer's end all pieces have the same heads, so together they are one slab.
        arrival = [piece.rows for piece in round.routes[0].recv]
        rows = arrival[0] if len(set(arrival)) == 1 else joined(chain(*arrival))
        whole = rows if results else (range(sum(map(len, rows))),)
        pieces = [Piece(rank, whole, range(len(route.buffer.heads))) for route in round.routes]
        self.buffer_slab = far.slab(_Run(pieces), 0)
        self.order = None if results else _order(recv[0], round.routes[0].recv, device)

    def pack(self, slabs: Sequence[Slab], tensors: Sequence[Tensor], outbox: Tensor) -> None:
        for slots, joint in slabs:
            parts = [slot.in_tensor(tensor) for slot, tensor in zip(slots, tensors, strict=True)]
            places = in_bytes([joint] if joint else slots, outbox)
            if joint and len(joint.shape) == 4:
                torch.cat(parts, -2, out=places[0])
            elif joint:  # CUDA's `cat` is one kernel for up to four dimensions
                torch.cat([part.squeeze(0) for part in parts], -2, out=places[0].squeeze(0))
            else:
                for place, part in zip(places, parts, strict=True):
                    place.copy_(part)

    def outbox_of(self, results: Sequence[Tensor], allocate: Callable[[int], Tensor]) -> Tensor:
        if (outbox := self._as_outbox(results)) is None:
            self.pack([self.buffer_slab], results, outbox := allocate(self.outbox_size))
        return outbox

    def _as_outbox(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """With no copy for a lone result that lies as its messages would, or one for a token's."""
        slots, size = self.buffer_slab.slots, 0
        for slot, tensor in zip(slots, tensors, strict=True):
            if tensor.dtype != slot.dtype or not isinstance(slot.where, Sliced):
                return None
            size += tensor.nbytes
        if not size or size != self.outbox_size:
            return None
        if len(tensors) == 1:
            by_token = tensor.transpose(0, 1)
            return by_token.view(-1).view(torch.uint8) if by_token.is_contiguous() else None
        batch, tokens, _, _ = tensor.shape
        if tokens > 1 or not all(map(Tensor.is_contiguous, tensors)):
            return None
        return torch.cat([each.view(batch, -1).view(torch.uint8) for each in tensors], 1).view(-1)

    def ordered(self, inbox: Tensor) -> Tensor:
        """The inbox with its rows as the buffer has them."""
        if self.order is None or not self.inbox_size:
            return inbox
        rows = inbox.view(torch.int64).view(self.order.sent, -1)
        return rows.index_select(0, self.order.rows).view(-1).view(torch.uint8)


class _Order(NamedTuple):
    sent: int  # tokens in the inbox
    rows: Tensor  # for each token of the buffer, its place among them


def _order(
    arriving: Sequence[Piece], wanted: Sequence[Piece], device: torch.device
) -> _Order | None:
    places, sent, senders = [], 0, {piece.peer for piece in wanted}
    for peer, runs, _ in arriving:
        for run in runs:
            places += [(run.start, range(sent, sent + len(run)))] * (peer in senders)
            sent += len(run)
    rows = joined(place for _, place in sorted(places, key=lambda item: item[0]))
    return None if rows == joined([range(sent)]) else _Order(sent, _indices(rows, device))


def selection(batch: int, rows: Sequence[range], heads: range, device: torch.device) -> Selection:
    if len(rows) <= 1:
        return Sliced(range(batch), rows[0] if rows else range(0), heads)
    samples = torch.arange(batch, device=device)[:, None]
    return Picked(samples, _indices(rows, device).expand(batch, -1), heads, distinct=True)


def _indices(rows: Sequence[range], device: torch.device) -> Tensor:
    return upload(Tokens.packed(rows).positions(), device)
