"""A tensor that holds one rank's tokens and behaves as the whole.

Its data and its autograd history are the shard's. Only `__torch_function__` knows better: it looks
the operation up in `RULES`, and gathers first if there is no rule or all decline. Rules run with
that dispatch off, so to them a `Sharded` is its plain shard, with a `sharding` beside it. The
compiler traces all of this, and its graph holds only operations on shards.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave._torch.compiler import is_traced
from seqweave.halo import fetch_ranges
from seqweave.nested import replace
from seqweave.sharded import guards, traced_views
from seqweave.sharded.rulebook import ALL_RULES, CUSTOM_OP, RULES, Function
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.strides import reshape_copies

# Keywords that rules do not see as they are. torch's parser also takes NumPy's names.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other", "input": "input", "out": "out"}
_MAY_COPY = "flatten", "reshape", "reshape_as"
_FEW_RUNS = 4  # on one rank; more are selected by an index


def as_shards() -> Any:
    """Turn dispatch off. Under a function mode the tracer would dispatch all the same."""
    return (
        _torch.dispatch.DisableTorchFunction()
        if is_traced()
        else _torch.dispatch.DisableTorchFunctionSubclass()
    )


class as_wholes:
    """Inside a rule, turn dispatch back on."""

    def __enter__(self) -> None:
        if is_traced():
            self.earlier = _torch.compiler.set_traced_dispatch(True)
        else:
            self.guard = _torch.dispatch.EnableTorchFunction()
            self.guard.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if is_traced():
            _torch.compiler.set_traced_dispatch(self.earlier)
        else:
            self.guard.__exit__(kind, error, traceback)


class Sharded(Tensor):
    sharding: Sharding

    @classmethod
    @_torch.compiler.never_compiled
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Every operation passes here, so the eager path makes as few calls as it can.
        kwargs, watching, traced = kwargs or {}, False, is_traced()
        with as_shards() if traced else _torch.dispatch.DisableTorchFunctionSubclass():
            if traced:
                if _kind_of(function) == "bound":  # it asks for a method as if for a property
                    return partial(_traced_method, name_of(function), args[0])
                traced_views.note_writes()
                rules: Any = [ALL_RULES[each] for each in _numbers_of_rules(function)]
                function = _traceable(function)
            elif (
                "compile_context" in (state := _torch.compiler.compiler_state.__dict__)
                and state["compile_context"]
            ):
                return function(*args, **kwargs)  # the compiler inspects an input, which is a shard
            elif (
                _torch.dispatch.in_dispatch_mode_handler()
            ):  # as a FLOP counter sees backward's operands
                return function(*args, **kwargs)
            else:
                rules = RULES[function] if function in RULES else _rules_for(function)
                if watching := bool(guards.watched.copies):
                    guards.carry_writes()
            call, given, named, result = function, args, kwargs, NotImplemented
            if types[2 if Tensor in types else 1 :]:  # another subclass must dispatch too
                if any(getattr(each, "_resolves_first", False) for each in types):
                    return NotImplemented
                call = on_plain_shards(function)
            for name in kwargs:
                if name in _KEYWORDS:
                    rules, given, named = _as_rules_spell_it(rules, args, kwargs)
            for rule in rules:
                try:
                    result = rule(call, *given, **named)
                except TypeError:  # a spelling that the rule does not know; torch will judge it
                    continue
                if result is not NotImplemented:
                    break
            if result is NotImplemented:
                result = gather_first(function, args, kwargs)
            if watching:
                guards.carry_writes()
            elif traced:
                traced_views.note_writes()
            return result


def _as_rules_spell_it(rules: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    named = {_KEYWORDS.get(name, name): each for name, each in kwargs.items()}
    if len(named) < len(kwargs) or named.pop("out", None) is not None:
        return (), args, kwargs
    return rules, (named.pop("input"),) if not args and "input" in named else args, named


def _traced_method(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return Sharded.__torch_function__(name, (), args, kwargs)  # type: ignore[arg-type]


def _traceable(function: Any) -> Function:
    """When traced, the test for subclasses in torch's Python functions ignores `as_shards`."""
    if isinstance(function, str):
        return on_plain_shards(partial(_method, function))
    return on_plain_shards(function) if _kind_of(function) == "python" else function


def _method(name: str, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


@_torch.compiler.assume_constant_result
def _kind_of(function: Function) -> str:
    if inspect.isfunction(getattr(function, "__self__", None)):
        return "bound"
    return "python" if inspect.isfunction(function) else "builtin"


def dispatch(function: Function, *args: Any, **kwargs: Any) -> Any:
    """From inside a rule, run another operation as the model would."""
    with as_wholes():
        return function(*args, **kwargs)


def _rules_for(function: Function) -> tuple[Function, ...]:
    is_op = isinstance(function, (_torch.dispatch.OpOverload, _torch.dispatch.OpOverloadPacket))
    custom = is_op and not str(function).startswith(("aten.", "prim", "seqweave.", "_c10d", "c10d"))
    return RULES.get(function) or (RULES[CUSTOM_OP] if custom else ())


@_torch.compiler.assume_constant_result
def _numbers_of_rules(function: Function | str) -> tuple[int, ...]:
    """The compiler can hash few of torch's functions, and inlines only what it can find again."""
    function = getattr(Tensor, function) if isinstance(function, str) else function
    return tuple(map(ALL_RULES.index, _rules_for(function)))


def mark(shard: Any, sharding: Sharding) -> Any:
    """The result of an operation on shards, as a `Sharded`. In eager mode it is the same object."""
    if type(shard) is not Tensor and not isinstance(shard, Tensor):
        return type(shard)([mark(each, sharding) for each in shard])
    if sharding.length == 0:
        return shard
    if is_traced():
        shard = shard.as_subclass(Sharded)
    else:
        shard.__class__ = Sharded
    shard.sharding = sharding
    return shard


def plain(tensor: Tensor) -> Tensor:
    """The shard itself, as an ordinary tensor."""
    if not is_traced():
        return tensor.as_subclass(Tensor)
    with as_shards():
        return tensor.view_as(tensor)


def on_plain_shards(function: Function) -> Function:
    """For a function that runs other code, which must not find dispatch off or shards marked."""
    return partial(_on_plain_shards, function)


def _on_plain_shards(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = replace((args, kwargs), Sharded, plain)
    with as_wholes():
        return function(*args, **kwargs)


def whole_shape(tensor: Tensor) -> torch.Size:
    if type(tensor) is not Sharded:
        return tensor.shape
    sizes = list(tensor.shape)
    sizes[tensor.sharding.dim] = tensor.sharding.length
    return torch.Size(sizes)


def resized(shape: Sequence[int], dim: int, size: int) -> torch.Size:
    sizes = list(shape)
    sizes[dim] = size
    return torch.Size(sizes)


def dry_run(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call it on whole shapes with no data, so that torch works out the result's shape or error."""
    given = [tensor, *args]
    for index, each in enumerate(given):
        if index == 0 or type(each) is Sharded:
            given[index] = torch.empty(whole_shape(each), dtype=each.dtype, device="meta")
    if type(other := kwargs.get("other")) is Sharded:
        kwargs["other"] = torch.empty(whole_shape(other), device="meta")
    return function(*given, **kwargs)


def take(whole: Tensor, sharding: Sharding) -> Tensor:
    """This rank's tokens of a whole tensor: a view where they are one run."""
    runs, rank, dim = sharding.runs, sharding.cp.rank, sharding.dim
    if runs is None or len(runs) > _FEW_RUNS * sharding.cp.size:
        return whole.index_select(dim, sharding.owners.positions(whole.device))
    pieces, at = [], 0
    for owner, count in runs:
        if owner == rank:
            pieces.append(whole.narrow(dim, at, count))
        at += count
    if len(pieces) > 1:
        return torch.cat(pieces, dim)
    return pieces[0] if pieces else whole.narrow(dim, 0, 0)


def gather(tensor: Sharded, operation: str | None = None) -> Tensor:
    """The whole tensor. `operation` names what forced the gather."""
    sharding = tensor.sharding
    if operation:
        sharding.route.report_gather(operation)
    return sharding.cp.unshard(plain(tensor), sharding.layout, dim=sharding.dim)


def whole(value: Any) -> Any:
    """`value`, with each sharded tensor in it gathered."""
    return replace(value, Sharded, gather)


def align(tensor: Tensor, sharding: Sharding | None, function: Function) -> Tensor:
    """An operand's shard under `sharding`, or all of it under `None`."""
    if isinstance(tensor, Sharded):
        own = tensor.sharding
        if sharding is not None and own.dim == sharding.dim:
            if own.owners is sharding.owners or own.owners.same_as(sharding.owners):
                return tensor
            if own.cp is sharding.cp and own.length == sharding.length and sharding.runs:
                return _reshard(tensor, sharding)
        tensor = gather(tensor, name_of(function))
    return tensor if sharding is None else take(tensor, sharding)


def _reshard(tensor: Sharded, sharding: Sharding) -> Tensor:
    """Only the rows that change owner travel."""
    ranges, at = [], 0
    for rank, count in sharding.runs or ():
        ranges.append((rank, at, at + count, 1))
        at += count
    return fetch_ranges(plain(tensor), sharding.cp, tensor.sharding.layout, ranges, sharding.dim)


def name_of(function: Function) -> str:
    if not isinstance(function, partial):
        return _name_of(function)
    if function.func is _method:
        return function.args[0]
    return name_of(function.args[0] if function.func is _on_plain_shards else function.func)


@_torch.compiler.assume_constant_result
def _name_of(function: Function) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


def gather_first(
    function: Function, args: Any, kwargs: dict[str, Any], name: str = "", quietly: bool = False
) -> Any:
    """Run on whole tensors, and carry any change in place back to the shards."""
    name, traced = name or name_of(function), is_traced()
    copies: list[tuple[Sharded, Tensor, Tensor, int]] = []

    def whole_of(tensor: Sharded) -> Tensor:
        rows = gather(tensor, None if quietly else name)
        rows = rows if traced else guards.versioned(rows)
        copies.append((tensor, rows, rows[...], version(rows)))
        return copies[-1][2]

    given, keywords = replace((args, kwargs), Sharded, whole_of)
    if not copies:
        raise ValueError(f"seqweave cannot reach the sharded tensor in the arguments of {name}")
    with as_wholes():
        result = function(*given, **keywords)
    for tensor, rows, whole, before in copies:
        guards.check_shape_kept(whole, whole_shape(tensor), name)
        if version(whole) != before:
            guards.check_write(tensor)
            tensor.copy_(take(whole, tensor.sharding))
            result = tensor if result is whole else result
        elif name in _MAY_COPY and reshape_copies(tensor, result.shape):
            continue
        elif traced:
            traced_views.watch(tensor, rows)
        else:
            to_shard, to_rows = partial(take, rows, tensor.sharding), partial(gather, tensor)
            guards.watch(tensor, rows, result, to_shard, to_rows)
    return result


def watch_moved(
    tensor: Sharded, rows: Tensor, sharding: Sharding, view: Tensor, shape: Any
) -> None:
    """`view`, whose whole has `shape`, is of `tensor`'s `rows` as they were moved to `sharding`."""
    if reshape_copies(tensor, shape):
        return
    if is_traced():
        traced_views.watch(tensor, rows)
    else:
        moved, own = mark(rows, sharding), tensor.sharding
        to_shard, to_rows = partial(_reshard, moved, own), partial(_reshard, tensor, sharding)
        guards.watch(tensor, moved, view, to_shard, to_rows)


def version(tensor: Tensor) -> int:
    """Counts the changes in place to a tensor and its views, also while tracing."""
    with as_shards():
        return (
            _torch.compiler.on_nodes(_node_version, tensor)
            if is_traced()
            else _torch.dispatch.version(tensor)
        )


def _node_version(node: torch.fx.Node) -> int:
    return _torch.dispatch.version(_torch.compiler.fake(node))
