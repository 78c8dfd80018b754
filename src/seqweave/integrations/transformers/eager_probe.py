"""Whether a model's own `eager_attention_forward` is what `seqweave.attention` computes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch

from seqweave._torch.compiler import assume_constant_result
from seqweave.integrations.transformers.stock import is_stock

_STANDARD = 5  # module, query, key, value, mask


@assume_constant_result
def eager_options(function: Callable[..., Any]) -> tuple[str, ...] | None:
    """The keywords that it reads, and "module.sinks" if it uses those. `None`: it is no match."""
    return _probed(function)


@functools.cache
def _probed(function: Any) -> tuple[str, ...] | None:
    # A probe sees a few tokens, so it could miss what a user's function does to many.
    if not is_stock(function):
        return None
    # In a new thread no mode, autocast or checkpoint sees these operations.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe, function).result()


def _probe(function: Callable[..., Any]) -> tuple[str, ...] | None:
    parameters = list(inspect.signature(function).parameters.values())[_STANDARD:]
    names = tuple(each.name for each in parameters if each.kind != each.VAR_KEYWORD)
    query, key, value, mask = torch.randn(4, 1, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    sinks = torch.tensor([0.5, 1.0])
    module = SimpleNamespace(num_key_value_groups=1, head_dim=4, training=False, sinks=sinks)
    try:
        found = function(module, query, key, value, mask, scaling=0.7, dropout=0.0, softcap=2.0)[0]
    except (AttributeError, TypeError):
        return None
    scores = 0.7 * query @ key.mT
    scores = mask + (2.0 * (scores / 2.0).tanh() if "softcap" in names else scores)
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(1, 2, 4, 1)], dim=-1)
    for logits, options in ((scores, names), (with_sinks, (*names, "module.sinks"))):
        expected = (logits.softmax(-1)[..., :4] @ value).transpose(1, 2)
        if torch.allclose(found, expected, atol=1e-2):
            return options
    return None
