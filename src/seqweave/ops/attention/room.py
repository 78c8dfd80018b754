"""One byte buffer for what a compiled Ulysses saves, in place of the shards.

A graph must know the size of what it saves before the call is planned. So the buffer has room for
what Ulysses receives, and for the shards too, in case another strategy is chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from seqweave.comm.transport import ALIGNMENT, TensorSpec, aligned
from seqweave.config import ContextParallelConfig
from seqweave.layouts.layout import Layout
from seqweave.schedule.clusters import Cluster
from seqweave.schedule.heads import kv_heads_of, share_heads
from seqweave.schedule.stages import AttentionSpec, Strategy

_USUAL_DEGREE = 8  # a machine's GPUs
_SLACK = 32 * ALIGNMENT  # between the tensors, of which each chunk of heads has up to four


def room_for(
    shards: Sequence[Tensor],
    config: ContextParallelConfig | None,
    cluster: Cluster | None,
    layouts: tuple[Layout, Layout],
    mask_spec: str,
) -> int:
    """Its bytes, the same on all ranks; 0 unless Ulysses is likely. This can be traced."""
    (query, key, value), ranks = shards, layouts[0].ranks
    degree = config.ulysses_degree if config else min(ranks, _USUAL_DEGREE)
    on_accelerator = cluster.multiprocessors > 0 if cluster else query.device.type != "cpu"
    if not on_accelerator or degree == 1 or not (config or mask_spec in ("", "causal")):
        return 0
    if any("replicated" in each.spec for each in layouts) or any(t.dim() != 4 for t in shards):
        return 0
    # The tracer makes `max` symbolic by itself, and torch 2.11's cannot take `sym_max` of ints.
    larger: Any = max if torch.compiler.is_dynamo_compiling() else torch.sym_max
    queries, keys = (reduce(larger, each.sizes) for each in layouts)
    heads, kv_heads = ((each.size(2) + degree - 1) // degree * degree for each in (query, key))
    pair = (key.size(3) + value.size(3)) * query.dtype.itemsize  # Q and O, or K and V
    lse = max(query.dtype.itemsize, 4)
    return query.size(0) * (queries * heads * (pair + lse) + keys * kv_heads * pair) + _SLACK


def fits(spec: AttentionSpec, strategy: Strategy, room: int) -> bool:
    """Whether there is room on every rank for what Ulysses would keep."""
    degree, ratio = strategy.config.ulysses_degree, spec.heads // spec.kv_heads
    queries, keys = (degree * max(each.sharded_sizes) for each in (spec.queries, spec.keys))

    def kept(heads: range) -> int:
        def rows(count: int) -> int:
            return sum(
                aligned(count * n * spec.itemsize) for n in (spec.head_size, spec.value_size)
            )

        lse = len(heads) * max(spec.itemsize, 4)
        return queries * (rows(len(heads)) + lse) + keys * rows(len(kv_heads_of(heads, ratio)))

    shares = zip(*share_heads(spec.heads, ratio, degree, strategy.chunks), strict=True)
    return spec.batch * max(sum(map(kept, chunks)) for chunks in shares) + _SLACK <= room


def pack(tensors: Sequence[Tensor], room: int) -> Tensor:
    buffer = torch.empty(room, dtype=torch.uint8, device=tensors[0].device)
    for place, tensor in zip(unpack(buffer, tensors), tensors, strict=True):
        place.copy_(tensor)
    return buffer


def unpack(buffer: Tensor, specs: Sequence[Tensor | TensorSpec]) -> list[Tensor]:
    views, start = [], 0
    for each in specs:
        views.append(buffer.narrow(0, start, each.nbytes).view(each.dtype).view(each.shape))
        start += aligned(each.nbytes)
    return views
