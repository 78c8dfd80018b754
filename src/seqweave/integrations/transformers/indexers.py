"""Indexers, as DeepSeek V3.2's: each query scores all keys, and attends to its best ones.

A rank scores its own queries against all the indexer's keys, which are narrow. The scores, the
chosen indices and the mask made of them stay sharded by rows, so nothing is length by length.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from seqweave import hooks
from seqweave.sharded.redistribute import full_tensors, shard
from seqweave.sharded.rulebook import Function, collective, decomposition, spellings
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, to_local

_COMPARISONS = "lt le gt ge sub __lt__ __le__ __gt__ __ge__ __sub__"
_OUTER = frozenset(function for name in _COMPARISONS.split() for function in spellings(name))


def install(model: nn.Module, undo: ExitStack) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):
            hooks.override(module, "forward", _on_own_queries, undo=undo)


def _on_own_queries(module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    # A compiler fuses a comparison with the cut of its rows.
    for each in () if is_dynamo_compiling() else (*args, *kwargs.values()):
        if isinstance(each, Sharded):
            with _OwnRows(each.sharding):
                return forward(*args, **kwargs)
    return forward(*args, **kwargs)


class _OwnRows(TorchFunctionMode):
    """Shards a whole column of positions as it meets a row of them, to make a causal mask."""

    def __init__(self, sharding: Sharding) -> None:
        super().__init__()
        self.sharding = sharding

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _OUTER and len(args) == 2 and type(args[0]) is type(args[1]) is Tensor:
            args = self._own(args[0], args[1]), self._own(args[1], args[0])
        return function(*args, **(kwargs or {}))

    def _own(self, column: Tensor, row: Tensor) -> Tensor:
        is_column = column.dim() > 1 and column.shape[-2:] == (self.sharding.length, 1)
        if not (is_column and row.dim() > 0 and row.size(-1) > 1):
            return column
        return shard(column, self.sharding.at(column.dim() - 2))


@decomposition("transformers:prepare_indexer_keys transformers:prepare_compression_groups")
def on_wholes(function: Function, *args: Any, **kwargs: Any) -> Any:
    """An indexer's keys are narrow, so all ranks get them."""
    return function(*full_tensors(args), **full_tensors(kwargs))


@collective("transformers:build_selection_mask")
def selection_mask(function: Function, topk_indices: Sharded, kv_length: int) -> Any:
    if not _by_rows(topk_indices):
        return NotImplemented
    return _same_rows(function(topk_indices.local, kv_length), topk_indices)


@collective("transformers:build_attention_mask_from_topk")
def attention_mask(
    function: Function, config: Any, topk_indices: Sharded, query_states: Tensor, kv_length: int
) -> Any:
    """It reads only the dtype and the device of the queries."""
    if not _by_rows(topk_indices):
        return NotImplemented
    mask = function(config, topk_indices.local, to_local(query_states), kv_length)
    return None if mask is None else _same_rows(mask, topk_indices)


def _by_rows(tensor: Any) -> bool:
    return isinstance(tensor, Sharded) and tensor.sharding.dim == tensor.dim() - 2


def _same_rows(result: Tensor, like: Sharded) -> Tensor:
    return from_local(result, like.sharding.at(result.dim() - 2))
