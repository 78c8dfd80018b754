"""Hooks that name a block, and shard the hidden states that enter it whole."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import scope
from seqweave.layouts.layout import Layout
from seqweave.models import blocks, inputs
from seqweave.models.frames import CallArguments, Frame
from seqweave.nested import replace
from seqweave.scope import Scope
from seqweave.sharded import isolation
from seqweave.sharded.tensor import Sharded, as_shards, gather, version

if TYPE_CHECKING:
    from seqweave.models.route import ShardedRoute

LayoutHint = Callable[[dict[str, Any], int], Layout | None]

_UNEVEN = 1.25  # times an even share, from which a gather is worth its cost


class _Entrance(NamedTuple):
    whole: Tensor
    shard: Any
    version: int


class BlockFrame(Frame):
    """What it does depends on the arguments alone, so a checkpoint's replay does the same."""

    def __init__(
        self,
        path: str,
        route: ShardedRoute,
        block: nn.Module,
        shards: bool,
        layout: LayoutHint | None,
    ) -> None:
        super().__init__(path)
        self.route, self.shards, self.layout = route, shards, layout
        self.names, self.widths = inputs.positional_names(block), blocks.widths(block)

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        inside = scope.state.scope._replace(layer=self.layer)
        entrances: list[_Entrance] = []
        if not self.shards or isolation.is_probing():
            return inside, entrances
        given = inputs.by_name(self.names, *arguments)
        ordered = [given[name] for name in self.names if name in given]
        ordered += [each for name, each in given.items() if name not in self.names]
        context = given.get("encoder_hidden_states")
        if context is not None and isinstance(given.get("hidden_states"), Sharded):
            # However long, text that is only attended to needs no communication if it stays whole.
            ordered = [each for each in ordered if isinstance(each, Tensor) and each is not context]
        with as_shards():
            states = blocks.hidden_states(ordered, self.widths)
        if states and self.layout is None:
            scope.assign(self.route, "found_tokens", True)
        for whole in states:
            if isinstance(whole, Sharded):
                shard = self._rebalanced(whole)
            else:
                shard = self._shard(whole, given)
            if shard is not None:
                entrances.append(_Entrance(whole, shard, version(shard)))
        return inside, entrances

    def _shard(self, whole: Tensor, given: dict[str, Any]) -> Tensor | None:
        dim = blocks.token_dim(whole)
        length = whole.size(dim)
        if self.layout is None:
            return self.route.shard(whole, dim) if length >= self.route.cp.size else None
        layout = self.layout(given, length)
        return None if layout is None else self.route.shard(whole, dim, layout)

    def _rebalanced(self, tensor: Sharded) -> Tensor | None:
        """A reshape may have left few ranks with all the tokens, as when each holds a frame."""
        old, ranks = tensor.sharding, self.route.cp.size
        if self.layout is not None or is_dynamo_compiling() or old.owners.is_as_hinted():
            return None
        dim = blocks.token_dim(tensor)
        even = math.ceil(tensor.size(dim) / ranks) / tensor.size(dim)
        if max(old.layout.sizes) / old.length < _UNEVEN * even:
            return None
        return self.route.shard(gather(tensor), dim)

    def arguments(self, arguments: CallArguments, saved: Any) -> CallArguments | None:
        args, kwargs = arguments
        for whole, shard, _ in saved:
            args = tuple([_swap(whole, shard, each) for each in args])
            kwargs = {name: _swap(whole, shard, each) for name, each in kwargs.items()}
        return (args, kwargs) if saved else None

    def leave(self, module: nn.Module, output: Any, saved: Any) -> Any:
        for whole, shard, before in saved:
            if version(shard) != before:  # the block's caller may count on that change
                whole.copy_(gather(shard, "a change in place to its input"))
                output = replace(output, Sharded, partial(_swap, shard, whole))
        return output


def _swap(old: Tensor, new: Tensor, value: Any) -> Any:
    return new if isinstance(value, Tensor) and value is old else value
