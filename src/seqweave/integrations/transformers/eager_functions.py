"""The `eager_attention_forward` functions that are what `seqweave.attention` computes.

Each model has a copy of its own, so one is known by a digest of its code. Any other runs as it is.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from seqweave._torch.compiler import assume_constant_result
from seqweave.integrations.transformers.stock import is_stock

# Llama's, BERT's, GPT-NeoX's, CLIP's, ViT's and their variants. Then gpt-oss's.
_PLAIN = """
    5b908ea23fcb 9c62dff7386f 5ba995920226 eed32ca1003d 7036ff52b1dc 4832ff3455c9
    c4d6835db5f0 a1bd28a1b29d bbeaa20f7827 ee852f186103 db13c38b6035 85470a4e7c36 2a70bcdafd0e
    a0db95a4db17 e91ac7b5d40d
"""
_WITH_SINKS = "97932fe11e95 07972e5d4040 59f8f0e5cc11 f421aaf0a2fe a6a369fcbaa1"

# What each reads beside `scaling` and `dropout`.
KNOWN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_PLAIN.split(), ()),
    **dict.fromkeys(_WITH_SINKS.split(), ("sinks",)),
    "6260d11b4b20": ("softcap",),  # Gemma 2's
    "c11846f7f069": ("position_bias",),  # T5's
}


@assume_constant_result
def eager_options(function: Callable[..., Any]) -> tuple[str, ...] | None:
    """`None` for a function that is not known."""
    return KNOWN.get(digest(function)) if is_stock(function) else None


@functools.cache
def digest(function: Any) -> str:
    """Of its statements, whatever their comments and line breaks."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except OSError:  # it was installed without its source
        return ""
    statements = "\n".join(map(ast.unparse, definition.body))  # type: ignore[attr-defined]
    return hashlib.sha256(statements.encode()).hexdigest()[:12]
