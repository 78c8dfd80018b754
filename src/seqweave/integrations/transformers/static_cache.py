"""transformers' static cache, of which each rank stores its share. Windows' layers stay whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

from seqweave import _torch, call
from seqweave.sharded.caches import own_share
from seqweave.sharded.graph_pass import ranks_named
from seqweave.sharded.tensor import resized, to_local


def in_place_of(initialise: Callable[..., None]) -> Callable[..., None]:
    """For `StaticLayer.lazy_initialization`, so that the whole is never allocated."""

    def lazy_initialization(layer: Any, /, *args: Any, **kwargs: Any) -> None:
        tokens = call.current.cell.value.hints
        if tokens is None or not is_static(layer) or torch.compiler.is_compiling():
            return initialise(layer, *args, **kwargs)
        length, layer.max_cache_len = layer.max_cache_len, 0
        try:
            initialise(layer, *args, **kwargs)
        finally:
            layer.max_cache_len = length
        return shard(layer, tokens.ranks)

    return lazy_initialization


def is_static(layer: Any) -> bool:
    return type(layer) is StaticLayer


def shard(layer: Any, ranks: str) -> None:
    for name in ("keys", "values"):
        old: Tensor = getattr(layer, name)
        whole = (
            old
            if old.size(2)
            else old.new_empty(resized(old.shape, 2, layer.max_cache_len), device="meta")
        )
        setattr(layer, name, own := own_share(whole, ranks_named(ranks), 2, old.device))
        _torch.compiler.mark_static_address(to_local(own))
