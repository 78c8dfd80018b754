"""Read the structure of a transformers mask function, by calling it on symbols.

The call leaves a tree: `kv_idx > q_idx - 5` gives `("gt", "k", ("sub", "q", 5))`. A part that is
not recognised counts as all visible, and the function itself is then evaluated inside the tiles.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqweave import limits
from seqweave._torch.dispatch import assert_async
from seqweave.integrations.transformers.mask_copies import on_host
from seqweave.masks.mask import Causal, Documents, Mask, MaskMod, SlidingWindow, Spans

Tree = Any


def read(function: MaskMod, batch: int, first: int, stop: int) -> tuple[Mask | None, bool]:
    """A mask over keys `first` to `stop` that shows all that `function` does, and if no more.

    `None` shows everything.
    """
    if (tree := tree_of(function)) is None:
        return None, False
    reader = _Reader(batch, first, stop)
    return reader.mask(tree), reader.exact


def tree_of(function: MaskMod) -> Tree:
    """`None` unless it uses only operators and lookups, and so works on indices that broadcast."""
    indices: list[Any] = [_Symbol(name) for name in "bhqk"]
    try:
        with _Lookups():
            return function(*indices).tree  # type: ignore[attr-defined]
    except (AttributeError, TypeError):
        return None


def documents(starts: Tensor) -> Mask:
    """Documents that begin where `starts`, a bool `[batch, length]` on the host, is set."""
    lengths = _run_lengths(starts)
    return Documents(lengths[0] if len(lengths) == 1 else lengths)


def _run_lengths(starts: Tensor) -> Tensor:
    numbers = starts.cumsum(1) - starts[:, :1].long()
    lengths = torch.zeros_like(numbers).scatter_add(1, numbers, torch.ones_like(numbers))
    # While compiling, no shape may depend on a value.
    return lengths if torch.compiler.is_compiling() else lengths[:, : int(numbers.max()) + 1]


def _operator(name: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> _Symbol:
        trees = [each.tree if isinstance(each, _Symbol) else each for each in operands]
        return _Symbol((name, *trees))

    return apply


class _Symbol:
    device = None

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    __and__, __or__, __sub__ = _operator("and"), _operator("or"), _operator("sub")
    __le__, __lt__, __ge__ = _operator("le"), _operator("lt"), _operator("ge")
    __gt__, __eq__, __ne__ = _operator("gt"), _operator("eq"), _operator("ne")
    __abs__, __floordiv__, __neg__ = _operator("abs"), _operator("div"), _operator("neg")
    __add__, __mod__, __invert__ = _operator("add"), _operator("mod"), _operator("not")

    def new_ones(self, shape: Any, dtype: torch.dtype) -> _Symbol:
        return _Symbol("all")

    def new_zeros(self, shape: Any, dtype: torch.dtype) -> _Symbol:
        return _Symbol("none")

    def to(self, device: None) -> _Symbol:
        return self

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no truth value")


class _Lookups(TorchFunctionMode):
    """`table[b, q]` gives `("at", table, "b", "q")`. The compiler shows that only to a mode."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.__getitem__:
            raise TypeError("only lookups are followed")
        table, index = args
        return _operator("at")(table, *(index if isinstance(index, tuple) else [index]))


class _Reader:
    def __init__(self, batch: int, first: int, stop: int) -> None:
        self.batch, self.first, self.stop = batch, first, stop
        self.exact = True

    def mask(self, tree: Tree, within: Tensor | None = None) -> Mask | None:
        """`within` marks the starts of the documents to which the result will be confined."""
        match tree:
            case "all" | ("ge", "q", 0):
                return None
            case ("or", "none", only):
                return self.mask(only, within)
            case ("or", left, right):
                first, second = self.mask(left, within), self.mask(right, within)
                return None if first is None or second is None else first | second
            case ("and", ("eq", rows, keys), ("ge", again, 0)) if _alike(rows, again, "q"):
                return self._spans(rows, keys)
            case ("and", left, ("eq", one, other)):
                starts = self._starts(*((one, other) if _alike(one, other, "k") else (other, one)))
                own = None if starts is None else documents(starts)
                return both(self.mask(left, within if starts is None else starts), own)
            case ("and", left, right):
                return both(self.mask(left, within), self.mask(right, within))
            case ("le", k, q) if self._are_positions(q, k, within):
                return Causal()
            case ("gt", k, ("sub", q, int(window))) if window > 0:
                if self._are_positions(q, k, within):
                    return SlidingWindow(window - 1, limits.TOKENS)
            case ("le", ("abs", ("sub", q, k)), int(window)) if self._are_positions(q, k, within):
                return SlidingWindow(window, window)
        self.exact = False
        return None

    def _are_positions(self, q: Tree, k: Tree, within: Tensor | None) -> bool:
        """Whether they are the indices, or within each document count up as the indices do."""
        match q, k:
            case "q", "k":
                return True
        positions = None if within is None else self._per_key(q, k)
        return positions is not None and holds((positions.diff() == 1) | within[:, 1:])  # type: ignore[index]

    def _starts(self, q: Tree, k: Tree) -> Tensor | None:
        """Where each group of equal numbers starts, if each is one run."""
        groups = self._per_key(q, k)
        if groups is not None and holds(groups.diff() >= 0):
            return groups.diff(prepend=groups[:, :1] - 1) != 0
        self.exact = False
        return None

    def _spans(self, q: Tree, k: Tree) -> Mask | None:
        """The groups with a number that is not negative, if each is one run."""
        groups = self._per_key(q, k)
        if groups is not None:
            starts = groups.diff(prepend=groups[:, :1] - 1) != 0
            new = groups[:, 1:] > groups.cummax(1).values[:, :-1]
            if holds(new | ~starts[:, 1:] | (groups[:, 1:] < 0)):
                lengths = _run_lengths(starts)
                ends = lengths.cumsum(1)
                counted = groups.gather(1, ends - 1) >= 0
                return Spans(torch.stack([ends - lengths * counted, ends], dim=2))
        self.exact = False
        return None

    def _per_key(self, q: Tree, k: Tree) -> Tensor | None:
        """`[batch, keys]` on the host, if both trees apply one function to their index."""
        values = self._evaluate(k) if _alike(q, k, "k") else None
        return values.expand(self.batch, -1) if isinstance(values, Tensor) else None

    def _evaluate(self, tree: Tree) -> Any:
        match tree:
            case int():
                return tree
            case "k":
                return torch.arange(self.first, self.stop, device="cpu")[None]
            case ("at", table, "b"):
                return on_host(table)[: self.batch, None]
            case ("at", table, "b", "k") if not table.dtype.is_floating_point:
                return on_host(table)[: self.batch, self.first : self.stop].long()
            case ("sub" | "div" as name, left, right):
                left, right = self._evaluate(left), self._evaluate(right)
                if left is not None and right is not None:
                    return left - right if name == "sub" else left // right
        return None


def _alike(of_query: Tree, other: Tree, index: str) -> bool:
    """Whether `other` is the first tree with `index` in place of the query's, its only index."""
    if isinstance(of_query, Tensor) or isinstance(other, Tensor):
        return of_query is other
    if isinstance(of_query, tuple) and isinstance(other, tuple):
        pairs = zip(of_query, other, strict=False)
        return len(of_query) == len(other) and all(_alike(*pair, index) for pair in pairs)
    return of_query != "k" and other == (index if of_query == "q" else of_query)


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """`first & second`, where `None` shows everything."""
    return second if first is None else first if second is None else first & second


def holds(everywhere: Tensor) -> bool:
    """Whether it is all true. Compiled code cannot branch on that, so there it has to be."""
    if torch.compiler.is_compiling():
        assert_async(everywhere.all(), "seqweave cannot compile so irregular an attention mask")
        return True
    return bool(everywhere.all())
