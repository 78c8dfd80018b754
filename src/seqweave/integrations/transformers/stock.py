"""Tell transformers' own functions from those that a user has put in their place."""

from __future__ import annotations

from typing import Any

from seqweave._torch.compiler import assume_constant_result


@assume_constant_result
def is_stock(function: Any) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.")


def if_stock(*functions: Any) -> list[Any]:
    """Each, or `None` for one that was replaced before seqweave imported it."""
    return [each if is_stock(each) else None for each in functions]
