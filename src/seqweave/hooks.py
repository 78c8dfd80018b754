"""Change a model from outside, in ways that can be undone."""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch
from seqweave._torch.modules import WRAPPED_CHILDREN

OVERRIDES = "_seqweave_overrides"  # on an object, as a list


def unwrapped(module: nn.Module) -> nn.Module:
    """The module itself, out of any wrappers."""
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    names = ("module",) if is_ddp else WRAPPED_CHILDREN
    inner = [child for name, child in module.named_children() if name in names]
    return unwrapped(inner[0]) if inner else module


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by its path, as if none were wrapped."""
    return {
        ".".join(name for name in path.split(".") if name not in WRAPPED_CHILDREN): module
        for path, module in model.named_modules(remove_duplicate=False)
    }


class Undo(contextlib.ExitStack):
    """In a deep copy of a model, its callbacks restore the copy and not the original."""

    route: Any = None  # what it undoes, for `check_model`
    contexts: Any = None  # and the ranks, for a request

    def callback(self, callback: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        self.push(partial(_call, partial(callback, *args, **keywords)))
        return callback


def _call(callback: Callable[[], object], *exception: object) -> None:
    callback()


def before(module: nn.Module, hook: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Add a forward pre-hook with keywords, which runs after those that are there."""
    key = _free_key(module, hook, undo)
    hooks, with_keywords, _, _ = _torch.modules.module_hooks(module)
    hooks[key], with_keywords[key] = hook, True


def after(
    module: nn.Module, hook: Callable[..., Any], undo: contextlib.ExitStack, always: bool = False
) -> None:
    """Add a forward hook, which runs before those that are there, `always` even on an error."""
    key = _free_key(module, hook, undo)
    _, _, hooks, always_run = _torch.modules.module_hooks(module)
    ordered = {key: hook, **hooks}
    hooks.clear()  # after `move_to_end`, torch 2.11's compiler would mix the hooks up
    hooks.update(ordered)
    if always:
        always_run[key] = True


def _free_key(module: nn.Module, hook: Callable[..., Any], undo: contextlib.ExitStack) -> str:
    # torch would give each hook its own number, on which the compiler specialises. With keys that
    # repeat from block to block, the blocks can share one graph.
    key, taken = f"seqweave {getattr(hook, '__qualname__', 'hook')}", _own_keys(module)
    while key in taken:
        key += "+"
    if not taken:
        _Override(module, "forward", _with_hooks, ())
    undo.callback(_remove, module, key)
    return key


def _own_keys(module: nn.Module) -> list[str]:
    return [
        key for each in _torch.modules.module_hooks(module) for key in each if isinstance(key, str)
    ]


def _remove(module: nn.Module, key: str) -> None:
    for each in _torch.modules.module_hooks(module):
        each.pop(key, None)
    for each in [] if _own_keys(module) else list(vars(module).get(OVERRIDES, ())):
        if each.wrapper is _with_hooks:
            each.remove()


@partial(_torch.compiler.never_compiled, callees=False)
def _with_hooks(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """torch runs no hook after an interrupt. And a graph notices a new `forward`, but no hook."""
    try:
        return forward(*args, **kwargs)
    except (KeyboardInterrupt, SystemExit):
        _, _, hooks, always_run = _torch.modules.module_hooks(module)
        for key in list(hooks):
            if isinstance(key, str) and key in always_run:
                hooks[key](module, args, None)
        raise


def override(
    module: Any, name: str, wrapper: Callable[..., Any], *bound: Any, undo: contextlib.ExitStack
) -> None:
    """Make a method of one object call `wrapper(module, method, *bound, ...)`.

    Unlike a hook, it also sees direct calls of `forward`. It keeps the signature for libraries.
    """
    undo.callback(_Override(module, name, wrapper, bound).remove)


class _Override:
    """The object holds it, and gets a method that looks it up. So blocks can share a graph."""

    def __init__(
        self, module: Any, name: str, wrapper: Callable[..., Any], bound: tuple[Any, ...]
    ) -> None:
        self.module, self.name, self.bound = module, name, bound
        self.wrapper: Callable[..., Any] | None = wrapper
        self.method, self.of_class = getattr(module, name), name not in vars(module)
        self.index = index = len(vars(module).setdefault(OVERRIDES, []))

        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            own = self._seqweave_overrides[index]
            inner = own.method
            if own.of_class and not is_dynamo_compiling():  # the class may be patched later
                inner = getattr(type(self), name).__get__(self)
            if own.wrapper is None:
                return inner(*args, **kwargs)
            return own.wrapper(self, inner, *own.bound, *args, **kwargs)

        functools.update_wrapper(method, getattr(self.method, "__func__", self.method))
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.signature(self.method)
        signature = signature.replace(parameters=[first, *signature.parameters.values()])
        vars(method).update(__signature__=signature, seqweave_index=index)
        method.__name__ = name  # by which a method is pickled
        vars(module)[OVERRIDES].append(self)
        vars(module)[name] = types.MethodType(
            _torch.compiler.never_compiled(method, callees=False), module
        )

    def remove(self) -> None:
        """One that another wrapper has covered stays, and passes calls on."""
        self.wrapper, self.bound, own = None, (), vars(self.module)
        while (links := own.get(OVERRIDES)) and links[-1].wrapper is None and links[-1].on_top():
            last = links.pop()
            own[last.name] = last.method
            if last.of_class:
                del own[last.name]
            if not links:
                del own[OVERRIDES]

    def on_top(self) -> bool:
        function = getattr(vars(self.module).get(self.name), "__func__", None)
        ours = getattr(function, "__globals__", None) is globals()
        return ours and function.seqweave_index == self.index  # type: ignore[union-attr]


def is_only_ours(module: Any, name: str) -> bool:
    """Whether the method is its class's, apart from our overrides."""
    own = [each for each in vars(module).get(OVERRIDES, ()) if each.name == name]
    return bool(own) and own[0].of_class and (is_dynamo_compiling() or own[-1].on_top())


def running_modules() -> list[nn.Module]:
    """Innermost first. Read from the stack, since a hook on every module would slow every call."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame for frame in frames if frame.f_code.co_name == _torch.modules.MODULE_CALL)
    return [each for frame in calls if isinstance(each := frame.f_locals.get("self"), nn.Module)]


def undo_stack(model: nn.Module, attribute: str) -> Undo:
    """A stack that the model holds under `attribute` until it is closed."""
    undo = vars(model)[attribute] = Undo()
    undo.callback(delattr, model, attribute)
    return undo
