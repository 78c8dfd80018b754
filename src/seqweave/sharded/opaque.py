"""Run code that seqweave cannot see into: on plain shards if it is token-wise, else gathered."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models import inputs
from seqweave.nested import find, replace
from seqweave.sharded import guards, probe
from seqweave.sharded.rulebook import CUSTOM_OP, Function, rule
from seqweave.sharded.rules.reductions import sum_over_ranks
from seqweave.sharded.settings import Settings
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import (
    Sharded,
    align,
    as_shards,
    as_wholes,
    gather_first,
    mark,
    plain,
    whole_shape,
)

_FEWEST = 4  # tokens on a rank that probes

_Finding = tuple[list[int] | None, bool]  # a probe's result, and whether it holds for later calls


def run_opaque(
    function: Function,
    args: Any,
    kwargs: dict[str, Any],
    key: Hashable,
    owner: Any = None,
    gathers: bool = True,
) -> Any:
    """`key` stands for the code, whose verdict is kept. None says that it is token-wise.

    `owner` is its module or class. Without `gathers`, code that may mix tokens gets the sharded
    tensors, and meets the rules.
    """
    if not any(isinstance(each, Sharded) for each in inputs.leaves((args, kwargs))):
        return function(*args, **kwargs)
    with as_shards():
        call = _OpaqueCall(function, args, kwargs)
        if key is None:
            return call.on_shards(None)
        if (found := call.verdict(key, owner)) is not None:
            return call.on_shards(found)
        if gathers:
            return call.gathered(key)
    return function(*args, **kwargs)


class _OpaqueCall:
    def __init__(self, function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.arguments = function, (args, kwargs)
        self.tensors: list[Tensor] = find(self.arguments, Tensor)
        self.lead = next(each for each in self.tensors if isinstance(each, Sharded))
        self.sharding: Sharding = self.lead.sharding
        self.dims = [self._token_dim(each) for each in self.tensors]

    def _token_dim(self, tensor: Tensor) -> int | None:
        """A whole tensor's is found by its size. At a tie, the lead's dimension wins."""
        length, own = self.sharding.length, self.sharding.dim
        if isinstance(tensor, Sharded):
            return tensor.sharding.dim if tensor.sharding.length == length else None
        dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
        if not dims or isinstance(tensor, nn.Parameter) or self._may_be_features(tensor):
            return None
        return own if own in dims else dims[0]

    def _may_be_features(self, tensor: Tensor) -> bool:
        """A weight whose width happens to be the length, and which does not span the batch."""
        shape, own = whole_shape(self.lead), self.sharding.dim
        wide = any(size == shape[own] for dim, size in enumerate(shape) if dim != own)
        return wide and tensor.is_floating_point() and tensor.dim() < len(shape)

    def _shards(self) -> list[Tensor]:
        shards = []
        for each, dim in zip(self.tensors, self.dims, strict=True):
            part = align(each, None if dim is None else self.sharding.at(dim), self.function)
            if isinstance(part, Sharded):
                shards.append(plain(part))
            else:  # a kernel that was handed a contiguous tensor may count on that
                shards.append(
                    part.contiguous() if dim is not None and each.is_contiguous() else part
                )
        return shards

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        args, kwargs = replace(self.arguments, Tensor, lambda _: next(given))
        with as_wholes():
            return self.function(*args, **kwargs)

    def _results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        output = self._call(tensors)
        results = find(output, Tensor, objects=True)
        numbers = any(isinstance(each, (int, float)) for each in inputs.leaves(output))
        if numbers or any(type(each) is not Tensor for each in results):
            raise ValueError("a result can be neither sharded nor combined")
        return results

    def verdict(self, key: Hashable, owner: Any) -> list[int] | None:
        """The same on all ranks. A longer sequence is probed anew, as code may reach further."""
        if is_dynamo_compiling():
            return _traced_verdict(self._signature(key))
        sizes = self.sharding.layout.sizes
        scalars = [each for each in inputs.leaves(self.arguments) if type(each) is int]
        if min(sizes) == 0 or max(sizes) < _FEWEST or not self._fits_a_shard(scalars):
            return None
        args, kwargs = self.arguments
        settings, signature = Settings(owner, (*args, *kwargs.values())), self._signature(key)
        tensors = map(_without_tokens, self.tensors, self.dims)
        full = (
            signature,
            self.sharding.length.bit_length(),
            settings.key,
            *kwargs,
            *scalars,
            *tensors,
        )
        verdicts = self.sharding.route.verdicts
        if full in verdicts:
            return verdicts[full]
        own = self._probe(settings) if self.sharding.owned >= _FEWEST else (None, False)
        found, final = self._agreed(own, sizes)
        if final:
            verdicts[full] = found
        if found is None or _for_graphs.get(signature, ()) is not None:
            _for_graphs[signature] = found
        return found

    def _probe(self, settings: Settings) -> _Finding:
        with torch.no_grad(), _torch.dispatch.without_dispatch_modes():
            shards = self._shards()
        operands = [
            probe.Operand(each, dim, own.requires_grad, isinstance(own, Sharded))
            for each, dim, own in zip(shards, self.dims, self.tensors, strict=True)
        ]
        found = probe.result_dims(self._results, operands, settings)
        return found, probe.AVERAGED not in (found or ()) or probe.shows_what_counts(operands)

    def _signature(self, key: Hashable) -> Hashable:
        return key, tuple(
            [(each.dim(), dim) for each, dim in zip(self.tensors, self.dims, strict=True)]
        )

    def _fits_a_shard(self, scalars: Sequence[int]) -> bool:
        """False if a number or an index may describe the whole, and lead a kernel astray."""
        shape, own = whole_shape(self.lead), self.sharding.dim
        spans = {
            math.prod(shape[a:b]) for a in range(own + 1) for b in range(own + 1, len(shape) + 1)
        }
        if not spans.isdisjoint(scalars):
            return False
        for each, dim in zip(self.tensors, self.dims, strict=True):
            if isinstance(each, Sharded):
                if dim is None or each.sharding.at(own) != self.sharding:
                    return False
            elif dim is None and not isinstance(each, nn.Parameter):
                indices = each.dtype in (torch.int32, torch.int64) and each.dim() == 1
                if indices or any(size in spans for size in each.shape):
                    return False
        return True

    def _agreed(self, own: _Finding, sizes: Sequence[int]) -> _Finding:
        """A rank with too few tokens to probe follows the others."""
        channel, text = self.sharding.cp._cp_group.transport.channel, json.dumps(own)
        self.sharding.cp._cp_group.agree({"operation": "a probe of opaque code"}, None)
        texts = channel.all_gather_text("a probe", text) if channel else [text]
        heard = [json.loads(text) for text, n in zip(texts, sizes, strict=True) if n >= _FEWEST]
        if any(found != heard[0][0] for found, _ in heard):
            return None, True
        return heard[0][0], any(final for _, final in heard)

    def on_shards(self, found: list[int] | None) -> Any:
        if not is_dynamo_compiling():
            guards.carry_writes()
        shards, dims = self._shards(), iter(found or ())
        weight = probe.counted(shards, self.dims) if probe.AVERAGED in (found or ()) else None

        def finished(result: Tensor) -> Any:
            dim = self._declared_dim(result) if found is None else next(dims)
            if dim >= 0:
                return mark(result if is_dynamo_compiling() else result[...], self.sharding.at(dim))
            if dim == probe.SUMMED:
                return sum_over_ranks(result, self.sharding)
            if dim == probe.AVERAGED and weight is not None:
                own = torch.where(weight > 0, result, 0).float() * weight
                total = sum_over_ranks(own, self.sharding) / sum_over_ranks(weight, self.sharding)
                return total.to(result.dtype)
            return result

        return replace(self._call(shards), Tensor, finished, objects=True)

    def _declared_dim(self, result: Tensor) -> int:
        """Where the lead has its tokens, counted from the front or from the back."""
        own, owned = self.sharding.dim, self.sharding.owned
        same_front = result.dim() > own and result.shape[: own + 1] == self.lead.shape[: own + 1]
        dims = [dim for dim, size in enumerate(result.shape) if size == owned]
        if not dims:
            raise ValueError(
                f"{_name(self.function)} is declared token_wise, but gave a result of shape "
                f"{list(result.shape)} for {owned} tokens; each needs a row for each token"
            )
        back = own - self.lead.dim() + result.dim()
        return own if same_front else back if back in dims else dims[0]

    def gathered(self, key: Hashable) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = self.function(*args, **kwargs)
            return result if is_dynamo_compiling() else replace(result, Tensor, self._averaging)

        name = _name(key[0] if isinstance(key, tuple) else key)
        return gather_first(call, *self.arguments, name=name)

    def _averaging(self, result: Tensor) -> Tensor:
        """A rank gets only a part of a whole gradient, but this backward may not be linear."""
        if type(result) is Tensor and result.grad_fn is not None:
            result.register_hook(functools.partial(_mean_over_ranks, self.sharding.cp))
        return result


def _mean_over_ranks(cp: ContextParallel, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    layout = Layout.contiguous(gradient.numel(), cp.size)
    own = gradient.new_zeros(layout.sizes[cp.rank], requires_grad=True)
    with torch.enable_grad():  # the backward of `unshard` is a reduce-scatter
        (summed,) = torch.autograd.grad(cp.unshard(own, layout, dim=0), own, gradient.flatten())
    return cp.unshard(summed / cp.size, layout, dim=0).view(gradient.shape)


# What eager calls have found. A graph cannot probe, so code that has not run eagerly is gathered.
_for_graphs: dict[Hashable, list[int] | None] = {}


@_torch.compiler.assume_constant_result
def _traced_verdict(signature: Hashable) -> Any:
    found = _for_graphs.get(signature)
    return None if found is None else tuple(found)


def _without_tokens(tensor: Tensor, dim: int | None) -> Hashable:
    """A weight's shape matters, as when it has one tap or several."""
    sizes = [size for at, size in enumerate(tensor.shape) if at != dim]
    return *sizes, tensor.dtype, tensor.requires_grad and torch.is_grad_enabled()


@_torch.compiler.assume_constant_result
def _name(code: Any) -> str:
    if isinstance(code, str):
        return code.partition("#")[0]
    return getattr(code, "__name__", type(code).__name__)


@rule(CUSTOM_OP)
def _custom_op(function: Function, *args: Any, **kwargs: Any) -> Any:
    op = function.args[0] if isinstance(function, functools.partial) else function
    return run_opaque(function, args, kwargs, op)
