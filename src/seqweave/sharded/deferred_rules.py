"""The operations that a deferred tensor notes. Each treats every token alone, in any shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqweave import _torch
from seqweave.backends.hardware import autocast_dtype
from seqweave.nested import find, replace
from seqweave.ops import token_tiles
from seqweave.ops.token_tiles import Operation
from seqweave.sharded import aliases, gradients
from seqweave.sharded.averaging import is_unsharded_by_fsdp
from seqweave.sharded.deferred import (
    NOTES,
    Deferred,
    Input,
    Node,
    Origin,
    example_of,
    outline_of,
    plain_inputs,
    with_operands,
)
from seqweave.sharded.redistribute import align
from seqweave.sharded.rulebook import (
    RULES,
    DeclinedError,
    Function,
    binds,
    decomposition,
    spellings,
)
from seqweave.sharded.rules import elementwise, losses
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, Wrapper, from_local, share_storage

_CONSTANTS = int, float, str, type(None), torch.dtype, torch.device


def _notes(*targets: str | Function) -> Callable[[Function], Function]:
    """For the functions with these names, or for all that have this rule."""

    def register(note: Function) -> Function:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                fits = binds(note, len(args) - 1, tuple(kwargs))
                return note(*args, **kwargs) if fits else NotImplemented
            except DeclinedError:
                return NotImplemented

        for target in targets:
            if isinstance(target, str):
                found = [each for name in target.split() for each in spellings(name)]
            else:
                found = [f for f, own in RULES.items() if target in [x.implementation for x in own]]
            NOTES.update(dict.fromkeys(found, guarded))
        return note

    return register


def _noted(lead: Deferred, function: Function, args: Any, kwargs: dict[str, Any]) -> Deferred:
    """The operands have the lead's tokens, or are the same for all tokens."""
    examples: dict[Any, Tensor] = {}

    def term_of(operand: Any) -> Any:
        if isinstance(operand, _CONSTANTS) or _are_sizes(operand):
            return tuple(operand) if isinstance(operand, (list, tuple)) else operand
        if not isinstance(operand, Tensor):
            raise DeclinedError
        term, example = _term(lead, operand)
        examples[term] = example
        return term

    device = lead.example.device.type
    autocast = autocast_dtype(device)
    named = tuple([(name, term_of(each)) for name, each in kwargs.items()])
    step = Operation(function, tuple(map(term_of, args)), named, autocast)
    with torch.no_grad():
        example = with_operands(step, examples.__getitem__)(device, lambda each: each)
    if example.ndim != 2 or example.device != lead.device or not example.is_floating_point():
        raise DeclinedError
    if any(example is each for each in examples.values()):  # as a cast to the same dtype gives
        return args[0]
    tracked = torch.is_grad_enabled() and any(each.requires_grad for each in examples.values())
    example.requires_grad_(tracked)
    outline = outline_of((*lead.shape[:-1], example.size(1)))
    return Deferred(Node(step, example.size(1)), lead.origin, example, outline)


def _are_sizes(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(type(each) is int for each in value)


def _term(lead: Deferred, operand: Tensor) -> tuple[Node | Input, Tensor]:
    """With an example of it."""
    if isinstance(operand, Deferred):
        if operand.origin is lead.origin and operand.is_pending:
            _check_tokens(lead, operand, operand.sharding)
            return operand.term, operand.example
        operand = operand.unwrapped()
    if isinstance(operand, Sharded):
        _check_tokens(lead, operand, operand.sharding)
        aliases.pull(operand)
        inputs = lead.origin.inputs
        if (known := inputs.get(id(operand))) is None or aliases.has_changed(known.stamp, operand):
            known = inputs[id(operand)] = Input(operand)
        return known, example_of(operand)
    if _torch.dispatch.has_own_dispatch(type(operand)) or operand.layout is not torch.strided:
        raise DeclinedError
    if operand.ndim < 2 and not operand.requires_grad:
        operand = operand.clone()  # a statistic, say, which the module updates next
    elif lead.origin.is_head:
        # FSDP may free it before the loss. A view keeps today's memory, and its need of a gradient.
        operand = operand.clone() if is_unsharded_by_fsdp(operand) else operand.view_as(operand)
        return Input(operand).keep_sample(), operand
    return Input(operand), operand


def _check_tokens(lead: Deferred, tensor: Tensor, sharding: Sharding) -> None:
    own = lead.sharding if lead.is_pending else getattr(lead.unwrapped(), "sharding", None)
    if own is None or not own.same_as(sharding) or sharding.dim == tensor.ndim - 1:
        raise DeclinedError
    if tensor.shape[:-1] != lead.shape[:-1]:
        raise DeclinedError


@_notes(elementwise.pointwise, "bfloat16 double float half")
def pointwise(lead: Deferred, function: Function, *args: Any, **kwargs: Any) -> Any:
    def for_all_tokens(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Wrapper) or tensor.ndim < 2:
            return tensor
        if tensor.ndim > lead.ndim or tensor.numel() != tensor.size(-1):
            raise DeclinedError
        return tensor.flatten()

    args, kwargs = replace((args, kwargs), Tensor, for_all_tokens)
    return _noted(lead, function, args, kwargs)


@_notes("to type_as")
def convert(lead: Deferred, function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor is not lead:  # which lends only its dtype and device
        given = [lead.like() if each is lead else each for each in args]
        return NotImplemented if kwargs else function(tensor, *given)
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    return _noted(lead, Tensor.to, (tensor, *args), kwargs)


@_notes("linear")
def linear(lead: Deferred, function: Function, rows: Tensor, weight: Any, bias: Any = None) -> Any:
    if rows is not lead or find((weight, bias), Wrapper) or getattr(bias, "ndim", 1) > 1:
        return NotImplemented
    if weight.ndim != 2:
        return NotImplemented
    device = lead.example.device.type
    if torch.is_autocast_enabled(device) and type(weight.data) is Tensor:
        dtype = torch.get_autocast_dtype(device)  # once, and not for each tile
        weight = weight.to(dtype) if weight.dtype == torch.float32 else weight
    return _noted(lead, function, (rows, weight, bias), {})


@_notes("layer_norm rms_norm")
def normalization(
    lead: Deferred,
    function: Function,
    rows: Tensor,
    normalized_shape: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if rows is not lead or len(normalized_shape) != 1 or find((args, kwargs), Wrapper):
        return NotImplemented
    return _noted(lead, function, (rows, normalized_shape, *args), kwargs)


@_notes("mean sum amax")
def over_features(lead: Deferred, function: Function, rows: Tensor, dim: Any, keepdim: bool) -> Any:
    if not keepdim or elementwise.dimensions(dim, rows.ndim) != [rows.ndim - 1]:
        return NotImplemented
    return _noted(lead, function, (rows, -1, True), {})


@_notes("chunk")
def chunk(lead: Deferred, function: Function, rows: Tensor, chunks: int, dim: int = 0) -> Any:
    """As a fused gate and up projection is cut."""
    if not lead.is_pending or dim not in (-1, rows.ndim - 1):
        return NotImplemented
    sizes = [each.size(-1) for each in function(lead.outline, chunks, -1)]
    return tuple(lead[..., sum(sizes[:at]) : sum(sizes[: at + 1])] for at in range(len(sizes)))


@_notes("__getitem__")
def getitem(lead: Deferred, function: Function, rows: Tensor, index: Any) -> Any:
    """Slices of the tokens, or of the features."""
    items = list(index) if type(index) is tuple else [index]
    if rows is not lead or not lead.is_pending:
        return NotImplemented
    if isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == rows.shape[:-1]:
        return _picked(lead, index)
    if find(index, Tensor):
        return NotImplemented
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (rows.ndim + 1 - len(items))
    if not all(isinstance(each, slice) for each in items):
        return NotImplemented
    *tokens, features = items + [slice(None)] * (rows.ndim - len(items))
    if features == slice(None):
        return _rearranged(lead, lambda x: x[index], lambda x: x[tuple(tokens)])
    if any(each != slice(None) for each in tokens) or features.step is not None:
        return NotImplemented
    part = _noted(lead, _features, (rows, features.start, features.stop), {})
    result = Deferred(part.term, lead.origin, part.example, lead.outline[index])
    result.viewed = lead, lambda x: x[index]
    return result


def _picked(lead: Deferred, mask: Tensor) -> Any:
    rows = [] if torch.compiler.is_compiling() else [each[mask] for each in lead.rows()]
    if not rows or not all(isinstance(each, Sharded) for each in rows):
        return NotImplemented
    return lead.with_rows(rows, outline_of((len(rows[0]), lead.size(-1))))


def _features(rows: Tensor, start: int | None, stop: int | None) -> Tensor:
    return rows[..., start:stop]


@_notes("contiguous flatten reshape view")
def reshape(lead: Deferred, function: Function, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
    """It may move the tokens, and not the features."""
    if rows is not lead or not lead.is_pending or find((args, kwargs), torch.dtype):
        return NotImplemented
    if (outline := function(lead.outline, *args, **kwargs)) is lead.outline:
        return lead
    if outline.ndim < 2 or outline.size(-1) != lead.size(-1):
        return NotImplemented
    tokens = outline.shape[:-1]
    return _rearranged(
        lead, lambda x: function(x, *args, **kwargs), lambda x: x.reshape(*tokens, x.size(-1))
    )


def _rearranged(lead: Deferred, change: Function, change_rows: Function) -> Any:
    rows, outline = list(map(change_rows, lead.rows())), change(lead.outline)
    if not all(isinstance(each, Sharded) and each.sharding.dim < each.ndim - 1 for each in rows):
        return NotImplemented
    result = lead.with_rows(rows, outline)
    result.viewed = (lead, change) if share_storage(outline, lead.outline) else None
    return result


@_notes("nn.functional.dropout")
def dropout(
    lead: Deferred, function: Function, rows: Tensor, p: float, training: bool, inplace: bool
) -> Any:
    if p == 0 or not training:
        return lead
    dropped = function(lead.unwrapped(), p)
    return Deferred.of(dropped, lead.origin) if isinstance(dropped, Sharded) else dropped


@_notes("cross_entropy")
def cross_entropy(
    lead: Deferred,
    function: Function,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if scores is not lead or not lead.is_pending or scores.ndim != 2:
        return NotImplemented
    if target.dtype != torch.int64 or target.shape != scores.shape[:1]:
        return NotImplemented
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return NotImplemented
    if isinstance(weight, Wrapper) or (isinstance(target, Wrapper) and type(target) is not Sharded):
        return NotImplemented
    sharding, device = lead.sharding, lead.example.device.type
    own = align(target, sharding, function)
    operands = (
        lead.term,
        Input(from_local(own, sharding)),
        weight if weight is None else Input(weight),
    )
    options = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "reduction": "none",
    }
    autocast = autocast_dtype(device)
    step = Operation(function, operands, tuple(options.items()), autocast)
    with torch.no_grad():
        like = function(lead.example, own[:0], weight, **options)
    program, inputs = lead.program(Node(step, 1))
    inputs = plain_inputs(program, inputs)
    if reduction == "none":
        return from_local(token_tiles.in_tiles(program, inputs, like), sharding)
    if torch.float16 in [*[x.dtype for x in inputs], *[x.autocast for x in program.steps]]:
        # Its gradients must wait for the loss's scale.
        total = token_tiles.in_tiles(program, inputs, like).sum(dtype=torch.float32)
    else:
        total = token_tiles.sum_in_tiles(program, inputs)
    counts = losses.counted(own, weight, ignore_index)
    total = torch.where(counts.any(), total, total.detach())  # or a mean of nothing gives 0 * inf
    loss = losses.reduced(total, counts, sharding, reduction).to(like.dtype)
    return gradients.finished(loss, sharding.cp)


@decomposition("linear_cross_entropy")
def linear_cross_entropy(
    function: Function,
    rows: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = None,
    options: Any = None,
    **others: Any,
) -> Any:
    """In our tiles, which are what its `options` ask for."""
    if (
        not isinstance(rows, Sharded)
        or rows.ndim != 2
        or rows.sharding.dim
        or linear_weight.ndim != 2
    ):
        return NotImplemented
    if ignore_index is not None and target.is_floating_point():  # torch refuses that
        return NotImplemented
    scores = functional.linear(
        Deferred.of(rows, Origin(rows.size(1), True)), linear_weight, linear_bias
    )
    ignored = -100 if ignore_index is None else ignore_index
    return functional.cross_entropy(scores, target, ignore_index=ignored, **others)
