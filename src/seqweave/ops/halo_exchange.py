"""Custom ops by which each rank fetches rows from their owners, and returns their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from seqweave.comm.transport import TensorSpec
from seqweave.encoding import integers, target_of
from seqweave.layouts.placements import read_layout
from seqweave.ops.effects import mark_communicating
from seqweave.ops.halo_routes import (
    halo_centres,
    halo_positions,
    read_request,
    row_routes,
)
from seqweave.ops.tangents import tangent_error
from seqweave.ops.unshard import _agreed_layout

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@torch.library.custom_op("seqweave::halo", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def halo_op(
    shard: Tensor,
    handle: Tensor,
    data: list[Tensor],
    spec: str,
    request_data: list[Tensor],
    request_spec: str,
    dim: int,
    count: int,
    gradients: bool,
    deferred_error: str,
) -> tuple[Tensor, Tensor]:
    """The `count` rows that this rank wants, and the call's number."""
    cp_group = target_of(handle)
    fields = {"operation": "halo", "need for gradients (requires_grad)": gradients}
    try:
        request = read_request(request_spec, request_data)
        fields["rows"] = request.description
    except ValueError as error:
        deferred_error = deferred_error or str(error)
    layout = _agreed_layout(cp_group, fields, shard, dim, spec, data, None, deferred_error)
    with cp_group.communicating("halo", shard.device):
        routes = row_routes(request, layout, cp_group.rank, count, shard.device)
        sends = {peer: [rows.read(shard, dim)] for peer, rows in routes.sends.items()}
        receives = {peer: [_spec(shard, dim, size)] for peer, (size, _) in routes.receives.items()}
        arrival = cp_group.transport.exchange("halo", "rows", sends, receives, shard.device)
        result = _empty(shard, dim, count)
        routes.local.copy(shard, result, dim)
        routes.outside.clear(result, dim)
        for peer, (message,) in arrival().items():
            routes.receives[peer][1].copy(message, result, dim)
        return result, integers([cp_group.calls])


@torch.library.custom_op(
    "seqweave::halo_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _halo_backward_op(
    grad: Tensor,
    number: Tensor,
    handle: Tensor,
    data: list[Tensor],
    spec: str,
    request_data: list[Tensor],
    request_spec: str,
    dim: int,
    size: int,
    deferred_error: str,
) -> Tensor:
    """Each row's owner sums the gradients of its copies."""
    cp_group = target_of(handle)
    request = read_request(request_spec, request_data)
    fields = {"operation": f"backward of halo, call {int(number)}", "rows": request.description}
    layout = _agreed_layout(cp_group, fields, grad, dim, spec, data, size, deferred_error)
    with cp_group.communicating("halo backward", grad.device):
        routes = row_routes(request, layout, cp_group.rank, grad.size(dim), grad.device)
        sends = {}
        for peer, (length, rows) in routes.receives.items():
            sends[peer] = [grad.new_zeros(_spec(grad, dim, length).shape)]
            rows.add_back(sends[peer][0], grad, dim)
        receives = {peer: [_spec(grad, dim, rows.count)] for peer, rows in routes.sends.items()}
        arrival = cp_group.transport.exchange(
            "halo backward", "gradients", sends, receives, grad.device
        )
        result = _empty(grad, dim, size).zero_()
        routes.local.add_back(result, grad, dim)
        for peer, (message,) in arrival().items():
            routes.sends[peer].add_back(result, message, dim)
        return result


def _spec(tensor: Tensor, dim: int, length: int) -> TensorSpec:
    shape = list(tensor.shape)
    shape[dim] = length
    return TensorSpec(tuple(shape), tensor.dtype)


def _empty(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Channels stay last, or a convolution would transpose them back."""
    order = _CHANNELS_LAST.get(tensor.dim())
    if order is None or tensor.is_contiguous() or not tensor.is_contiguous(memory_format=order):
        order = torch.contiguous_format
    shape, dtype = _spec(tensor, dim, length)
    return torch.empty(shape, dtype=dtype, device=tensor.device, memory_format=order)


@halo_op.register_fake
def _(shard: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    dim, count = arguments[5:7]
    number = torch.empty(1, dtype=torch.int64, device="cpu")
    if not -shard.dim() <= dim < shard.dim():
        return torch.empty_like(shard), number  # the real op raises
    return _empty(shard, dim, count), number


@_halo_backward_op.register_fake
def _(grad: Tensor, *arguments: Any) -> Tensor:
    return _empty(grad, *arguments[6:8])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    shard, *encoding, dim = inputs[:7]
    size = shard.size(dim) if -shard.dim() <= dim < shard.dim() else 0
    ctx.arguments = output[1], *encoding, dim, size


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    _, _, data, _, request_data, *_ = ctx.arguments
    sharded = _halo_backward_op(grad, *ctx.arguments, tangent_error([grad]))
    return sharded, None, [None] * len(data), None, [None] * len(request_data), *[None] * 5


halo_op.register_autograd(_backward, setup_context=_save)
mark_communicating(halo_op)
mark_communicating(_halo_backward_op)


@torch.library.custom_op(
    "seqweave::halo_centres", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def halo_centres_op(
    spec: str, data: list[Tensor], rank: int, reach: int, size: int, device: torch.device
) -> Tensor:
    return halo_centres(read_layout(spec, data), rank, reach, device).clone()


@torch.library.custom_op(
    "seqweave::halo_positions", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def halo_positions_op(
    spec: str,
    data: list[Tensor],
    rank: int,
    before: int,
    after: int,
    count: int,
    device: torch.device,
) -> Tensor:
    positions = halo_positions(read_layout(spec, data), rank, before, after, device)
    return torch.nn.functional.pad(positions, (0, count - len(positions)), value=-1)


halo_positions_op.register_fake(lambda *a: torch.empty(a[5], dtype=torch.int64, device=a[6]))
halo_centres_op.register_fake(lambda *a: torch.empty(a[4], dtype=torch.int64, device=a[5]))
