"""What the first rank holds in place of a served pipeline or model, or of a part of one."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any, Protocol

from torch import Tensor, nn

from seqweave.nested import leaves

# From the served object: a name is an attribute, and a tuple of one is an item.
Path = tuple[Any, ...]


class Leader(Protocol):
    target: Any

    def lead(self, path: Path, method: str, args: Any, kwargs: dict[str, Any]) -> Any: ...


def resolve(target: Any, path: Path) -> Any:
    return reduce(
        lambda x, step: getattr(x, step) if type(step) is str else x[step[0]], path, target
    )


class StandIn:
    """Calls and assignments run on all ranks. Data is read from the first rank's own."""

    __slots__ = "_leader", "_path"
    _leader: Leader
    _path: Path

    def __init__(self, leader: Leader, path: Path = ()) -> None:
        object.__setattr__(self, "_leader", leader)
        object.__setattr__(self, "_path", path)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(_real(self))

    def __repr__(self) -> str:
        return f"<a served {type(_real(self)).__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._leader.lead(self._path, "__call__", args, kwargs)
        owner = self._path[:-1]  # as `to` and `eval` give
        return (
            StandIn(self._leader, owner)
            if result is resolve(self._leader.target, owner)
            else result
        )

    def __getattr__(self, name: str) -> Any:
        return _part(self, name)

    def __getitem__(self, key: Any) -> Any:
        return _part(self, (key,))

    def __setattr__(self, name: str, value: Any) -> None:
        self._leader.lead(self._path, "__setattr__", (name, value), {})

    def __delattr__(self, name: str) -> None:
        self._leader.lead(self._path, "__delattr__", (name,), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._leader.lead(self._path, "__setitem__", (key, value), {})

    def __len__(self) -> int:
        return len(_real(self))

    def __bool__(self) -> bool:
        return bool(_real(self))

    def __iter__(self) -> Iterator[Any]:
        real = _real(self)
        return iter(real) if hasattr(real, "keys") else map(self.__getitem__, range(len(real)))


def path_of(value: Any) -> Path | None:
    return value._path if type(value) is StandIn else None


def _real(stand_in: StandIn) -> Any:
    return resolve(stand_in._leader.target, stand_in._path)


def _part(owner: StandIn, step: Any) -> Any:
    path = *owner._path, step
    value = resolve(owner._leader.target, path)
    if isinstance(value, (list, tuple, dict)):
        is_part = any(isinstance(each, nn.Module) for each in leaves(value))
    else:
        is_part = not isinstance(value, (Tensor, type, int, str))
        is_part &= callable(value) or hasattr(value, "__dict__")
    return StandIn(owner._leader, path) if is_part else value
