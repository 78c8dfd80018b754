"""Operations that read a token's neighbours, on shards. All of this can be compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from seqweave import _torch, limits
from seqweave.context import ContextParallel
from seqweave.encoding import integers
from seqweave.layouts.layout import Layout
from seqweave.layouts.placements import most_runs, read_part
from seqweave.ops.halo_exchange import halo_centres_op, halo_op, halo_positions_op
from seqweave.ops.halo_routes import own_runs
from seqweave.ops.tangents import tangent_error


def halo(
    function: Callable[[Tensor], Tensor],
    shard: Tensor,
    *,
    cp: ContextParallel,
    layout: Layout | None = None,
    before: int = 0,
    after: int = 0,
    dim: int = 1,
) -> Tensor:
    """Slide a window over a sharded sequence, as a convolution, a shift or a pooling does.

    Each run of a rank's tokens is widened by its neighbours, which are zeros past the sequence's
    ends. `function` runs once on all the runs, and windows that span two are dropped:

        before=2, zigzag     rank 0 holds   a b         g h
                             function gets  0 0 a b e f g h
                             and gives          A B . . G H

    Args:
        function: Turns `n + before + after` rows into `n`, each from its own window alone, as a
            convolution without padding does.
        shard: This rank's tokens. It may be shorter than the window, or empty.
        cp: The ranks. All of them must make this call.
        layout: Which tokens each rank holds. By default, the shards lie in rank order.
        before: How many earlier tokens each result reads.
        after: How many later tokens each result reads.
        dim: The tokens' dimension, in `shard` and in the result.

    Returns:
        This rank's shard of `function` of the whole sequence, padded with zeros.

    Raises:
        ValueError: An argument is invalid on some rank, or `function` gives another length.
        RankMismatchError: The ranks' calls differ.
    """
    widened = widen(shard, cp, layout, before, after, dim)
    result, windows = function(widened), widened.size(dim) - before - after
    if result.size(dim) != windows:
        raise ValueError(
            f"with before={before} and after={after}, function must give {before + after} rows "
            f"fewer than it gets in dimension {dim}, but gave "
            f"{widened.size(dim) - result.size(dim)} fewer; it must not pad or stride there"
        )
    if layout is None:
        return result.narrow(dim, 0, shard.size(dim))
    return trim(result, cp, layout, before + after, dim)


def widen(
    shard: Tensor, cp: ContextParallel, layout: Layout | None, before: int, after: int, dim: int
) -> Tensor:
    """What `halo` hands its function. Zeros may follow the runs, so it holds at least a window."""
    error, runs = "", 1
    if not all(isinstance(n, int) and 0 <= n <= limits.HALO for n in (before, after)):
        error = f"before and after must be integers from 0 to {limits.HALO:,}"
        before = after = 0
    if layout is not None and not isinstance(layout, Layout):
        error, layout = f"layout must be a Layout, got {type(layout).__name__}", None
    if layout is not None and layout.ranks == cp.size:
        runs = _most_runs(layout, cp.rank)
    size = shard.size(dim) if -shard.dim() <= dim < shard.dim() else 0
    count = max(size, 1) + runs * (before + after)
    return _fetch(shard, cp, layout, [integers([before, after])], "halo", dim, count, error)


def trim(windows: Tensor, cp: ContextParallel, layout: Layout, reach: int, dim: int) -> Tensor:
    """This rank's shard, from a result for each window of `reach + 1` widened rows."""
    size = layout.sizes[cp.rank]
    if layout.spec in ("contiguous", "sizes", "replicated"):
        return windows.narrow(dim, 0, size)
    encoding = layout.spec, list(layout.data), cp.rank, reach, size, windows.device
    return windows.index_select(dim, halo_centres_op(*encoding))


def widened_positions(
    widened: Tensor, cp: ContextParallel, layout: Layout, before: int, after: int, dim: int
) -> Tensor:
    """The global position of each row that `widen` gave. Its zeros lie outside the sequence."""
    encoding = layout.spec, list(layout.data), cp.rank, before, after
    return halo_positions_op(*encoding, widened.size(dim), widened.device)


def _most_runs(layout: Layout, rank: int) -> int:
    """The compiler needs this beforehand, and sees only a layout's spec and sizes."""
    if not torch.compiler.is_compiling():
        # This is cached, and a checkpoint's replay must not see fewer operations than its forward.
        with _torch.dispatch.without_dispatch_modes():
            return max(len(own_runs(layout.placement(), rank)[0]), 1)
    total = 0
    for part in layout.spec.split(","):
        _, kind, block = read_part(part)
        if kind in ("striped", "cyclic"):
            total += layout.sizes[rank] // int(block or 1) + 1
        else:
            total += most_runs(part, layout.ranks) or 1  # a replicated part is one run
    return total


def fetch_ranges(
    shard: Tensor,
    cp: ContextParallel,
    layout: Layout,
    ranges: Sequence[tuple[int, int, int, int]],
    dim: int,
) -> Tensor:
    """The rows that this rank asks for, end to end; zeros at positions outside the sequence.

    `ranges` lists `(rank, start, stop, step)` for all the ranks, and is the same on all.
    """
    own = [max(-((a - b) // step), 0) for rank, a, b, step in ranges if rank == cp.rank]
    table = integers([number for each in ranges for number in each])
    return _fetch(shard, cp, layout, [table], "ranges", dim, sum(own))


def fetch_index(
    shard: Tensor, cp: ContextParallel, layout: Layout, index: Tensor, target: Layout, dim: int
) -> Tensor:
    """This rank's shard, under `target`, of `whole.index_select(dim, index)`.

    `index` is whole and the same on all ranks. The host reads it, so keep it on the CPU. A position
    outside the sequence, also a negative one, gives zeros.
    """
    data = [index.to("cpu", torch.int64), *target.data]
    return _fetch(shard, cp, layout, data, f"index:{target.spec}", dim, target.sizes[cp.rank])


def _fetch(
    shard: Tensor,
    cp: ContextParallel,
    layout: Layout | None,
    request_data: list[Tensor],
    request_spec: str,
    dim: int,
    count: int,
    error: str = "",
) -> Tensor:
    encoding = ([], "") if layout is None else (list(layout.data), layout.spec)
    gradients = torch.is_grad_enabled() and shard.requires_grad
    request = request_data, request_spec, dim, count
    error = error or tangent_error([shard])
    return halo_op(shard, cp._handle, *encoding, *request, gradients, error)[0]
