"""Run an operation on sharded tensors: by a cached recipe, by a rule, or else on whole tensors."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.call import report_gather
from seqweave.nested import find, replace
from seqweave.sharded import aliases, gradients
from seqweave.sharded.aliases import Gathered
from seqweave.sharded.recipes import Recipe, signature
from seqweave.sharded.redistribute import full_tensor, full_tensors, name_of
from seqweave.sharded.rulebook import (
    OPAQUE,
    QUESTIONS,
    RULES,
    UNSEEN_WRITERS,
    DeclinedError,
    Function,
    Kind,
    Rule,
    binds,
)
from seqweave.sharded.tensor import Inner, Sharded, Wrapper, is_outer, share_storage

# Keywords that rules do not see as they are. torch's parser also takes NumPy's names.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other", "input": "input", "out": "out"}
_MOST_RECIPES = 2**14
_OWN_NAMESPACES = "aten.", "prim", "seqweave."


class _Thread(threading.local):
    applies = 0  # the calls of `Function.apply` that seqweave has seen begin, and not yet end
    in_pass = False  # the graph pass is running the rules

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        outer, self.in_pass = self.in_pass, True
        try:
            yield
        finally:
            self.in_pass = outer


state = _Thread()


@_torch.compiler.never_compiled
def _torch_function(
    cls: type, function: Function, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    # Every operation passes here, so the way to a cached recipe makes as few calls as it can.
    if function in QUESTIONS:
        return QUESTIONS[function](function, *args, **(kwargs or {}))
    parts: list[Any] = [function]
    lead, key = signature(args, parts), None
    if kwargs and lead is not False:
        parts += kwargs
        named = signature(kwargs.values(), parts)
        lead = named if lead is None or named is False else lead
    if lead is not None and lead is not False:
        ranks = lead.spec.sharding.owners.ranks
        if not ranks.in_graph:
            key = tuple(parts)
            recipe = ranks.recipes.get(key)
            if recipe and (not lead.local.requires_grad or _torch.autograd.forward_grad_enabled()):
                return recipe(args, kwargs)
    if _torch.compiler.is_inspecting() and not state.in_pass:  # the tracer looks at an input
        with _torch.dispatch.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))
    if _torch.dispatch.writes_each(function) and len(args[0]) > 1:  # they may share memory
        for at in range(len(args[0])):
            own = [each[at : at + 1] if isinstance(each, (list, tuple)) else each for each in args]
            function(*own, **(kwargs or {}))
        return args[0]
    run = partial(_by_rules, function, key)
    return with_values(run, args, kwargs or {}, function, function in UNSEEN_WRITERS)


@_torch.compiler.never_compiled
def _torch_dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """C++ has got past the rules, as `torch.tensor(x)` does. This is below autograd."""
    if op is torch.ops.aten.detach.default:
        return args[0].detach()
    if op is torch.ops.aten.detach_.default:
        return args[0].detach_()
    if op is torch.ops.aten.to.device:  # only inference mode leaves it whole
        tensor, device, *rest = args
        return tensor.to(tensor.device if device.type == "meta" else device, *rest, **kwargs or {})
    tracked = any(map(gradients.needs_gradient, find((args, kwargs), Wrapper)))
    if tracked or not _torch.dispatch.is_functional(op):
        raise ValueError(
            f"{op} reached a sharded tensor past seqweave's rules, as in torch.as_tensor(x, dtype) "
            "or torch.Tensor(x); call a method of the tensor instead, such as x.to(dtype)"
        )
    if op is _torch.dispatch.to_copy() and (kwargs or {}).get("device") == torch.device("meta"):
        kwargs = {**kwargs, "device": args[0].device}  # C++ took that for the tensor's own
    report_gather(str(op))
    return op(*full_tensors(args), **full_tensors(kwargs or {}))


Wrapper.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment]
Wrapper.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]


def with_values(
    run: Function, args: Any, kwargs: dict[str, Any], function: Any, writes_unseen: bool = False
) -> Any:
    """Call `run(args, kwargs)` on plain and sharded tensors alone, with their aliases in step."""
    wrappers = find((args, kwargs), Wrapper)
    if not wrappers:
        raise ValueError(f"seqweave cannot reach the sharded tensor in the arguments of {function}")
    if all(type(each) is Sharded for each in wrappers):
        values, known = wrappers, None
    else:
        for each in wrappers:
            if (result := each.first_look(function, args, kwargs)) is not NotImplemented:
                return result
        known = {id(each.value): each for each in wrappers if isinstance(each, Gathered)}
        found = {id(each): _value(each) for each in wrappers}
        args, kwargs = replace((args, kwargs), Wrapper, lambda each: found[id(each)])
        values = list(found.values())
    if _torch.autograd.in_function_forward() and not state.applies:
        _refuse_unseen_apply(values)
    if not aliases.links:
        return run(args, kwargs)
    linked = [each for each in values if aliases.links_of(each)]
    for each in linked:
        aliases.pull(each)
    stamps = [aliases.stamp(each) for each in linked]
    result = run(args, kwargs)
    for each, before in zip(linked, stamps, strict=True):
        if aliases.stamp(each) != before or (writes_unseen and type(each) is not Sharded):
            aliases.note_write(each)  # the version may be that of `.data`
            aliases.push(each)
    return aliases.watched(result, known)


def _value(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Wrapper) and not isinstance(tensor, Sharded):
        tensor = tensor.unwrapped()
    return tensor


def _refuse_unseen_apply(values: Sequence[Tensor]) -> None:
    """Its history would be on the wrapper, where no rule looks."""
    if any(each.requires_grad for each in values):
        raise ValueError(
            "a sharded tensor is in the forward of an autograd.Function whose apply seqweave did "
            "not see; call it as TheFunction.apply(...), and not through a reference that was "
            "taken before enable_parallelism"
        )


def _by_rules(function: Function, key: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = find((args, kwargs), Tensor)
    if Sharded not in map(type, tensors):
        return function(*args, **kwargs)
    if key is None and (numpy := sys.modules.get("numpy")):  # rules count with Python's integers
        args, kwargs = replace((args, kwargs), numpy.integer, int)
    kinds = {type(each) for each in tensors} - {Sharded}
    if any(map(is_outer, tensors)):
        args, kwargs = replace((args, kwargs), Sharded, partial(_as_seen_by, tensors))
        key = None if find((args, kwargs), Inner) else key
    is_custom = not (_torch.dispatch.op_name(function) or "aten.").startswith(_OWN_NAMESPACES)
    if is_custom or any(map(_torch.dispatch.has_own_dispatch, kinds)):
        return RULES[OPAQUE][0].implementation(function, *args, **kwargs)
    result = try_rules(RULES.get(function, ()), function, args, kwargs, key)
    return gather_first(function, args, kwargs) if result is NotImplemented else result


def _as_seen_by(tensors: Sequence[Any], tensor: Sharded) -> Tensor:
    """As the rules for the outer sharding among `tensors` must see it."""
    if is_outer(tensor):
        return tensor
    pair = next(filter(is_outer, tensors)).sharding.cp
    if set(pair._global_ranks) <= set(tensor.sharding.cp._global_ranks):
        raise ValueError(
            "under cfg_degree=2 a tensor is sharded over both halves of the ranks; call "
            "shard_cache after enable_parallelism, with the same cp"
        )
    return Inner(tensor)


def try_rules(
    rules: Sequence[Rule], function: Function, args: Any, kwargs: dict[str, Any], key: Any = None
) -> Any:
    """The result of the first rule that accepts the call. A recipe is cached under `key`."""
    if not kwargs.keys().isdisjoint(_KEYWORDS):
        named = {_KEYWORDS.get(name, name): each for name, each in kwargs.items()}
        if len(named) < len(kwargs) or named.pop("out", None) is not None:
            return NotImplemented
        args = (named.pop("input"),) if not args and "input" in named else args
        kwargs, key = named, key if named.keys() == kwargs.keys() else None
    for implementation, kind, _ in rules:
        if not binds(implementation, len(args), tuple(kwargs)):
            continue
        try:
            if kind is Kind.COLLECTIVE:
                result = run_collective(implementation, function, args, kwargs)
            else:
                result = implementation(function, *args, **kwargs)
        except DeclinedError:
            continue
        if isinstance(result, Recipe):
            return _first_run(result, function, args, kwargs, key)
        if result is not NotImplemented:
            return result
    return NotImplemented


def _first_run(recipe: Recipe, function: Function, args: Any, kwargs: Any, key: Any) -> Any:
    recipe.bind(function, args, kwargs)
    tensors = find((args, kwargs), Tensor)
    # A rule that replaces the call may have read a size from a tensor's values.
    if key is not None and (recipe.run is None or len(tensors) == 1):
        recipes = find(tensors, Sharded)[0].sharding.owners.ranks.recipes
        if len(recipes) == _MOST_RECIPES:
            recipes.clear()
        recipes[key] = recipe
    return recipe(args, kwargs)


def run_collective(rule: Function, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Inside the rule, a whole tensor's gradient is a partial sum."""
    if not torch.is_grad_enabled():
        return rule(function, *args, **kwargs)
    cp = find((args, kwargs), Sharded)[0].sharding.cp

    def convert(change: Function, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, Wrapper) else change(tensor, cp)

    args, kwargs = replace((args, kwargs), Tensor, partial(convert, gradients.replicated))
    return replace(rule(function, *args, **kwargs), Tensor, partial(convert, gradients.finished))


def gather_first(
    function: Function,
    args: Any,
    kwargs: dict[str, Any],
    name: str | None = "",
    declaration: str = "",
    writes_unseen: bool = False,
) -> Any:
    """Run on whole tensors, and carry any change in place back to the shards.

    With `name=None` the gather is too small to report. Code that `writes_unseen` may change a
    tensor with no new version, as a kernel or a collective does.
    """
    copies: list[tuple[Sharded, Tensor, aliases.Stamp]] = []

    def whole_of(tensor: Sharded) -> Tensor:
        if name is not None:
            report_gather(name or name_of(function), declaration)
        with aliases.counting_versions():
            whole = full_tensor(tensor)
        copies.append((tensor, whole, aliases.stamp(whole)))
        return whole

    args, kwargs = replace((args, kwargs), Sharded, whole_of)
    result = function(*args, **kwargs)
    results = [each for each in find(result, Tensor) if _has_memory(each)]
    for tensor, whole, before in copies:
        if whole.shape != tensor.shape:
            raise ValueError(
                f"{name or name_of(function)} changes the shape of a sharded tensor in place; use "
                "the form that returns a new tensor"
            )
        if aliases.stamp(whole) != before:
            aliases.write(tensor, whole, history=torch.is_grad_enabled())
        elif writes_unseen:
            aliases.write(tensor, whole, raw=True)
        if any(each is whole for each in results):
            result = replace(result, Tensor, lambda x, a=whole, b=tensor: b if x is a else x)  # type: ignore[misc]
        if any(each is not whole and share_storage(each, whole) for each in results):
            aliases.link(aliases.Link(tensor, whole), whole)
    return aliases.watched(result)


def _has_memory(tensor: Tensor) -> bool:
    if _torch.dispatch.has_own_dispatch(type(tensor)):
        return False
    return tensor.layout is torch.strided and not tensor.is_nested
