"""Find out by experiment whether code that seqweave cannot see into treats each token alone.

The code runs on made-up values of the shard's shape, and never on the whole sequence. A sample of
the tokens must give the same results among all the others, when those others change, alone in
another order, and in two parts. So must its gradients. The code must draw no random numbers and
keep no statistics.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.sharded.isolation import SMALL, isolated
from seqweave.sharded.settings import Settings

# In place of a result's dimension of tokens:
SUMMED = -1  # the ranks' results add up to the whole's
AVERAGED = -2  # over the tokens, or over those whose label is not negative
EMPTY = -3

_SAMPLE = 48  # tokens
_LOUDER = 256  # times; some kernels mix tokens only if one has an outlier, as LLM.int8 does

# Takes a tensor for each operand, and gives the tensors among the code's results.
Code = Callable[[Sequence[Tensor]], list[Tensor]]


class Operand(NamedTuple):
    tensor: Tensor
    dim: int | None  # of the tokens, if it has them
    requires_grad: bool
    writable: bool  # a write would reach a shard, and not a part of a whole tensor


class _Trial(NamedTuple):
    rows: Tensor  # int64 [tokens of the trial]
    leaves: list[Tensor]
    results: list[Tensor]


def result_dims(code: Code, operands: Sequence[Operand], settings: Settings) -> list[int] | None:
    """How each result depends on the tokens, or None if the code may mix them."""
    with isolated(settings) as has_effects:
        try:
            found = _Experiment(code, operands).result_dims()
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # it does not take these shapes or values
            return None
        return None if has_effects() else found


def counted(tensors: Sequence[Tensor], dims: Sequence[int | None]) -> Tensor:
    """The divisor of an `AVERAGED` result."""
    per_token = [(each, dim) for each, dim in zip(tensors, dims, strict=True) if dim is not None]
    labels = [each for each, _ in per_token if each.dtype == torch.int64]
    first, dim = per_token[0]
    return (
        (labels[0] >= 0).sum() if labels else first.new_full((), first.size(dim), dtype=torch.int64)
    )


def shows_what_counts(operands: Sequence[Operand]) -> bool:
    """Whether a mean is known to skip just the negative labels.

    Until one occurs, it might skip none, or another label, or what a mask hides.
    """
    per_token = [each.tensor for each in operands if each.dim is not None]
    discrete = [each for each in per_token if not each.is_floating_point()]
    return not discrete or (len(discrete) == 1 and _has_negative_labels(discrete[0]))


def _has_negative_labels(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int64 and bool((tensor < 0).any())


class _Experiment:
    def __init__(self, code: Code, operands: Sequence[Operand]) -> None:
        self.code, self.random = code, torch.Generator("cpu").manual_seed(0)
        self.operands = [each._replace(tensor=self._varied(each.tensor)) for each in operands]
        self.dims = [each.dim for each in operands]
        self.tokens = next(each.tensor.size(each.dim) for each in operands if each.dim is not None)
        self.precision = max(_precision(each.tensor) for each in operands)

    def _varied(self, tensor: Tensor) -> Tensor:
        """Of the same signs. Zeros or ones, as a new layer has, could hide what it will do."""
        if (
            not tensor.is_floating_point()
            or tensor.element_size() == 1
            or type(tensor.data) is not Tensor
        ):
            return tensor
        varied = tensor.detach().masked_fill(tensor == 0, 0.02)
        for dim, size in enumerate(tensor.shape):
            factors = torch.rand(size, generator=self.random, device="cpu") * 0.5 + 0.75
            varied *= _along(factors, dim, varied)
        return varied

    def result_dims(self) -> list[int] | None:
        order = torch.randperm(self.tokens, generator=self.random, device="cpu")
        sample, others = order.tensor_split([min(_SAMPLE, self.tokens - 1)])
        self._relabel(sample[-max(len(sample) // 4, 1) :])
        alone = self._trial(sample)
        parts = [self._trial(each) for each in sample.tensor_split([max(len(sample) // 3, 1)])]
        found = [self._dim_of(index, alone, parts) for index in range(len(alone.results))]
        if not self._gradients_match(found, alone, parts):
            return None
        kept = [each for each, dim in zip(alone.results, found, strict=True) if dim >= 0]
        among = self._among_all(sample, found, others, 1)
        disturbed = self._among_all(sample, found, others, _LOUDER)
        triples = zip(kept, among, disturbed, strict=True)
        same = all(_close(b, a, self.precision) and _close(c, b, 1e-5) for a, b, c in triples)
        return found if same else None

    def _relabel(self, ignored: Tensor) -> None:
        """A shard's own labels may all be negative, or none of those in the sample."""
        for index, (tensor, dim, _, _) in enumerate(self.operands):
            if dim is not None and _has_negative_labels(tensor):
                labels = tensor.clamp(min=0).index_fill(dim, ignored.to(tensor), tensor.min())
                self.operands[index] = self.operands[index]._replace(tensor=labels)

    def _trial(self, rows: Tensor) -> _Trial:
        leaves, given = [], []
        for tensor, dim, requires_grad, _ in self.operands:
            wanted = requires_grad and torch.is_grad_enabled()
            leaf = tensor if dim is None else tensor.index_select(dim, rows.to(tensor.device))
            leaves.append(leaf.detach().requires_grad_() if wanted else leaf)
            copied = dim is not None or (type(leaf) is Tensor and leaf.numel() <= SMALL)
            given.append(leaves[-1].clone() if copied else leaves[-1])  # kernels may write
        results = self.code(given)
        for operand, leaf, each in zip(self.operands, leaves, given, strict=True):
            if not operand.writable and each is not leaf and not each.equal(leaf):
                raise ValueError("it writes to a whole tensor")
        return _Trial(rows, leaves, results)

    def _dim_of(self, index: int, alone: _Trial, parts: list[_Trial]) -> int:
        whole, first, second = (each.results[index].detach() for each in (alone, *parts))
        if whole.shape != first.shape:
            dim = next(dim for dim, size in enumerate(whole.shape) if size != first.size(dim))
            joined = torch.cat([first, second], dim)
            if whole.size(dim) == len(alone.rows) and _close(joined, whole, self.precision):
                return dim
        elif whole.numel() == 0:
            return EMPTY
        elif whole.equal(first) and whole.equal(second):
            pass  # perhaps by chance, as a flag or a count of zero
        elif _close(first + second, whole, self.precision):
            return SUMMED
        else:
            weights = self._weights(parts)
            error = _error(first * weights[0] + second * weights[1], whole)
            if error < min(self.precision, 1e-2 * _error(first, second)):  # or any weights would do
                return AVERAGED
        raise ValueError("a result mixes the tokens")

    def _weights(self, parts: list[_Trial]) -> list[float]:
        counts = [int(counted(each.leaves, self.dims)) for each in parts]
        return [count / sum(counts) for count in counts]

    def _gradients_match(self, found: list[int], alone: _Trial, parts: list[_Trial]) -> bool:
        """The parts get doubled gradients, since a shard's are larger by the number of ranks."""
        upstream = {
            index: torch.randn(each.shape, generator=self.random, device="cpu").to(each)
            for index, each in enumerate(alone.results)
            if each.requires_grad
        }
        dims = [
            dim for dim, each in zip(self.dims, alone.leaves, strict=True) if each.requires_grad
        ]
        if not upstream or not dims:
            return True
        got, start = [], 0
        for part, weight in zip(parts, self._weights(parts), strict=True):
            own = {}
            for index, each in upstream.items():
                each = (
                    each.narrow(found[index], start, len(part.rows)) if found[index] >= 0 else each
                )
                own[index] = each * (2 * weight if found[index] == AVERAGED else 2)
            got.append(_gradients(part, own))
            start += len(part.rows)
        pairs = zip(dims, *got, _gradients(alone, upstream), strict=True)
        return all(
            _close((a + b if dim is None else torch.cat([a, b], dim)) / 2, whole, self.precision)
            for dim, a, b, whole in pairs
        )

    @torch.no_grad()
    def _among_all(self, sample: Tensor, found: list[int], others: Tensor, scale: int) -> Any:
        """The sample's results when the whole shard runs, with the other tokens scaled."""
        if max(found, default=-1) < 0:
            return []
        factors = torch.ones(self.tokens, device="cpu").index_fill(0, others, scale)
        given = [
            each if dim is None
            else each * _along(factors, dim, each) if each.is_floating_point()
            else each.clone()
            for each, dim, _, _ in self.operands
        ]  # fmt: skip
        results = zip(self.code(given), found, strict=True)
        return [each.index_select(dim, sample.to(each.device)) for each, dim in results if dim >= 0]


def _gradients(trial: _Trial, upstream: dict[int, Tensor]) -> tuple[Tensor, ...]:
    results = [trial.results[index] for index in upstream]
    leaves = [each for each in trial.leaves if each.requires_grad]
    return torch.autograd.grad(results, leaves, list(upstream.values()), materialize_grads=True)


def _along(factors: Tensor, dim: int, like: Tensor) -> Tensor:
    return factors.to(like).view(-1, *[1] * (like.dim() - 1 - dim))


def _precision(tensor: Tensor) -> float:
    """Kernels round differently at different sizes. float32 products may run as TF32."""
    device = tensor.device.type
    if tensor.dtype in (torch.bfloat16, torch.float16) or torch.is_autocast_enabled(device):
        return 2**-5
    return 1e-4 if device == "cpu" else 2e-3


def _error(got: Tensor, expected: Tensor) -> float:
    """Relative to the largest value. NaN if either holds one."""
    if got.shape != expected.shape:
        return math.nan
    if got.equal(expected):
        return 0.0
    got, expected = (each.detach() + 0.0 for each in (got, expected))
    return float((got - expected).abs().max() / expected.abs().max())


def _close(got: Tensor, expected: Tensor, precision: float) -> bool:
    inexact = expected.is_floating_point() or expected.is_complex()
    return _error(got, expected) <= (precision if inexact else 0)
