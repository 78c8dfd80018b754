"""Run token-wise operations a tile of tokens at a time, so that their temporaries stay small."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqweave import _torch
from seqweave.backends.protocol import at_least_float32

_SHARE = 8  # a tile's widest tensor is at most so many times smaller than all the tokens' inputs
_programs: dict[str, Program] = {}  # by the names that graphs have for them


class Value(NamedTuple):
    """Counts a program's rows, then its weights, and then its steps' results."""

    number: int


class Operation(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    autocast: torch.dtype | None

    def reads(self) -> list[int]:
        """The numbers of its operands that are values."""
        return [x.number for x in (*self.args, *dict(self.kwargs).values()) if type(x) is Value]

    def __call__(self, device: str, value_of: Callable[[Any], Any]) -> Tensor:
        enabled = self.autocast is not None
        changes = enabled or torch.is_autocast_enabled(device)
        with torch.autocast(device, self.autocast, enabled, False) if changes else _NOTHING:
            named = {name: value_of(each) for name, each in self.kwargs}
            return self.function(*map(value_of, self.args), **named)


_NOTHING = contextlib.nullcontext()


@dataclass(frozen=True)
class Program:
    """Its first `rows` inputs, and its result, have a row for each token."""

    steps: tuple[Operation, ...]
    rows: int
    width: int  # the model's
    widest: int  # of its values
    least_rows: int  # in a tile, below which a matrix product waits for its weights

    @cached_property
    def name(self) -> str:
        steps = [(each.function.__qualname__, *each[1:]) for each in self.steps]
        text = repr((steps, self.rows, self.width, self.widest, self.least_rows))
        _programs[name := hashlib.sha256(text.encode()).hexdigest()] = self
        return name

    @cached_property
    def _last_reads(self) -> dict[int, int]:
        return {number: at for at, step in enumerate(self.steps) for number in step.reads()}

    def idle_products(self, needs: Sequence[bool]) -> set[int]:
        """The linear layers, such as an MLP's last, whose results no gradient depends on."""
        read, idle = set[int](), set[int]()
        for at, step in reversed(list(enumerate(self.steps))):
            operands = step.reads()
            name, is_read = getattr(step.function, "__name__", ""), len(needs) + at in read
            if step.function is functional.linear and not is_read:
                idle.add(at)
                read.update(operands[:1] if needs[operands[1]] else ())
            elif is_read or not (name == "add" or (name in ("to", "mul") and len(operands) == 1)):
                read.update(operands)
        return idle

    def __call__(
        self, *inputs: Tensor, totals: Mapping[int, list[Tensor]] = {}, idle: Container[int] = ()
    ) -> Tensor:
        """Backward adds a linear layer's gradient straight to its weight's entry in `totals`."""
        values: list[Any] = list(inputs)
        device = inputs[0].device.type
        for at, step in enumerate(self.steps):
            if step.function is functional.linear and (at in idle or step.args[1].number in totals):
                total = totals.get(step.args[1].number, [])
                step = step._replace(function=partial(_TileLinear.apply, total, at in idle))
            values.append(step(device, lambda x: values[x.number] if type(x) is Value else x))
            for number in [n for n, last in self._last_reads.items() if last == at]:
                values[number] = None
        return values[-1]

    def tiles(self, inputs: Sequence[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
        """A rank with no token still has one."""
        tokens = len(inputs[0])
        size = max(self.least_rows, tokens * self.width // (_SHARE * self.widest), 1)
        for start in range(0, tokens or 1, size):
            own = slice(start, start + size)
            yield own, [*[each[own] for each in inputs[: self.rows]], *inputs[self.rows :]]


class _TileLinear(torch.autograd.Function):
    """Autograd would make one more gradient of the weight's whole size for each tile."""

    @staticmethod
    def forward(
        ctx: Any, total: list[Tensor], is_idle: bool, rows: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.total = total
        ctx.save_for_backward(rows, weight)
        if is_idle:
            return functional.linear(rows[:0], weight, bias).new_zeros(len(rows), len(weight))
        return functional.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = (each.to(upstream.dtype) for each in ctx.saved_tensors)
        for total, part in zip(ctx.total, _pieces(upstream, 1, ctx.total), strict=False):
            if total.dtype == part.dtype:
                total.addmm_(part.T, rows)
            else:
                total += part.T @ rows
        *_, for_rows, _, for_bias = ctx.needs_input_grad
        bias = upstream.sum(0) if for_bias else None
        return None, None, upstream @ weight if for_rows else None, None, bias


def program_named(name: str) -> Program:
    return _programs[name]


def in_tiles(program: Program, inputs: Sequence[Tensor], like: Tensor) -> Tensor:
    """Backward computes each tile again. `like` has the result's dtype and features."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        # The model may yet write to the rows, which one device need not have saved.
        inputs = [
            *map(_torch.dispatch.copy_on_write, inputs[: program.rows]),
            *inputs[program.rows :],
        ]
    result = _torch.autograd.builtin_apply(_InTiles)(program, like, *inputs)
    # Only now, since a checkpoint's replay stops as soon as the inputs have been saved.
    if not torch.compiler.is_compiling():
        _fill(program, inputs, result.detach())
    return result


def sum_in_tiles(program: Program, inputs: Sequence[Tensor]) -> Tensor:
    """Of the result. Its gradient is one number, so forward finds all the others as it goes."""
    needs = [each.requires_grad and torch.is_grad_enabled() for each in inputs]
    return _torch.autograd.builtin_apply(_SumInTiles)(program, needs, *inputs)


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, like: Tensor, *inputs: Tensor) -> Tensor:
        ctx.program = program
        ctx.save_for_backward(*inputs)
        if torch.compiler.is_compiling():
            return _forward_op(program.name, inputs, like)
        return _empty_result(inputs, like)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        _, *found = _gradients(ctx.program, inputs, needs, upstream)
        return None, None, *_finished(found, [each.dtype for each in inputs], needs)


class _SumInTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, needs: list[bool], *inputs: Tensor) -> Tensor:
        total, *found = _gradients(program, inputs, needs, None)
        ctx.needs, ctx.dtypes = needs, [each.dtype for each in inputs]
        ctx.save_for_backward(*found)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        scaled = [each * upstream for each in ctx.saved_tensors]
        return None, None, *_finished(scaled, ctx.dtypes, ctx.needs)


def _finished(found: list[Tensor], dtypes: Any, needs: Any) -> list[Tensor | None]:
    if torch.is_grad_enabled():
        raise ValueError("a parallel model has no second derivatives; drop create_graph=True")
    return [
        found.pop(0).to(own) if needed else None for own, needed in zip(dtypes, needs, strict=True)
    ]


def _empty_result(inputs: Sequence[Tensor], like: Tensor) -> Tensor:
    return like.new_empty(inputs[0].size(0), *like.shape[1:])


@torch.no_grad()
def _fill(program: Program, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    for own, tile in program.tiles(inputs):
        result[own] = program(*tile)
    return result


def _gradients(
    program: Program, inputs: Sequence[Tensor], needs: Sequence[bool], upstream: Tensor | None
) -> list[Tensor]:
    """The result's sum, and the needed gradients: with no `upstream`, those of that sum."""
    if _torch.compiler.detect_fake_mode(inputs) is not None:
        return _gradients_op(program.name, inputs, needs, upstream)
    places = [at for at, needed in enumerate(needs) if needed]
    for_rows = {at: inputs[at].new_empty(inputs[at].shape) for at in places if at < program.rows}
    totals = {at: _zeros_for(inputs[at]) for at in places if at >= program.rows}
    total = inputs[0].new_zeros((), dtype=at_least_float32(inputs[0].dtype))
    idle = set() if upstream is None else program.idle_products(needs)
    # Past a checkpoint around this, which would keep nothing of a tile for its backward.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _itself):
        for own, tile in program.tiles(inputs):
            tile = [x.detach().requires_grad_(on) for x, on in zip(tile, needs, strict=True)]
            result = program(*tile, totals=totals, idle=idle)
            if upstream is None:
                total += (result := result.sum(dtype=total.dtype)).detach()
            if not places:
                continue
            wanted, given = [tile[at] for at in places], None if upstream is None else upstream[own]
            parts = torch.autograd.grad(result, wanted, given, allow_unused=True)
            for at, part in zip(places, parts, strict=True):
                if at in for_rows:
                    for_rows[at][own] = 0 if part is None else part
                elif part is not None:
                    for each, piece in zip(totals[at], _pieces(part, 0, totals[at]), strict=True):
                        each += piece
    for_weights = [_joined(pieces, inputs[at]) for at, pieces in totals.items()]
    return [total, *for_rows.values(), *for_weights]


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _zeros_for(weight: Tensor) -> list[Tensor]:
    """Many tiles add to its gradient, so in float32; and in pieces, which are rounded in turn."""
    dtype = at_least_float32(weight.dtype)
    pieces = weight.chunk(_SHARE) if weight.ndim == 2 and dtype != weight.dtype else [weight]
    return [each.new_zeros(each.shape, dtype=dtype) for each in pieces]


def _pieces(tensor: Tensor, dim: int, like: list[Tensor]) -> Sequence[Tensor]:
    return tensor.split(list(map(len, like)), dim) if len(like) > 1 else [tensor]


def _joined(pieces: list[Tensor], weight: Tensor) -> Tensor:
    for at in range(len(pieces)):
        pieces[at] = pieces[at].to(weight.dtype)
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


# A graph keeps each loop whole, or the compiler would unroll it and hold all tiles at once.


@torch.library.custom_op("seqweave::tiles", mutates_args=())
def _forward_op(program: str, inputs: Sequence[Tensor], like: Tensor) -> Tensor:
    return _fill(_programs[program], inputs, _empty_result(inputs, like))


@torch.library.custom_op("seqweave::tiles_gradients", mutates_args=())
def _gradients_op(
    program: str, inputs: Sequence[Tensor], needs: Sequence[bool], upstream: Tensor | None
) -> list[Tensor]:
    with _torch.autograd.recording(), torch.no_grad():
        return _gradients(_programs[program], inputs, needs, upstream)


_forward_op.register_fake(lambda program, inputs, like: _empty_result(inputs, like))


@_gradients_op.register_fake
def _(program: str, inputs: Sequence[Tensor], needs: Sequence[bool], upstream: Any) -> list[Tensor]:
    found = [inputs[0].new_empty((), dtype=at_least_float32(inputs[0].dtype))]
    return found + [x.new_empty(x.shape) for x, needed in zip(inputs, needs, strict=True) if needed]
