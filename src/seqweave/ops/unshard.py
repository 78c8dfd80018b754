"""Custom ops between whole tensors and shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.comm.cp_group import CPGroup
from seqweave.comm.transport import TensorSpec
from seqweave.encoding import integers, target_of
from seqweave.layouts.placements import Placement, from_sizes, read_layout
from seqweave.layouts.tokens import Tokens
from seqweave.ops.attention.arguments import check_shard, describe_layout
from seqweave.ops.effects import mark_communicating
from seqweave.ops.tangents import tangent_error


@torch.library.custom_op("seqweave::positions", mutates_args=())
def positions_op(spec: str, data: list[Tensor], rank: int, size: int) -> Tensor:
    return read_layout(spec, data).shard(rank).positions()


@positions_op.register_fake
def _(spec: str, data: list[Tensor], rank: int, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.int64, device="cpu")


@torch.library.custom_op("seqweave::unshard", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def unshard_op(
    shard: Tensor,
    handle: Tensor,
    data: list[Tensor],
    spec: str,
    dim: int,
    length: int,
    gradients: bool,
    deferred_error: str,
) -> tuple[Tensor, Tensor]:
    """The whole tensor, and the call's number. Only the compiler reads `length`."""
    cp_group = target_of(handle)
    operation = {"operation": "unshard", "need for gradients (requires_grad)": gradients}
    layout = _agreed_layout(cp_group, operation, shard, dim, spec, data, None, deferred_error)
    with cp_group.communicating("unshard", shard.device):
        sharded, replicated = layout.parts(cp_group.rank)
        mine = [_rows(shard, dim, sharded)]
        sends = dict.fromkeys(range(cp_group.size), mine) if sharded.count else {}
        receives = {
            peer: [TensorSpec(_resized(shard, dim, size), shard.dtype)]
            for peer, size in enumerate(layout.sharded_sizes)
            if size
        }
        arrival = cp_group.transport.exchange("unshard", "shards", sends, receives, shard.device)
        whole = shard.new_empty(_resized(shard, dim, layout.length))
        _put(whole, dim, layout.replicated, _rows(shard, dim, replicated))
        for peer, (part,) in arrival().items():
            _put(whole, dim, layout.sharded[peer], part)
        return whole, integers([cp_group.calls])


@torch.library.custom_op(
    "seqweave::unshard_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _unshard_backward_op(
    grad: Tensor,
    number: Tensor,
    handle: Tensor,
    data: list[Tensor],
    spec: str,
    dim: int,
    size: int,
    deferred_error: str,
) -> Tensor:
    """Each owner sums its rows over the ranks. A replicated row is read from its own rank alone."""
    cp_group = target_of(handle)
    operation = {"operation": f"backward of unshard, call {int(number)}"}
    layout = _agreed_layout(cp_group, operation, grad, dim, spec, data, size, deferred_error)
    with cp_group.communicating("unshard backward", grad.device):
        sharded, _ = layout.parts(cp_group.rank)
        peers = [peer for peer in range(cp_group.size) if peer != cp_group.rank]
        sends = {
            peer: [_take(grad, dim, layout.sharded[peer])] for peer in peers if layout.sharded[peer]
        }
        part = TensorSpec(_resized(grad, dim, sharded.count), grad.dtype)
        receives = {peer: [part] for peer in peers if sharded.count}
        arrival = cp_group.transport.exchange(
            "unshard backward", "gradients", sends, receives, grad.device
        )
        held = [run.positions for run in layout.shard(cp_group.rank).runs] or [range(0)]
        result = torch.cat([_view(grad, dim, run) for run in held], dim)
        total = _rows(result, dim, sharded).to(torch.promote_types(grad.dtype, torch.float32))
        for (addend,) in arrival().values():
            total += addend
        _put(result, dim, sharded.rows, total)
        return result.contiguous()


def _agreed_layout(
    cp_group: CPGroup,
    operation: Mapping[str, object],
    tensor: Tensor,
    dim: int,
    spec: str,
    data: list[Tensor],
    size: int | None,
    deferred_error: str,
) -> Placement:
    """`size` is the shard's length, where `tensor` is not the shard."""
    fields = dict(operation)
    try:
        if deferred_error:
            raise ValueError(deferred_error)
        check_dim(tensor, dim)
        size = tensor.size(dim) if size is None else size
        layout = read_layout(spec, data) if spec else None
        fields["shape"] = ["tokens" if n < 0 else n for n in _resized(tensor, dim, -1)]
        fields.update(dtype=tensor.dtype, device=tensor.device.type, layout=describe_layout(layout))
        if layout:
            check_shard("the shard", size, layout, cp_group)
        elif cp_group.size > 1 and not cp_group.check:
            raise ValueError("with check=False the ranks do not exchange lengths, so pass layout=")
    except ValueError as error:
        cp_group.agree(fields, error)
        raise
    lengths = cp_group.agree(fields, None, () if layout else (size,))
    return layout or from_sizes(tuple(length for (length,) in lengths))


def all_gather(handle: Tensor, ranks: int, tensor: Tensor) -> Tensor:
    """Every rank's tensor, all of one shape, as `[ranks, *shape]` and with no gradient."""
    one_each = [integers([ranks, ranks])], "contiguous"
    return unshard_op(tensor.detach()[None], handle, *one_each, 0, ranks, False, "")[0]


def check_dim(tensor: Tensor, dim: int) -> None:
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"dim={dim} is out of range for a tensor of {tensor.dim()} dimensions")


def _resized(tensor: Tensor, dim: int, length: Any) -> tuple[int, ...]:
    shape = list(tensor.shape)
    shape[dim] = length
    return tuple(shape)


def _view(tensor: Tensor, dim: int, run: range) -> Tensor:
    return tensor[(slice(None),) * (dim % tensor.dim()) + (slice(run.start, run.stop, run.step),)]


def _take(tensor: Tensor, dim: int, runs: Sequence[range]) -> Tensor:
    parts = [_view(tensor, dim, run) for run in runs or [range(0)]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _rows(shard: Tensor, dim: int, tokens: Tokens) -> Tensor:
    return _take(shard, dim, tokens.rows)


def _put(tensor: Tensor, dim: int, runs: Sequence[range], values: Tensor) -> None:
    offset = 0
    for run in runs:
        _view(tensor, dim, run).copy_(values.narrow(dim, offset, len(run)))
        offset += len(run)


@unshard_op.register_fake
def _(shard: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    dim, length = arguments[3:5]
    number = torch.empty(1, dtype=torch.int64, device="cpu")
    if not -shard.dim() <= dim < shard.dim():
        return torch.empty_like(shard), number  # the real op raises
    return shard.new_empty(_resized(shard, dim, length)), number


@_unshard_backward_op.register_fake
def _(grad: Tensor, *arguments: Any) -> Tensor:
    dim, size = arguments[4:6]
    return grad.new_empty(_resized(grad, dim, size))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    shard, handle, data, spec, dim, *_ = inputs
    size = shard.size(dim) if -shard.dim() <= dim < shard.dim() else 0
    ctx.arguments = output[1], handle, data, spec, dim, size


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    data = ctx.arguments[2]
    sharded = _unshard_backward_op(grad, *ctx.arguments, tangent_error([grad]))
    return sharded, None, [None] * len(data), *[None] * 5


unshard_op.register_autograd(_backward, setup_context=_save)
mark_communicating(unshard_op)
mark_communicating(_unshard_backward_op)
