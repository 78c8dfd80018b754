"""One forward pass over shards, which says how each attention call in it is sharded."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seqweave import scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models.manual import checkpoints
from seqweave.scope import Scope
from seqweave.sdpa_call import sharded_sdpa

Placed = tuple[ContextParallel | None, Layout | None, Layout | None]  # cp, layout, kv_layout


def check_layout(layout: Layout | None, cp: ContextParallel) -> None:
    if layout is not None and (not isinstance(layout, Layout) or layout.ranks != cp.size):
        raise ValueError(f"expected a Layout for {cp.size} ranks, got {layout!r}")


class ForwardPass:
    """A pass over shards that the caller made, of layouts that the caller states."""

    def __init__(
        self, cp: ContextParallel, layout: Layout | None, kv_layout: Layout | None = None
    ) -> None:
        self.cp, self.layout, self.kv_layout = cp, layout, kv_layout
        self.backend = scope.state.scope.backend  # for a checkpoint's replay
        self.is_split = True
        self.attended = False

    def route(
        self,
        around: Scope,
        query: Tensor,
        key: Tensor,
        cp: ContextParallel | None,
        layout: Layout | None,
        ordered: bool,
    ) -> Scope:
        scope.assign(self, "attended", True)
        if cp is not None and (cp is not self.cp or layout is not None):
            return around
        checkpoints.check_replayable(around)
        placed: Placed = self.cp, None, None
        if layout is None and min(query.dim(), key.dim()) > 1:
            placed = self.place(query, key, 1, ordered)
        return Scope(*placed, around.backend, around.layer)

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        scope.assign(self, "attended", True)
        checkpoints.check_replayable(scope.state.scope)
        placed, mask = self.place_sdpa(query, key, attn_mask, is_causal)
        if placed[0] is None and scope.state.scope.backend == "auto":  # nothing is left for us
            return scaled_dot_product_attention(
                query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        return sharded_sdpa(
            *placed, query, key, value, mask, dropout_p, is_causal, scale, enable_gqa
        )

    def place(self, query: Tensor, key: Tensor, dim: int, ordered: bool) -> Placed:
        """An `ordered` call depends on where the tokens are, or on how many."""
        return self.cp, self.layout, self.kv_layout

    def place_sdpa(
        self, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool
    ) -> tuple[Placed, Tensor | None]:
        """Also gives the mask, in global positions."""
        return self.place(query, key, -2, True), mask

    def holds(self, length: int) -> bool:
        """Whether a shard on this rank may have that many tokens."""
        return self.layout is None or self.layout.sizes[self.cp.rank] == length
