"""Patterns that bands cannot hold exactly, `&` and `|`, and the reading of a mask's encoding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import torch
from torch import Tensor

from seqweave.encoding import Frozen, freeze, target_of
from seqweave.masks import bands, patterns
from seqweave.masks.bands import Band
from seqweave.masks.dynamic_blocks import DynamicBlocks, coarse_cover, is_planned
from seqweave.masks.patterns import Extent, Grid, Pattern

_TENSOR_COUNTS = {"&": 0, "|": 0, "all": 0, "causal": 0, "blocks": 2}  # every other word has one
_FUNCTION_SIDE = 512


@dataclass(frozen=True)
class FunctionPattern(Pattern):
    slot: int  # where its handle lies among the mask's tensors

    def __repr__(self) -> str:
        return "MaskFunction(...)"

    @property
    def residual(self) -> Pattern:
        return self

    def evaluate(self, grid: Grid) -> Tensor:
        rows = grid.i.size(2)
        if not grid.j.is_cpu or rows * grid.j.size(3) <= _FUNCTION_SIDE**2:
            return self._call(grid)
        # A function's int64 intermediates are large, so they are made a cacheful at a time.
        columns = grid.j.split(_FUNCTION_SIDE**2 // rows or 1, dim=3)
        parts = [torch.broadcast_tensors(self._call(grid._replace(j=j)), j)[0] for j in columns]
        return torch.cat(parts, dim=3)

    def _call(self, grid: Grid) -> Tensor:
        visible = target_of(grid.data[self.slot])(grid.b, grid.h, grid.i, grid.j)
        if not isinstance(visible, Tensor) or visible.dtype != torch.bool:
            found = getattr(visible, "dtype", type(visible).__name__)
            raise ValueError(f"a MaskFunction must return a bool tensor, got {found}")
        return visible.to(grid.j.device)


@dataclass(frozen=True)
class DensePattern(Pattern):
    slot: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"Tensor({list(self.shape)}, {self.dtype})"

    @property
    def residual(self) -> Pattern:
        return self

    def check(self, extent: Extent) -> None:
        if self.dtype != torch.bool and not self.dtype.is_floating_point:
            raise ValueError(f"a tensor mask must be bool or floating point, got {self.dtype}")
        sizes = zip(reversed(self.shape), reversed(extent), strict=False)
        if len(self.shape) > 4 or any(own not in (1, wanted) for own, wanted in sizes):
            raise ValueError(
                f"a tensor mask has shape {list(self.shape)}; expected one that broadcasts to "
                f"[batch, heads, queries, keys] = {list(extent)}, whole on every rank"
            )

    def evaluate(self, grid: Grid) -> Tensor:
        tensor = grid.data[self.slot][(None,) * (4 - len(self.shape))]
        if 0 in tensor.stride():  # expanded, as a padding mask often is
            tensor = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
        if grid.ranges is not None:  # a view is many times faster than a gather
            pairs = zip(grid.ranges, tensor.shape, strict=True)
            cuts = [slice(r.start, r.stop, r.step) if n > 1 else slice(None) for r, n in pairs]
            return tensor[tuple(cuts)].to(grid.j.device)
        indices = [index.to(tensor.device) for index in (grid.b, grid.h, grid.i, grid.j)]
        return patterns.pick(tensor, indices).to(grid.j.device)


@dataclass(frozen=True)
class JoinedPattern(Pattern):
    """Additive masks add under `&`, and under `|` the larger wins; a bool counts as 0 or -inf."""

    first: Pattern
    operator: str
    second: Pattern

    def __repr__(self) -> str:
        return f"({self.first} {self.operator} {self.second})"

    @property
    def varies(self) -> tuple[int, int]:
        samples, heads = map(max, self.first.varies, self.second.varies)
        return samples, heads

    @property
    def residual(self) -> Pattern | None:
        first, second = self.first.residual, self.second.residual
        if self.operator == "|":
            return self if first or second else None
        return JoinedPattern(first, "&", second) if first and second else first or second

    def check(self, extent: Extent) -> None:
        self.first.check(extent)
        self.second.check(extent)

    def bands(self, extent: Extent, sample: int, head: int) -> list[Band]:
        join = bands.intersection if self.operator == "&" else bands.union
        return join(self.first.bands(extent, sample, head), self.second.bands(extent, sample, head))

    def evaluate(self, grid: Grid) -> Tensor:
        first, second = self.first.evaluate(grid), self.second.evaluate(grid)
        if first.dtype == second.dtype == torch.bool:
            return first & second if self.operator == "&" else first | second
        dtype = torch.promote_types(torch.promote_types(first.dtype, second.dtype), torch.float32)
        first, second = additive(first, dtype), additive(second, dtype)
        return first + second if self.operator == "&" else torch.maximum(first, second)


def leaves(pattern: Pattern) -> Iterator[Pattern]:
    """The patterns that `&` and `|` have joined into this one."""
    if isinstance(pattern, JoinedPattern):
        yield from leaves(pattern.first)
        yield from leaves(pattern.second)
    else:
        yield pattern


def split_blocks(residual: Pattern) -> tuple[DynamicBlocks, Pattern | None] | None:
    """A residual's one block mask, and what is visible whatever its values are.

    None if the residual also holds a tensor, a function or other blocks, and so needs a bias.
    """
    blocks, *others = [leaf for leaf in leaves(residual) if leaf.residual is not None]
    if others or not isinstance(blocks, DynamicBlocks):
        return None
    always = _with_blocks_hidden(residual)
    return None if always and always.varies[1] > 1 else (blocks, always)


def _with_blocks_hidden(pattern: Pattern) -> Pattern | None:
    if not isinstance(pattern, JoinedPattern):
        return None if isinstance(pattern, DynamicBlocks) else pattern
    first, second = _with_blocks_hidden(pattern.first), _with_blocks_hidden(pattern.second)
    if first and second:
        return JoinedPattern(first, pattern.operator, second)
    return None if pattern.operator == "&" else first or second


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)


def slots(spec: str) -> list[tuple[str, int]]:
    """Each word of a spec, and where its tensors start."""
    found, slot = [], 0
    for word in spec.split():
        found.append((word, slot))
        slot += _TENSOR_COUNTS.get(word, 1)
    return found


def read_mask(
    spec: str, data: Sequence[Tensor], queries: int | None = None, plan_blocks: bool = False
) -> Pattern:
    """The pattern of an encoding in postfix form, such as "causal documents &".

    Given the whole number of `queries`, a block mask with too few rows is taken as one rank's.
    With `plan_blocks`, every whole block mask is read on the host, wherever it is.
    """
    stack: list[Pattern] = []
    for word, slot in slots(spec):
        if word in ("&", "|"):
            stack[-2:] = [JoinedPattern(stack[-2], word, stack[-1])]
        elif word == "dense":
            stack.append(DensePattern(slot, tuple(data[slot].shape), data[slot].dtype))
        elif word == "blocks":
            stack.append(_blocks(slot, data[slot], data[slot + 1], queries, plan_blocks))
        elif word in ("function", "traced"):
            stack.append(FunctionPattern(slot))
        else:
            values = data[slot : slot + _TENSOR_COUNTS.get(word, 1)]
            stack.append(_structured(word, tuple(map(freeze, values))))
    return stack[0] if stack else Pattern()


def _blocks(slot: int, flags: Tensor, sizes: Tensor, queries: int | None, plan: bool) -> Pattern:
    (samples, heads, rows, columns), size = flags.shape, sizes.tolist()[0]
    if queries is not None and rows < (whole := math.ceil(queries / size)):
        return DynamicBlocks(slot, (samples, heads, whole, columns), size, own_rows=True)
    if plan or is_planned(flags):
        return _structured("blocks", (freeze(flags.cpu()), freeze(sizes)))
    blocks = DynamicBlocks(slot, (samples, heads, rows, columns), size)
    cover = coarse_cover(flags, size) if flags.device.type == "cpu" else None
    return blocks if cover is None else JoinedPattern(blocks, "&", cover)


@lru_cache(maxsize=32)
def _structured(word: str, values: tuple[Frozen, ...]) -> Pattern:
    if word == "all":
        return Pattern()
    if word == "causal":
        return patterns.WindowPattern(bands.FAR, 0)
    if word == "window":
        return patterns.WindowPattern(*(min(side, bands.FAR) for side in values[0].integers()))
    if word == "padding":
        return patterns.PaddingPattern(values[0], bands.FAR, 1)
    if word == "blocks":
        return patterns.BlockPattern(values[0], *values[1].integers())
    rows = list(ragged_rows(values[0]))
    bands.check_number(sum(map(len, rows)) // (1 if word == "documents" else 2))
    if word == "documents":
        if (shortest := min((length for row in rows for length in row), default=0)) < 0:
            raise ValueError(f"Documents lengths must not be negative, got {shortest}")
        return patterns.DocumentPattern.of(rows)
    spans = tuple(tuple(sorted(zip(row[::2], row[1::2], strict=True))) for row in rows)
    for start, end in (span for row in spans for span in row):
        if not 0 <= start <= end:
            raise ValueError(f"span {start, end} is out of range: expected 0 <= start <= end")
    return patterns.SpanPattern(spans)


def ragged_rows(ragged: Frozen) -> Iterator[list[int]]:
    """Rows stored as their number, their lengths and then their values."""
    values = iter(ragged.integers())
    for length in list(islice(values, next(values))):
        yield list(islice(values, length))
