"""Change an object's attributes, in ways that can be undone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from seqweave import hooks


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def wrap(owner: Any, undo: ExitStack, **wrappers: Callable[..., Any]) -> None:
    """Each method becomes `wrapper(method, *args, **kwargs)`."""
    for name, wrapper in wrappers.items():
        hooks.override(owner, name, _call, wrapper, undo=undo)


def _call(owner: Any, method: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(method, *args, **kwargs)


def inside(context: Callable[[], AbstractContextManager[Any]]) -> Callable[..., Any]:
    """A wrapper that runs its method inside a fresh `context()`."""

    def wrapper(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    return wrapper


class StateView:
    """accelerate's state with other answers. The state itself is shared by the whole process."""

    def __init__(self, state: Any, **answers: Any) -> None:
        vars(self).update(answers, actual=state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.actual, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.actual, name, value)

    def __repr__(self) -> str:
        return repr(self.actual)

    def __reduce__(self) -> tuple[Any, ...]:
        # A checkpoint pickles the trainer's arguments, and must load without seqweave.
        return type(self.actual), (), dict(vars(self.actual))
