"""Give the rules a library's plain Python functions, such as the kernel of a recurrence.

If every rule declines, the function's own code runs on the sharded tensors.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch, call, patches
from seqweave.context import ContextParallel
from seqweave.markers import marker
from seqweave.nested import find, replace
from seqweave.sharded.dispatch import state, try_rules, with_values
from seqweave.sharded.redistribute import shard
from seqweave.sharded.rulebook import RULES, Function, Kind, binds, register_rule
from seqweave.sharded.sharding import Ranks
from seqweave.sharded.tensor import Sharded, Wrapper, to_local

_SIMPLE = Tensor, int, float, str, type(None)
# Where a model may look a function up as it calls it.
_HOMES = """
    torch.nn.attention.flex_attention torch.nn.attention.varlen flash_attn flash_attn_interface
    flash_attn.flash_attn_interface flash_attn_3.flash_attn_interface
""".split()  # noqa: SIM905
_functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
_tokens: dict[str, tuple[Function, str, int]] = {}


def kernel_rule(
    *keys: str, tokens: tuple[str, int], kind: Kind = Kind.COLLECTIVE
) -> Callable[[Function], Function]:
    """`tokens` names an argument and its tokens' dimension, for the tracer."""

    def register(rule: Function) -> Function:
        _tokens.update(dict.fromkeys(keys, (rule, *tokens)))
        return register_rule(kind, *keys)(rule)

    return register


def intercept(model: nn.Module) -> None:
    """Those that the model's modules, their processors, their classes or their files hold."""
    modules = list(model.modules())
    holders = [
        *modules,
        *(vars(each)["processor"] for each in modules if "processor" in vars(each)),
    ]
    classes = {base for each in {*map(type, holders)} for base in each.__mro__}
    sources = {each.__module__ for each in classes}.union(_HOMES)
    files = [sys.modules[name] for name in sources if name in sys.modules]
    for holder in [*holders, *classes, *files]:
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if isinstance(value, nn.Module):
                # The `kernels` package makes a module of a function, and finds it by its identity.
                key = f"{type(value).__module__.partition('.')[0]}:{name}"
                is_function = hasattr(value, "kernel_layer_name") and "forward" not in vars(value)
                if key in RULES and is_function:
                    patches.patch(value, "forward", _with_rules(value.forward, key, value))
            elif inspect.isbuiltin(value) and _is_apply(value):  # it was taken before our patch
                patches.patch(holder, name, value.__self__.apply)  # type: ignore[attr-defined]
            elif (key := _key(value)) in RULES:
                patches.patch(holder, name, _with_rules(value, key, value))
            elif type(value) is functools.partial and (key := _key(value.func)) in RULES:
                ruled = _with_rules(value.func, key, value.func)
                patches.patch(holder, name, functools.partial(ruled, *value.args, **value.keywords))
            elif (
                isinstance(value, staticmethod) and (key := _key(inner := value.__func__)) in RULES
            ):
                patches.patch(holder, name, staticmethod(_with_rules(inner, key, inner)))


def _is_apply(method: Any) -> bool:
    is_function = isinstance(method.__self__, type(torch.autograd.Function))
    return is_function and method.__name__ == "apply"


def _key(function: Any) -> str:
    """Empty for someone else's wrapper, to which `functools.wraps` has given the same name."""
    if not inspect.isfunction(function):
        return ""
    package = str(function.__module__).partition(".")[0]
    author = function.__globals__.get("__name__", "").partition(".")[0]
    is_wrapper = hasattr(function, "__wrapped__") and author not in (package, "torch")
    return "" if is_wrapper else f"{package}:{function.__name__}"


def _with_rules(function: Function, key: str, original: Any) -> Function:
    name = f"{key} {id(original)}"

    def for_rules(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Rules look for the function's siblings in its file.
    for_rules.__module__, for_rules.__name__ = original.__module__, key.partition(":")[2]
    for_rules.__wrapped__ = function  # type: ignore[attr-defined]
    _functions[name] = for_rules

    @functools.wraps(function, updated=())  # or `torch.compiler.disable` on it would hide its rules
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _run(key, for_rules, args, kwargs)
        values = [*args, *kwargs.values()]
        values = [each for own in values for each in (own if type(own) is tuple else [own])]
        is_marked = call.current.cell.value.is_parallel and key != "torch:flex_attention"
        if is_marked and all(isinstance(n, _SIMPLE) for n in values):
            return _in_graph(name, args, kwargs)
        return function(*args, **kwargs)

    return run


@_torch.compiler.never_compiled
def _run(key: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    def by_rules(args: Any, kwargs: dict[str, Any]) -> Any:
        has_shards = find((args, kwargs), Sharded)
        result = try_rules(RULES[key] if has_shards else (), function, args, kwargs)
        return function(*args, **kwargs) if result is NotImplemented else result

    if not find((args, kwargs), Wrapper):
        return function(*args, **kwargs)
    return with_values(by_rules, args, kwargs, function)


def _shapes(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """By the rule on one rank, since the function may launch a kernel that takes no fake tensor."""
    key, kwargs = name.partition(" ")[0], dict(kwargs)  # the tracer's cannot be changed
    with _torch.compiler.as_compiling(), state.passing():
        if key in _tokens and binds(_tokens[key][0], len(args), tuple(kwargs)):
            rule, argument, dim = _tokens[key]
            bound = inspect.signature(rule).bind(None, *args, **kwargs).arguments
            lead = find((bound.get(argument), kwargs), Tensor)[0]
            ranks = Ranks(ContextParallel._stand_in(torch.empty(1, dtype=torch.int64)), True)
            own = shard(lead, ranks.owners(lead.size(dim)).at(dim))
            args, kwargs = replace((args, kwargs), Tensor, lambda x: own if x is lead else x)
        try:
            return replace(_run(key, _functions[name], args, kwargs), Sharded, to_local)
        except RuntimeError as error:
            _torch.compiler.break_graph(f"{key} cannot be traced: {error}")


@marker(_shapes)
def _in_graph(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return _run(name.partition(" ")[0], _functions[name], args, kwargs)
