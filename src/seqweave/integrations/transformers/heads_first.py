"""`seqweave.attention` on the `[batch, heads, length, head size]` tensors of transformers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from seqweave import scope
from seqweave.attention import attention
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Mask
from seqweave.sharded.runs import cached_when_eager
from seqweave.sharded.tensor import Sharded, mark, plain

_replicated = cached_when_eager(Layout.replicated)


def tokens_are_sharded(*tensors: Tensor) -> bool:
    """Whether some are sharded, and only by tokens."""
    return {each.sharding.dim for each in tensors if isinstance(each, Sharded)} == {2}


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    dropout: float,
    mask: Mask | Tensor | None,
    backend: str = "auto",
    **options: Any,
) -> Any:
    """Gives `[batch, length, heads, head size]`. `backend` yields to one that seqweave was told."""
    options.update(mask=mask, scale=scale, dropout_p=dropout)
    options.update(backend=backend if scope.state.scope.backend == "auto" else None)
    keys = key.sharding if isinstance(key, Sharded) else None
    if keys is None or not isinstance(value, Sharded) or value.sharding.owners is not keys.owners:
        return attention(*[each.transpose(1, 2) for each in (query, key, value)], **options)

    # The usual case skips the rules, for the sake of the host in a decoding step.
    rows = query.sharding if isinstance(query, Sharded) else None
    own = query if rows is None else plain(query)
    layout = _replicated(own.size(2), keys.cp.size) if rows is None else rows.layout
    shards = [each.transpose(1, 2) for each in (own, plain(key), plain(value))]
    result = attention(*shards, cp=keys.cp, layout=layout, kv_layout=keys.layout, **options)
    if rows is None:
        return result
    # Aliases, since the op's own backward must not find its saved results marked.
    if isinstance(result, tuple):
        return mark(result[0][...], rows.at(1)), mark(result[1][...], rows)
    return mark(result[...], rows.at(1))
