"""The masks that users build. Every constructor here can be traced by `torch.compile`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from seqweave import host_copies, limits
from seqweave.encoding import freeze, handle_of, integers, target_of
from seqweave.masks.expressions import read_mask, slots
from seqweave.masks.patterns import Pattern

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_OPAQUE = ("dense", "function", "traced")


class Mask:
    """Which query may see which key, in global positions. Masks combine with `&` and `|`.

    Where queries and keys differ in number, row `i` has position `p = i + keys - queries`. This is
    the base class of `Causal`, `SlidingWindow`, `Documents`, `Spans`, `KeyPadding`, `BlockSparse`
    and `MaskFunction`: use it in annotations and `isinstance`, and build one of those.
    """

    # Not a dataclass: FSDP would rebuild one from its fields, and move their tensors.
    def __init__(
        self, spec: str, data: tuple[Tensor, ...], traced: tuple[MaskMod, ...] = ()
    ) -> None:
        self.spec, self.data = spec, data
        self.traced = traced  # functions met while tracing, which the graph must evaluate
        if not torch.compiler.is_compiling() and all(type(each) is Tensor for each in data):
            self.pattern()  # refuse bad values here, where the traceback helps

    def pattern(self) -> Pattern:
        return read_mask(self.spec, self.data)

    def structure(self) -> Mask:
        """This mask with its tensors, functions and blocks on a device taken as all visible."""
        words: list[str] = []
        data: list[Tensor] = []
        found = slots(f"{self.spec} end")
        for (word, slot), (_, stop) in pairwise(found):
            opaque = self._is_opaque(word, slot)
            words.append("all" if opaque else word)
            data += [] if opaque else self.data[slot:stop]
        return Mask(" ".join(words), tuple(data))

    def _is_opaque(self, word: str, slot: int) -> bool:
        return word in _OPAQUE or (word == "blocks" and self.data[slot].device.type != "cpu")

    def __and__(self, other: Mask | Tensor) -> Mask:
        return _join(self, "&", as_mask(other))

    def __or__(self, other: Mask | Tensor) -> Mask:
        return _join(self, "|", as_mask(other))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), keywords: Any = None
    ) -> Any:
        """`tensor & mask`. The compiler does not fall back on `__rand__` as Python does."""
        if function in (operator.and_, Tensor.__and__):
            return as_mask(operands[0]) & operands[1]
        if function in (operator.or_, Tensor.__or__):
            return as_mask(operands[0]) | operands[1]
        return NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value: combine masks with & and |, not `and`, `or`")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return repr(self.pattern())

    def _identity(self) -> tuple[object, ...]:
        words = slots(self.spec)
        opaque = [
            id(target_of(self.data[slot]).func if word == "function" else self.data[slot])
            for word, slot in words
            if self._is_opaque(word, slot)
        ]
        on_host = [self.data[slot] for word, slot in words if word == "blocks"]
        return self.pattern(), *opaque, *(freeze(flags) for flags in on_host if flags.is_cpu)


class Causal(Mask):
    """The query at `p` sees key `j` when `j <= p`."""

    def __init__(self) -> None:
        super().__init__("causal", ())


class SlidingWindow(Mask):
    """The query at `p` sees key `j` when `p - left <= j <= p + right`.

    Args:
        left: How many earlier keys are visible.
        right: How many later keys are visible. With 0 the window is causal.

    Raises:
        ValueError: If a side is negative or not an integer.
    """

    def __init__(self, left: int, right: int = 0) -> None:
        limits.check_count("SlidingWindow's left", left, 0, 2**63 - 1)
        limits.check_count("SlidingWindow's right", right, 0, 2**63 - 1)
        super().__init__("window", (integers([left, right]),))


class Documents(Mask):
    """Tokens see their own packed document.

    Args:
        lengths: One list of lengths, or one for each sample. Each sums to the number of keys.

    Raises:
        ValueError: If a length is negative or not an integer.
    """

    def __init__(self, lengths: Sequence[int] | Sequence[Sequence[int]] | Tensor) -> None:
        super().__init__("documents", (_ragged("Documents lengths", lengths, ()),))


class Spans(Mask):
    """Tokens in one half-open `(start, end)` span see each other.

    Args:
        spans: One list of spans for each sample, or one for all. Spans may overlap or be empty.

    Raises:
        ValueError: If a span is not two integers with `0 <= start <= end`.
    """

    def __init__(self, spans: Sequence[Sequence[tuple[int, int]]] | Tensor) -> None:
        super().__init__("spans", (_ragged("Spans", spans, (2,)),))


class KeyPadding(Mask):
    """Key `j` of sample `b` is visible where `valid[b, j]`.

    Args:
        valid: Bool `[batch, keys]`, over the keys of all ranks. It is copied to the CPU.

    Raises:
        ValueError: If it has another dtype or number of dimensions.
    """

    def __init__(self, valid: Tensor) -> None:
        flags = _flags("KeyPadding takes a bool [batch, keys] tensor", valid, (2,))
        super().__init__("padding", (host_copies.on_host(flags).clone()[:, None, None],))


class BlockSparse(Mask):
    """Row `i` sees key `j` where `blocks[..., i // block_size, j // block_size]`.

    Blocks on an accelerator stay there, as data for the kernel, and may be new at every call.
    If the blocks are on the CPU, keys that they hide are not sent.

    Args:
        blocks: Bool `[(batch), (heads), query blocks, key blocks]`, which is copied. Each rank may
            instead give only the rows of the blocks in which it has a query, in ascending order.
        block_size: The number of queries, and of keys, in a block. The last ones may be short.

    Raises:
        ValueError: If the blocks have another dtype or number of dimensions, or are too many, or
            the size is not positive.
    """

    def __init__(self, blocks: Tensor, block_size: int) -> None:
        limits.check_count("block_size", block_size, 1, limits.TOKENS)
        wanted = "BlockSparse takes a bool [(batch), (heads), query blocks, key blocks] tensor"
        flags = _flags(wanted, blocks, (2, 3, 4))
        if flags.numel() > limits.BLOCKS:
            raise ValueError(
                f"BlockSparse takes at most {limits.BLOCKS:,} blocks, got {list(flags.shape)}; "
                "use larger blocks, or one mask for all heads"
            )
        flags = flags[(None,) * (4 - flags.dim())].clone(memory_format=torch.contiguous_format)
        super().__init__("blocks", (flags, integers([block_size, block_size])))


class MaskFunction(Mask):
    """Row `i` sees key `j` where `fn(b, h, i, j)`.

    Args:
        fn: Takes int64 tensors of global indices, which broadcast, and gives a bool tensor. It
            must give the same answer in backward as in forward.

    Raises:
        ValueError: If it is not callable.
    """

    def __init__(self, fn: MaskMod) -> None:
        if not callable(fn):
            raise ValueError(f"MaskFunction takes a function of (b, h, i, j), got {fn!r}")
        if torch.compiler.is_compiling():
            super().__init__("traced", (integers([0]),), (fn,))
        else:
            super().__init__("function", (handle_of(partial(fn)),))


def as_mask(value: Mask | Tensor) -> Mask:
    if isinstance(value, Tensor):
        return Mask("dense", (value,))
    if not isinstance(value, Mask):
        raise ValueError(f"expected a seqweave mask or a tensor, got {type(value).__name__}")
    return value


def evaluate_traced(mask: Mask, extent: Sequence[int], device: torch.device) -> Mask:
    """Replace each function that was met while tracing by the bool tensor it gives."""
    indices = [
        torch.arange(size, device=device).view([-1 if dim == axis else 1 for dim in range(4)])
        for axis, size in enumerate(extent)
    ]
    data = list(mask.data)
    traced_slots = [slot for word, slot in slots(mask.spec) if word == "traced"]
    for slot, fn in zip(traced_slots, mask.traced, strict=True):
        data[slot] = fn(*indices)
    return Mask(mask.spec.replace("traced", "dense"), tuple(data))


def _join(first: Mask, symbol: str, second: Mask) -> Mask:
    spec = f"{first.spec} {second.spec} {symbol}"
    if len(spec.split()) >= 2 * limits.TERMS:
        raise ValueError(
            f"at most {limits.TERMS} masks can be joined; put many spans into one Spans, "
            "or state the rule as a MaskFunction"
        )
    return Mask(spec, first.data + second.data, first.traced + second.traced)


def _flags(wanted: str, tensor: Tensor, ranks: tuple[int, ...]) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{wanted}, got {type(tensor).__name__}")
    if tensor.dtype != torch.bool or tensor.dim() not in ranks:
        raise ValueError(f"{wanted}, got {tensor.dtype} of shape {list(tensor.shape)}")
    return tensor


def _depth(values: Any) -> int:
    if isinstance(values, (list, tuple)):
        return 1 + max([_depth(value) for value in values[:1]], default=0)
    return 0 if isinstance(values, int) else getattr(values, "ndim", 0)


def _ragged(name: str, values: Any, item_shape: tuple[int, ...]) -> Tensor:
    """One list of items, or one for each sample: their number, their lengths, their values."""
    wanted = f"{name} must be a list of {'(start, end) pairs' if item_shape else 'integers'}"
    if isinstance(values, Tensor):  # at once, and not row by row
        values = host_copies.on_host(values)
    first_is_empty = _depth(values) > 1 and len(values) > 0 and len(values[0]) == 0
    per_sample = first_is_empty or _depth(values) > 1 + len(item_shape)
    rows = []
    for row in values if per_sample else [values]:
        try:
            items = row if isinstance(row, Tensor) else torch.tensor(row, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{wanted}, or one such list per sample: {error}") from error
        fits = items.dim() > 0 and items.shape[1:] == item_shape and not items.is_floating_point()
        if not fits and items.numel() > 0:
            raise ValueError(f"{wanted}, or one such list per sample; got {row!r}")
        rows.append(host_copies.on_host(items).flatten().long())
    return torch.cat([integers([len(rows)] + [row.numel() for row in rows]), *rows])
