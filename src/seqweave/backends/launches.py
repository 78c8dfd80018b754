"""Turn a job's tiles into calls that a kernel can take: cut the odd ones, batch the small ones."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.backends.block_sparsity import BlockGeometry
from seqweave.backends.graphs import kept
from seqweave.backends.protocol import Backend, Packing
from seqweave.backends.selections import Picked, Selection, Sliced
from seqweave.host_copies import upload
from seqweave.masks.bands import Band, grid, split_until
from seqweave.schedule.stages import Job, Tile

_SMALL = 128 * 128  # pairs; a kernel call for so few costs more in Python than in arithmetic
_NARROW = 1024  # diagonals; on the CPU so narrow a band runs faster in strips than in triangles
_STRIP = 128  # rows; a strip computes as many hidden pairs in each row
_STACKED_ROWS = {"cpu": 2**14}  # tokens times heads in one stack, to fit the cache; elsewhere 2**19
_SEQUENCES = 2**16 - 1  # in one launch: a GPU's grid has no more blocks along that axis
_WINDOWS = 8  # of a job, that other tiles may join
_BLOCK_SIDES = {"cpu": 512}  # of a tile whose every pair is held in memory; elsewhere 2048

Window = tuple[int | None, int | None]


@dataclass(frozen=True)
class Launch:
    """One kernel call."""

    rows: Selection
    columns: Selection
    tiles: int
    pairs: int
    causal: bool = False
    window: Window = (None, None)
    packing: Packing | None = None
    # What a bias must show: a band from (0, 0), or such bands as int64 [6, stack, 1, 1, 1].
    outline: Band | Tensor | None = None
    corner: tuple[int, int, int] = (0, 0, 0)  # the sample, row and column of one of its pairs
    masked: bool = False  # the mask's residual, if it has one, goes into the bias
    key_padding: Tensor | None = None  # bool [stack, keys]: True for keys that only fill the stack
    gathered: bool = False  # one of many launches that pick their keys from the same heads
    blocks: BlockGeometry | None = None  # for a block-sparse kernel

    @property
    def is_biased(self) -> bool:
        return self.masked or self.outline is not None or self.key_padding is not None


class _Item(NamedTuple):
    samples: range
    band: Band


def launches_of(job: Job, backend: Backend, device: torch.device, per_pair: bool) -> list[Launch]:
    """`per_pair`: a value is made for each pair (a dense mask, dropout), so tiles must be small."""
    return kept(job, (backend, per_pair), device, lambda: lower(job, backend, device, per_pair))


def lower(job: Job, backend: Backend, device: torch.device, per_pair: bool) -> list[Launch]:
    return list(_Lowering(job, backend, device, per_pair).launches())


def masked_launch(tile: Tile) -> Launch:
    """One tile as it is, under a bias."""
    samples, heads, kv_heads, band = tile
    return Launch(
        Sliced(samples, range(band.top, band.bottom), heads),
        Sliced(samples, range(band.left, band.right), kv_heads),
        tiles=1,
        pairs=tile.pairs,
        outline=None if band.is_rectangle else _at_origin(band),
        corner=(samples.start, band.top, band.left),
        masked=True,
    )


def block_side(device: torch.device) -> int:
    return _BLOCK_SIDES.get(device.type, 2048)


class _Lowering:
    def __init__(self, job: Job, backend: Backend, device: torch.device, per_pair: bool) -> None:
        self.job, self.device, self.per_pair = job, device, per_pair
        self.side = block_side(device) if per_pair or backend.blockwise else None
        self.biased = backend.takes_bias and (per_pair or not backend.takes_window)
        self.windowed = backend.takes_window and not self.biased
        self.packed = self.windowed and backend.takes_packing and not self.side
        self.narrow = _NARROW if device.type == "cpu" else _STRIP
        self.causal_flag = not (per_pair and self.biased)

    def launches(self) -> Iterator[Launch]:
        parts = [(tile, band) for tile in self.job.tiles for band in self.cut(tile.band)]
        windows = _common_windows(band for _, band in parts) if self.packed else []
        groups: dict[tuple[range, range, Any], list[_Item]] = defaultdict(list)
        for (samples, heads, kv_heads, _), band in parts:
            groups[heads, kv_heads, self.kind(band, windows)].append(_Item(samples, band))
        for (heads, kv_heads, kind), items in groups.items():
            for batch in self.batches(items, len(heads)):
                yield self.launch(batch, heads, kv_heads, kind)

    def cut(self, whole: Band) -> Iterator[Band]:
        for band in grid(whole, self.side, self.side) if self.side else [whole]:
            width = band.high - band.low + 1
            if self.windowed:  # flash-attn 2 misreads wide windows over more queries than keys
                yield from split_until(lambda part: part.rows <= part.columns, band)
            elif not self.biased:
                yield from split_until(lambda part: part.is_triangle, band)
            elif self.side or is_small(band):
                yield band
            elif band.lower_cut and band.upper_cut and width <= self.narrow:
                yield from grid(band, _STRIP)
            else:
                yield from split_until(lambda part: part.is_triangle or is_small(part), band)

    def kind(self, band: Band, windows: list[Window]) -> object:
        """Tiles of one kind can share a launch."""
        if self.packed:
            return next((each for each in windows if _shows(each, band)), _window(band))
        if not is_small(band):
            return band
        return (_padded(band.rows), _padded(band.columns)) if self.biased else _at_origin(band)

    def batches(self, items: list[_Item], heads: int) -> Iterator[list[_Item]]:
        held = self.job.query.tokens.count + self.job.key.tokens.count
        samples = max(item.samples.stop for item in items)
        stacked = _STACKED_ROWS.get(self.device.type, 2**19) // heads
        budget = 4 * held * samples if self.packed else stacked
        batch: list[_Item] = []
        tokens = sequences = 0
        for item in items:
            size = len(item.samples) * (item.band.rows + item.band.columns)
            if batch and (tokens + size > budget or sequences + len(item.samples) > _SEQUENCES):
                yield batch
                batch, tokens, sequences = [], 0, 0
            batch.append(item)
            tokens += size
            sequences += len(item.samples)
        yield batch

    def launch(self, items: list[_Item], heads: range, kv_heads: range, kind: Any) -> Launch:
        samples, band = items[0]
        launch = Launch(
            Sliced(samples, range(band.top, band.bottom), heads),
            Sliced(samples, range(band.left, band.right), kv_heads),
            tiles=len(items),
            pairs=len(heads) * sum(len(item.samples) * item.band.pairs for item in items),
            corner=(samples.start, band.top, band.left),
            masked=self.per_pair,
        )
        if self.packed and len(items) > 1:
            return self.pack(replace(launch, window=kind), items)
        shapes = {_at_origin(item.band) for item in items}
        backwards = False
        if self.windowed:
            launch = replace(launch, window=_window(band))
        elif len(shapes) > 1:
            stack = [_at_origin(item.band) for item in items for _ in item.samples]
            launch = replace(launch, outline=self.tensor(stack).T[..., None, None, None])
        elif band.is_triangle and not band.is_rectangle and self.causal_flag:
            launch, backwards = replace(launch, causal=True), bool(band.lower_cut)
        elif not band.is_rectangle:
            launch = replace(launch, outline=_at_origin(band))
        return self.stack(launch, items, backwards) if len(items) > 1 or backwards else launch

    def stack(self, launch: Launch, items: list[_Item], backwards: bool) -> Launch:
        """Tiles along the batch dimension; a short one repeats its last token, under the bias."""
        tiles = [(sample, *item.band[:4]) for item in items for sample in item.samples]
        sample, top, bottom, left, right = torch.tensor(tiles, device="cpu").T[..., None]

        def pick(start: Tensor, stop: Tensor, heads: range) -> Picked:
            steps = torch.arange(int((stop - start).max()), device="cpu")
            tokens = stop - 1 - steps if backwards else torch.minimum(start + steps, stop - 1)
            real = (start + steps < stop).flatten().nonzero()[:, 0]
            padded = self.upload(real) if len(real) < tokens.numel() else None
            return Picked(self.upload(sample), self.upload(tokens), heads, real=padded)

        rows = replace(pick(top, bottom, launch.rows.heads), distinct=_rows_are_distinct(items))
        return replace(launch, rows=rows, columns=pick(left, right, launch.columns.heads))

    def pack(self, launch: Launch, items: list[_Item]) -> Launch:
        """Tiles end to end, for a kernel's varlen form."""
        tiles = sorted((sample, item.band) for item in items for sample in item.samples)
        samples = [sample for sample, _ in tiles]
        rows = [range(band.top, band.bottom) for _, band in tiles]
        columns = [range(band.left, band.right) for _, band in tiles]
        query_offsets, key_offsets = (
            self.tensor([0, *accumulate(map(len, runs))]).int() for runs in (rows, columns)
        )
        return replace(
            launch,
            rows=self.end_to_end(samples, rows, launch.rows.heads, _rows_are_distinct(items)),
            columns=self.end_to_end(samples, columns, launch.columns.heads),
            packing=Packing(
                query_offsets, key_offsets, max(map(len, rows)), max(map(len, columns))
            ),
        )

    def end_to_end(
        self, samples: list[int], runs: list[range], heads: range, distinct: bool = False
    ) -> Selection:
        if samples[0] == samples[-1] and all(a.stop == b.start for a, b in pairwise(runs)):
            return Sliced(
                range(samples[0], samples[0] + 1), range(runs[0].start, runs[-1].stop), heads
            )
        offsets = list(accumulate(map(len, runs), initial=0))
        shifts = [run.start - offset for run, offset in zip(runs, offsets, strict=False)]
        sample, shift = self.tensor([samples, shifts]).repeat_interleave(
            self.tensor(list(map(len, runs))), dim=1, output_size=offsets[-1]
        )
        tokens = shift + torch.arange(offsets[-1], device=self.device)
        return Picked(sample[None], tokens[None], heads, distinct)

    def tensor(self, values: Sequence[int | Iterable[int]]) -> Tensor:
        return self.upload(torch.tensor(values, dtype=torch.int64, device="cpu"))

    def upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)


def _rows_are_distinct(items: list[_Item]) -> bool:
    runs = sorted((sample, *item.band[:2]) for item in items for sample in item.samples)
    return all((sample, bottom) <= after[:2] for (sample, _, bottom), after in pairwise(runs))


def is_small(band: Band) -> bool:
    return band.rows * band.columns <= _SMALL


def _padded(size: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, 128 and so on."""
    step = max(1 << (size - 1).bit_length(), 32) // 4
    return -(-size // step) * step


def _at_origin(band: Band) -> Band:
    return band.shifted(-band.top, -band.left)


def _common_windows(bands: Iterable[Band]) -> list[Window]:
    """The narrowest first, since a small tile fits any window that reaches past its corners."""
    windows = [window for window, _ in Counter(map(_window, bands)).most_common(_WINDOWS)]
    return sorted(windows, key=lambda window: window.count(None))


def _shows(window: Window, band: Band) -> bool:
    """Whether the window shows exactly this band of its tile."""
    anchor, own = band.right - band.bottom, _window(band)
    reaches = anchor - band.low, band.high - anchor
    return window == own or (
        band.rows <= band.columns
        and all(
            limit == cut or (cut is None and limit is not None and limit >= reach)
            for limit, cut, reach in zip(window, own, reaches, strict=True)
        )
    )


def _window(band: Band) -> Window:
    anchor = band.right - band.bottom
    return (
        anchor - band.low if band.lower_cut else None,
        band.high - anchor if band.upper_cut else None,
    )
