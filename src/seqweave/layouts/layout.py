"""The layouts that users build. Every constructor here can be traced by `torch.compile`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from seqweave import limits
from seqweave.encoding import integers
from seqweave.layouts.placements import Placement, read_layout
from seqweave.masks.mask import Mask, as_mask


class Layout:
    """Which of a sequence's `length` tokens each rank holds. Build one with a class method.

    Any length works, and nothing is padded. A rank holds its tokens in order of position.
    In each method, `length` counts the whole sequence and `ranks` is `cp.size`. All raise
    `ValueError` for a count that is negative, not an integer, or past its limit.
    """

    def __init__(
        self, length: int, sizes: tuple[int, ...], spec: str, data: tuple[Tensor, ...]
    ) -> None:
        self._length, self._sizes, self.spec, self.data = length, sizes, spec, data
        if not torch.compiler.is_compiling():
            self.placement()  # refuse bad values here, where the traceback helps

    @property
    def length(self) -> int:
        return self._length

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many tokens each rank holds."""
        return self._sizes

    @property
    def ranks(self) -> int:
        return len(self.sizes)

    def placement(self) -> Placement:
        return read_layout(self.spec, self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.placement() == other.placement()

    def __hash__(self) -> int:
        return hash(self.placement())

    def __repr__(self) -> str:
        return self.placement().name

    @classmethod
    def contiguous(cls, length: int, ranks: int) -> Layout:
        """One run each, sized as by `torch.tensor_split`."""
        return cls(length, _even_sizes(length, ranks), "contiguous", (integers([length, ranks]),))

    @classmethod
    def from_sizes(cls, sizes: Sequence[int]) -> Layout:
        """One run each, of the given sizes."""
        sizes = tuple(sizes.tolist() if isinstance(sizes, Tensor) else sizes)
        for size in sizes:
            limits.check_count("each size", size, 0, limits.TOKENS)
        _check(sum(sizes), len(sizes))
        return cls(sum(sizes), sizes, "sizes", (integers(sizes),))

    @classmethod
    def zigzag(cls, length: int, ranks: int) -> Layout:
        """A head and a tail run each, which balances causal work."""
        return cls(length, _even_sizes(length, ranks), "zigzag", (integers([length, ranks]),))

    @classmethod
    def striped(cls, length: int, ranks: int, block: int = 1) -> Layout:
        """Blocks of `block` tokens, to each rank in turn."""
        _check(length, ranks)
        limits.check_count("block", block, 1, limits.TOKENS)
        turns, rest = length // (block * ranks), length % (block * ranks)
        sizes = [turns * block + min(max(rest - rank * block, 0), block) for rank in range(ranks)]
        return cls(length, tuple(sizes), f"striped:{block}", (integers([length, ranks, block]),))

    @classmethod
    def balanced(cls, length: int, ranks: int, mask: Mask | Tensor | None) -> Layout:
        """Near-equal work under `mask`, with little traffic, and the sizes of `contiguous`.

        Tensors and functions within the mask count as all visible.
        """
        if mask is None:
            return cls.contiguous(length, ranks)
        sizes, mask = _even_sizes(length, ranks), as_mask(mask).structure()
        return cls(length, sizes, f"balanced:{mask.spec}", (integers([length, ranks]), *mask.data))

    @classmethod
    def replicated(cls, length: int, ranks: int) -> Layout:
        """Every token on every rank."""
        _check(length, ranks)
        return cls(length, (length,) * ranks, "replicated", (integers([length, ranks]),))

    @classmethod
    def concat(cls, *layouts: Layout) -> Layout:
        """Sequences joined; each rank holds its parts in that order.

        Raises:
            ValueError: There is no layout, or they are for different numbers of ranks.
        """
        if len(layouts) == 0 or not all(isinstance(layout, Layout) for layout in layouts):
            raise ValueError(f"Layout.concat takes one or more layouts, got {layouts!r}")
        ranks = [layout.ranks for layout in layouts]
        if min(ranks) != max(ranks):
            raise ValueError(f"Layout.concat needs layouts of equally many ranks, got {ranks}")
        parts = sum(layout.spec.count(",") + 1 for layout in layouts)
        limits.check_count("the number of joined layouts", parts, 1, limits.PARTS)
        length = sum(layout.length for layout in layouts)
        _check(length, ranks[0])
        return cls(
            length,
            tuple(sum(layout.sizes[rank] for layout in layouts) for rank in range(ranks[0])),
            ",".join([layout.spec for layout in layouts]),
            tuple(tensor for layout in layouts for tensor in layout.data),
        )


def _check(length: int, ranks: int) -> None:
    limits.check_count("a layout's length", length, 0, limits.TOKENS)
    limits.check_count("a layout's number of ranks", ranks, 1, limits.RANKS)


def _even_sizes(length: int, ranks: int) -> tuple[int, ...]:
    _check(length, ranks)
    return tuple((length + ranks - 1 - rank) // ranks for rank in range(ranks))
