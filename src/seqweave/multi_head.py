"""The function behind `nn.MultiheadAttention`, so that what it calls can be intercepted."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import functional


def opened(**names: Any) -> Callable[..., Any]:
    """torch's own code, past its opening dispatch, and with these in place of what it calls."""
    source = functional.multi_head_attention_forward
    names = {**source.__globals__, "has_torch_function": _never, **names}
    return FunctionType(source.__code__.replace(), names, argdefs=source.__defaults__)


def _never(_: object) -> bool:
    return False
