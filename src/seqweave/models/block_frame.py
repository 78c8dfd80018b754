"""Hooks that name a block, and shard the hidden states that enter it whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from seqweave import scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models import blocks, inputs
from seqweave.models.frames import CallArguments, Frame
from seqweave.nested import find
from seqweave.scope import Scope
from seqweave.sharded.tensor import Sharded, share_storage

LayoutHint = Callable[[dict[str, Any], int], Layout | None]


class Sharder(Protocol):
    cp: ContextParallel
    found_tokens: bool

    def shard(self, tensor: Tensor, dim: int, layout: Layout | None = None) -> Tensor: ...

    def shard_tokens(self, tensor: Tensor, dim: int, batch_dim: int | None) -> Tensor: ...


class BlockFrame(Frame):
    """What it does depends on the arguments alone, so a checkpoint's replay does the same."""

    def __init__(
        self, path: str, route: Sharder, block: nn.Module, shards: bool, layout: LayoutHint | None
    ) -> None:
        super().__init__(path)
        self.route, self.shards, self.layout = route, shards, layout
        self.names, self.widths = inputs.positional_names(block), blocks.widths(block)

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        inside = scope.state.scope._replace(layer=self.layer)
        if not self.shards:
            return inside, []
        given = inputs.by_name(self.names, *arguments)
        ordered = [given[name] for name in self.names if name in given]
        ordered += [each for name, each in given.items() if name not in self.names]
        context = given.get("encoder_hidden_states")
        if context is not None and isinstance(given.get("hidden_states"), Sharded):
            # However long, text that is only attended to needs no communication if it stays whole.
            ordered = [each for each in ordered if isinstance(each, Tensor) and each is not context]
        states = blocks.hidden_states(ordered, self.widths)
        if states and self.layout is None:
            scope.assign(self.route, "found_tokens", True)
        return inside, [(each, self._shard(each, given)) for each in states]

    def _shard(self, tensor: Tensor, given: dict[str, Any]) -> Tensor:
        dim, batch_dim = blocks.token_dims(tensor.shape)
        length = tensor.size(dim)
        if not torch.compiler.is_dynamo_compiling() and _has_unseen_alias(tensor, given):
            return tensor
        if self.layout is None:
            return self.route.shard_tokens(tensor, dim, batch_dim)
        layout = None if isinstance(tensor, Sharded) else self.layout(given, length)
        return tensor if layout is None else self.route.shard(tensor, dim, layout)

    def arguments(self, arguments: CallArguments, saved: Any) -> CallArguments | None:
        args, kwargs = arguments
        changed = [(whole, shard) for whole, shard in saved if shard is not whole]
        for whole, shard in changed:
            args = tuple([_swap(whole, shard, each) for each in args])
            kwargs = {name: _swap(whole, shard, each) for name, each in kwargs.items()}
        return (args, kwargs) if changed else None


def _has_unseen_alias(tensor: Tensor, given: dict[str, Any]) -> bool:
    """An inference tensor has no version, so a write through another view would go unnoticed."""
    if type(tensor) is not Tensor or not tensor.is_inference():
        return False
    others = [each for each in find(given, Tensor) if type(each) is Tensor and each is not tensor]
    return any(each.layout is torch.strided and share_storage(each, tensor) for each in others)


def _swap(old: Tensor, new: Tensor, value: Any) -> Any:
    return new if isinstance(value, Tensor) and value is old else value
