"""Trade tokens for channels and back, for a kernel that needs all the tokens of a channel.

Tensors are `[batch, channels, tokens, ...]`. Before the trade a rank has all channels of its own
tokens, and after it all tokens of its share of the channels. Each way is the other's backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.comm.cp_group import CPGroup
from seqweave.comm.transport import TensorSpec
from seqweave.encoding import integers, target_of
from seqweave.layouts.layout import Layout
from seqweave.layouts.placements import Placement, read_layout
from seqweave.ops.attention.arguments import check_shard, describe_layout
from seqweave.ops.effects import mark_communicating
from seqweave.ops.tangents import tangent_error


def channel_share(channels: int, rank: int, ranks: int) -> slice:
    """A rank's channels, sized as by `torch.tensor_split`."""
    size, extra = channels // ranks, channels % ranks
    return slice(rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra))


def trade(
    tensors: Sequence[Tensor],
    channels: Sequence[int],
    handle: Tensor,
    rank: int,
    layout: Layout,
    to_channels: bool,
) -> list[Tensor]:
    """All the tensors in one round. `channels` has the whole number of each one's."""
    gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    sizes = list(channels), rank, layout.ranks, layout.length, layout.sizes[rank]
    encoding = handle, list(layout.data), layout.spec, *sizes, to_channels
    return all_to_all_op(list(tensors), None, *encoding, gradients, tangent_error(tensors))[:-1]


@torch.library.custom_op(
    "seqweave::all_to_all", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def all_to_all_op(
    tensors: list[Tensor],
    backward_of: Tensor | None,
    handle: Tensor,
    data: list[Tensor],
    spec: str,
    channels: list[int],
    rank: int,
    ranks: int,
    length: int,
    size: int,
    to_channels: bool,
    gradients: bool,
    deferred_error: str,
) -> list[Tensor]:
    """The traded tensors, and then the call's number. The four counts are for the compiler."""
    cp_group: CPGroup = target_of(handle)
    layout = read_layout(spec, data)
    operation = "all-to-all" if backward_of is None else "all-to-all backward"
    fields = {
        "operation": operation + ("" if backward_of is None else f", call {int(backward_of)}"),
        "need for gradients (requires_grad)": gradients,
        "direction": "to channels" if to_channels else "to tokens",
        "layout": describe_layout(layout),
        "tensors": [
            (t.size(0), n, *t.shape[3:], t.dtype) for t, n in zip(tensors, channels, strict=True)
        ],
        "device": tensors[0].device.type,
    }
    try:
        if deferred_error:
            raise ValueError(deferred_error)
        if layout.replicated:
            raise ValueError(f"cannot trade tokens that every rank holds, as under {layout}")
        for tensor in tensors if to_channels else ():
            check_shard("a tensor", tensor.size(2), layout, cp_group)
    except ValueError as error:
        cp_group.agree(fields, error)
        raise
    cp_group.agree(fields, None)
    with cp_group.communicating(operation, tensors[0].device):
        results = _results(tensors, channels, rank, ranks, length, size, to_channels)
        by_token, by_channel = (tensors, results) if to_channels else (results, tensors)
        ours, theirs = _blocks(by_token, by_channel, layout, rank)
        sends, targets = (ours, theirs) if to_channels else (theirs, ours)
        receives = {
            peer: [TensorSpec(tuple(block.shape), block.dtype) for block in blocks]
            for peer, blocks in targets.items()
        }
        arrival = cp_group.transport.exchange(
            operation, "tokens for channels", sends, receives, tensors[0].device
        )
        for peer, blocks in arrival().items():
            for target, block in zip(targets[peer], blocks, strict=True):
                target.copy_(block)
        return [*results, integers([cp_group.calls])]


def _blocks(
    by_token: Sequence[Tensor], by_channel: Sequence[Tensor], layout: Placement, rank: int
) -> tuple[dict[int, list[Tensor]], dict[int, list[Tensor]]]:
    """Views by peer: its channels of this rank's runs, and this rank's channels of its runs."""
    ours, theirs = {}, {}
    for peer in range(layout.ranks):
        shares = [channel_share(each.size(1), peer, layout.ranks) for each in by_token]
        ours[peer] = [
            tensor[:, share, run.rows.start : run.rows.stop]
            for tensor, share in zip(by_token, shares, strict=True)
            for run in layout.shard(rank).runs
        ]
        theirs[peer] = [
            tensor[:, :, run.start : run.stop : run.step]
            for tensor in by_channel
            for _, run in layout.shard(peer).runs
        ]
    return ours, theirs


def _results(
    tensors: Sequence[Tensor],
    channels: Sequence[int],
    rank: int,
    ranks: int,
    length: int,
    size: int,
    to_channels: bool,
) -> list[Tensor]:
    shares = [channel_share(count, rank, ranks) for count in channels]
    shapes = (
        [(s.stop - s.start, length) for s in shares]
        if to_channels
        else [(n, size) for n in channels]
    )
    return [
        t.new_empty(t.size(0), *shape, *t.shape[3:])
        for t, shape in zip(tensors, shapes, strict=True)
    ]


@all_to_all_op.register_fake
def _(tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [*_results(tensors, *arguments[4:10]), torch.empty(1, dtype=torch.int64, device="cpu")]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.number, ctx.encoding, ctx.to_channels = output[-1], inputs[2:10], inputs[10]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    grads, data = list(grads[:-1]), ctx.encoding[1]
    gradients = torch.is_grad_enabled() and any(each.requires_grad for each in grads)
    traded = all_to_all_op(
        grads, ctx.number, *ctx.encoding, not ctx.to_channels, gradients, tangent_error(grads)
    )
    return traded[:-1], None, None, [None] * len(data), *[None] * 9


all_to_all_op.register_autograd(_backward, setup_context=_save)
mark_communicating(all_to_all_op)
