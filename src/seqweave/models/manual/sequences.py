"""The sequences that a plan has split in one forward pass, and which of them a tensor holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch, scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models.inputs import check_same_inputs
from seqweave.models.manual.forward_pass import ForwardPass, Placed
from seqweave.nested import leaves


class PlannedCall(ForwardPass):
    """A tensor's length tells which sequence it is a shard of.

    A length that fits none is that of a whole tensor, such as a cross-attention's text. Where
    lengths could mislead, the ranks compare them, and if need be the values.
    """

    def __init__(
        self, cp: ContextParallel, layout: Layout | None, arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(cp, layout)
        self.is_split = False
        self.finished = False  # what follows is a replay, which changes nothing
        self.lengths: tuple[int, ...] = ()
        self._whole_lengths = [
            size
            for each in leaves(arguments)
            if isinstance(each, Tensor)
            for size in (each.shape[:-1] if each.is_floating_point() else each.shape)
        ]

    def split(self, tensor: Tensor, dim: int) -> Tensor:
        length = tensor.size(dim)
        if not self.lengths:
            scope.assign(self, "attended", False)
        if length not in self.lengths:
            scope.assign(self, "lengths", (*self.lengths, length))
        if not self.finished:
            scope.assign(self, "is_split", True)
        if self.cp.size > 1 and tensor.requires_grad and torch.is_grad_enabled():
            return _Split.apply(tensor, self.cp, self._layout(length), dim)
        return self.cp.shard(tensor, self._layout(length), dim=dim)

    def gather(self, tensor: Tensor, dim: int, path: str) -> Tensor:
        (layout,) = self._recognise([tensor], dim, self._candidates(ordered=True), by_value=False)
        if layout is None:
            raise ValueError(
                f"the Gather at {path!r} got {tensor.size(dim)} tokens in dimension {dim}, "
                f"which is no shard of the lengths that were split, {list(self.lengths)}"
            )
        scope.assign(self, "is_split", False)
        return self.cp.unshard(tensor, layout, dim=dim)

    def holds(self, length: int) -> bool:
        return any(each.sizes[self.cp.rank] == length for each in self._candidates(ordered=False))

    def place(self, query: Tensor, key: Tensor, dim: int, ordered: bool) -> Placed:
        # Without an order, whole tensors may pass for shards: repeating every key leaves a softmax
        # as it was.
        layout, kv_layout = self._recognise([query, key], dim, self._candidates(ordered), ordered)
        if kv_layout is None:
            self._check_whole("key", key)
            if layout is None or not ordered:
                return None, None, None
            return self.cp, layout, Layout.replicated(key.size(dim), self.cp.size)
        if layout is None:
            self._check_whole("query", query)
            layout = Layout.replicated(query.size(dim), self.cp.size)
        return self.cp, layout, kv_layout

    def place_sdpa(
        self, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool
    ) -> tuple[Placed, Tensor | None]:
        keys = key.size(-2)
        if mask is None and not is_causal and self.cp.check:
            sizes = _all_sizes(self._candidates(ordered=False))
            if keys not in sizes:
                self._check_whole("key", key)
                return (None, None, None), None
            if query.size(-2) in sizes:
                return (self.cp, None, None), None  # the call itself exchanges the lengths
        of_own_keys = mask is not None and (1, *mask.shape)[-2:] == (1, keys)
        ordered = is_causal or (mask is not None and not of_own_keys)
        cp, layout, kv_layout = self.place(query, key, -2, ordered)
        if mask is not None and of_own_keys and cp is not None:
            mask = cp.unshard(mask, kv_layout, dim=-1)
        return (cp, layout, kv_layout), mask

    def _layout(self, length: int) -> Layout:
        if self.layout is not None and self.layout.length == length:
            return self.layout
        return Layout.contiguous(length, self.cp.size)

    def _candidates(self, ordered: bool) -> list[Layout]:
        """Each split sequence, and each pair of them joined. Lengths do not tell a pair's order."""
        singles = [self._layout(length) for length in self.lengths]
        if ordered:
            return singles
        return singles + [Layout.concat(a, b) for i, a in enumerate(singles) for b in singles[i:]]

    def _recognise(
        self, tensors: list[Tensor], dim: int, candidates: list[Layout], by_value: bool
    ) -> list[Layout | None]:
        """The layout of which each tensor is this rank's shard, or None.

        Every condition for an exchange comes out the same on all ranks.
        """
        cp, sizes = self.cp, _all_sizes(candidates)
        lengths = [each.size(dim) for each in tensors]
        known, whole = {cp.rank: lengths}, [False] * len(tensors)
        if cp.size > 1 and any(length in sizes for length in lengths):
            coincide = any(length in sizes for length in self._whole_lengths)
            if not torch.compiler.is_compiling() and _may_disagree(candidates, coincide, cp.check):
                known = dict(
                    enumerate(self.cp._all_gather(torch.tensor(lengths, device="cpu")).tolist())
                )
            if coincide and by_value:
                whole = self._same_on_all(tensors)
        found = []
        for which in range(len(tensors)):
            fitting = [
                each
                for each in candidates
                if all(each.sizes[rank] == theirs[which] for rank, theirs in known.items())
            ]
            found.append(fitting[0] if fitting and not whole[which] else None)
        return found

    def _same_on_all(self, tensors: list[Tensor]) -> list[bool]:
        values = [each.detach().float() for each in tensors]
        sums = self.cp._all_gather(
            torch.stack([torch.stack([v.sum(), v.abs().sum()]) for v in values])
        )
        same = (sums == sums[0]).all(2).all(0)
        if not torch.compiler.is_compiling():
            return same.tolist()
        # A graph cannot branch on the answer.
        _torch.dispatch.assert_async(
            ~same.any(), "a whole sequence has a shard's length; run it eagerly"
        )
        return [False] * len(tensors)

    def _check_whole(self, name: str, tensor: Tensor) -> None:
        if self.lengths:
            where = scope.state.scope.where
            taken = "taken as whole, as its length is no shard of a single split sequence"
            check_same_inputs(self.cp, {f"{name} of attention{where} ({taken})": tensor})


class _Split(torch.autograd.Function):
    """What comes before it sees one device's gradient, which is the mean of the ranks'."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, cp: ContextParallel, layout: Layout, dim: int) -> Tensor:
        ctx.cp, ctx.layout, ctx.dim = cp, layout, dim
        return cp.shard(whole, layout, dim=dim)

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.cp.unshard(rows / ctx.cp.size, ctx.layout, dim=ctx.dim), None, None, None


def _all_sizes(layouts: list[Layout]) -> list[int]:
    return [size for each in layouts for size in each.sizes]


def _may_disagree(candidates: list[Layout], coincide: bool, check: bool) -> bool:
    """Whether ranks that each go by their own length could pick different layouts."""
    if all(min(each.sizes) == max(each.sizes) for each in candidates):
        return False
    by_rank = zip(*[each.sizes for each in candidates], strict=True)
    return check or coincide or any(len(set(own)) < len(own) for own in by_rank)
