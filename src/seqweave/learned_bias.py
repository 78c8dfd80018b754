"""Attention under an additive mask that needs a gradient, which only torch's own kernels give.

K/V are all-gathered, so that each rank computes only its rows of the mask and of its gradient.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqweave._torch.kernels import BUILTIN_SDPA
from seqweave.context import ContextParallel
from seqweave.host_copies import upload
from seqweave.layouts.layout import Layout

MASKS = "dense", "dense causal &", "causal dense &"


def attend(
    shards: tuple[Tensor, Tensor, Tensor],
    bias: Tensor,
    causal: bool,
    cp: ContextParallel | None,
    layouts: tuple[Layout | None, Layout | None],
    scale: float | None,
    dropout_p: float,
    stream: int,
) -> Tensor:
    """As `seqweave.attention` takes them. Without `cp`, the call is local."""
    query, key, value = shards
    queries, rows = query.size(1), torch.arange(query.size(1), device="cpu")
    if cp is not None and (layout := layouts[0]) is not None:
        key, value = (cp.unshard(each, layouts[1] or layout) for each in (key, value))
        queries, rows, stream = layout.length, cp.positions(layout), cp.rank
        if bias.ndim > 1 and bias.size(-2) != 1:
            bias = cp.shard(bias, layout, dim=bias.ndim - 2)
    keys, bias = key.size(1), bias[(None,) * (4 - bias.ndim)].to(query.dtype)
    if causal:
        last = upload(rows, query.device)[:, None] + keys - queries
        bias = torch.where(torch.arange(keys, device=query.device) <= last, bias, -math.inf)
    repeats = query.size(2) // key.size(2)
    if repeats > 1:  # the kernels that take a bias take no groups
        key, value = (each.repeat_interleave(repeats, 2) for each in (key, value))
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    if dropout_p:
        return _with_dropout(query, key, value, bias, scale, dropout_p, stream).transpose(1, 2)
    return on_any_shard(query, key, value, bias, scale=scale).transpose(1, 2)


def on_any_shard(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: object, **options: object
) -> Tensor:
    """SDPA, also for a rank that has no token."""
    if query.numel() and key.numel() and value.numel():
        return BUILTIN_SDPA(query, key, value, mask, *args, **options)
    own = -3 if options.get("enable_gqa") else -2  # an empty result has the query's batch alone
    batch = torch.broadcast_shapes(*(each.shape[:own] for each in (query, key, value)))
    query = query.expand(*batch, *query.shape[own:])
    with sdpa_kernel(SDPBackend.MATH):  # torch 2.11's fused CPU kernel divides by zero
        out = BUILTIN_SDPA(query, key, value, mask, *args, **options)
    # torch leaves the operands out of an empty result's graph, but all ranks need one backward.
    given = [each for each in (query, key, value, mask) if each is not None and each.requires_grad]
    return out if out.numel() else out + sum(each.sum() for each in given)


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    scale: float | None,
    p: float,
    stream: int,
) -> Tensor:
    """SDPA would draw the same numbers on every rank, and leave their generators apart."""
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale) + bias
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    seed = torch.randint(2**62, (), device="cpu") + stream
    return (weights * _kept(seed, weights.detach(), p)).to(value.dtype) @ value


@torch.library.custom_op("seqweave::kept", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _kept(seed: Tensor, like: Tensor, p: float) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(int(seed))
    kept = torch.empty_like(like).bernoulli_(1 - p, generator=generator)
    return kept.div_(1 - p) if p < 1 else kept


_kept.register_fake(lambda seed, like, p: torch.empty_like(like))
