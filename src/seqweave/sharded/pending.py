"""A result that other ranks are computing, and that is fetched when it is first used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.nested import find
from seqweave.sharded.rulebook import spellings
from seqweave.sharded.tensor import Wrapper

# What pipelines do to one branch's result before they call the model for the other.
_WAITING = frozenset(
    function
    for name in "__getitem__ bfloat16 clone contiguous float half neg permute squeeze to".split()  # noqa: SIM905
    for function in spellings(name)
)


class Pending(Wrapper):
    outline: Tensor  # on the meta device
    example: Tensor  # of its dtype and device
    fetch: Callable[[], None]  # which calls `arrive`
    value: Tensor | None
    derived: list[Callable[[Tensor], None]]

    def __new__(cls, outline: Tensor, device: torch.device, fetch: Callable[[], None]) -> Pending:
        self: Any = _torch.dispatch.make_wrapper(
            cls, outline.shape, outline.stride(), dtype=outline.dtype, device="meta"
        )
        self.outline, self.example = outline, outline.new_empty(0, device=device)
        self.fetch, self.value, self.derived = fetch, None, []
        return self

    def arrive(self, value: Tensor) -> None:
        self.value = value
        while self.derived:
            self.derived.pop(0)(value)

    def like(self) -> Tensor:
        return self.example

    def unwrapped(self) -> Tensor:
        if self.value is None:
            self.fetch()
        if self.value is None:
            raise ValueError("this result of a guidance branch was lost when its request failed")
        return self.value

    def first_look(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.value is not None or function not in _WAITING or args[0] is not self:
            return NotImplemented
        rest = args[1:]
        if find((rest, kwargs), Tensor) or find((rest, kwargs), (str, torch.device)):  # type: ignore[arg-type]
            return NotImplemented
        result = Pending(function(self.outline, *rest, **kwargs), self.example.device, self.fetch)
        self.derived.append(lambda value: result.arrive(function(value, *rest, **kwargs)))
        return result
