"""Running totals of partial results, kept in float32 (float64 for float64)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seqweave.backends.merges import fused_merge
from seqweave.backends.protocol import cast
from seqweave.backends.selections import Picked, Selection, Sliced


def merge_(out: Tensor, lse: Tensor, new_out: Tensor, new_lse: Tensor) -> None:
    """Make `out` and `lse` attention over their keys and the new ones. LSEs are [..., 1]."""
    if out.dtype == torch.float32 and out.numel() and (fused := fused_merge(out.device)):
        fused(out, lse, new_out, new_lse)
        return
    # On a dense copy the CPU takes the same vector path whatever the shard around these rows,
    # which keeps replicated rows bit-identical.
    old_lse, new_lse = lse.contiguous(), new_lse.contiguous()
    weight = torch.sigmoid(new_lse - old_lse).nan_to_num_(0)  # NaN: neither has seen a key
    out.lerp_(cast(new_out, out.dtype), weight)
    lse.copy_(torch.logaddexp(old_lse, new_lse))


def merged_output(outs: Tensor, lses: Tensor) -> Tensor:
    """Attention over the keys of all pieces, from [batch, pieces, tokens, heads, size] results."""
    weights = lses.softmax(1).nan_to_num_(0)  # NaN: no piece has seen a key
    return (outs * weights).sum(1)


class GradAccumulator:
    """[batch, tokens, heads, size] tensors, one for each of `sizes`, that start at zero."""

    def __init__(
        self, shape: Sequence[int], sizes: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shape, self.sizes, self.dtype, self.device = tuple(shape), sizes, dtype, device
        self._tensors: list[Tensor] | None = None

    def tensors(self) -> list[Tensor]:
        if self._tensors is None:
            self._tensors = self._initial()
        return self._tensors

    def add(self, where: Selection, parts: Sequence[Tensor], keep: bool = True) -> None:
        """With `keep`, it may keep the parts and write to them."""
        whole = keep and isinstance(where, Sliced) and parts[0].shape[:3] == self.shape
        if self._tensors is None and whole:
            self._tensors = list(parts)
        else:
            self._add(where, self._writable(), parts)

    def add_pieces(self, where: Selection, step: int, parts: Sequence[Tensor]) -> None:
        """Add [batch, pieces, tokens, heads, size] parts, whose pieces are `step` heads apart."""
        _, pieces, _, heads, _ = parts[0].shape
        if not step:
            return self.add(where, self._summed(parts))
        totals = self._writable()
        for piece in range(pieces):
            own = where.heads[piece * step :][:heads]
            there = (
                where._replace(heads=own)
                if isinstance(where, Sliced)
                else replace(where, heads=own)
            )
            self._add(there, totals, [part[:, piece] for part in parts])
        return None

    def unset(self, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """The totals, for a caller that will write every element of them once."""
        if self._tensors is None:
            self._tensors = [
                torch.empty((*self.shape, size), dtype=dtype, device=self.device)
                for size, dtype in zip(self.sizes, dtypes, strict=False)
            ]
        return self._tensors

    def _writable(self) -> list[Tensor]:
        self._tensors = [cast(total, self.dtype).contiguous() for total in self.tensors()]
        return self._tensors

    def _summed(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [part.sum(1, dtype=self.dtype) for part in parts]

    def _initial(self) -> list[Tensor]:
        shapes = [(*self.shape, size) for size in self.sizes]
        return [torch.zeros(shape, dtype=self.dtype, device=self.device) for shape in shapes]

    def _add(self, where: Selection, totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        for total, part in zip(totals, parts, strict=True):
            where.add_to(total, part)


class OnlineSoftmax(GradAccumulator):
    """An output and its LSE, over the keys seen so far."""

    def _initial(self) -> list[Tensor]:
        out, lse = super()._initial()
        return [out, lse.fill_(-math.inf)]

    def _summed(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [merged_output(*parts), parts[1].logsumexp(1)]

    def _add(self, where: Selection, totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        if isinstance(where, Sliced):
            merge_(where.take(totals[0]), where.take(totals[1]), *parts)
            return
        where, parts = where.unpadded, [where.without_padding(part) for part in parts]
        out, lse = (where.take(total) for total in totals)
        merge_(out, lse, *(parts if where.distinct else _merge_repeats(where, *parts)))
        where.put(totals[0], out)
        where.put(totals[1], lse)


def _merge_repeats(where: Picked, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Give every pick of a row the merged result of all its picks."""
    slots, outs, lses = where.slots, out.flatten(0, 1), lse.flatten(0, 1)
    peak = lses.scatter_reduce(0, slots[:, None, None].expand_as(lses), lses, "amax")[slots]
    weight = torch.where(lses == -math.inf, 0, (lses - peak).exp())
    total = torch.zeros_like(weight).index_add_(0, slots, weight)[slots]
    shares = outs * (weight / total.clamp(min=1))  # the peak's own weight is 1
    merged = torch.zeros_like(shares).index_add_(0, slots, shares).index_select(0, slots)
    return merged.view(out.shape), (peak + total.log()).view(lse.shape)
