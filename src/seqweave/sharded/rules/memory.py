"""Rules for code that reaches a tensor's memory, which it may change without a trace."""

from __future__ import annotations

from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from seqweave.call import DECLARE_MODULE, report_gather
from seqweave.sharded import aliases
from seqweave.sharded.redistribute import name_of
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.tensor import Sharded, is_dense, memory_order


@decomposition(*aliases.EXPOSING)
def address(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    """A kernel gets the memory of a whole copy, and what it writes there reaches the shard."""
    name = name_of(function)
    if name in ("numpy", "__array__", "__dlpack__"):
        function(tensor.local, *args, **kwargs)  # torch refuses one with a gradient, say
    report_gather(name, DECLARE_MODULE if name in ("data_ptr", "untyped_storage") else "")
    return function(aliases.exposed(tensor), *args, **kwargs)


@decomposition("as_strided as_strided_ as_strided_scatter as_strided_copy")
def as_strided(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The gathered tensor has no gaps and no offset, so strides mean the same only without."""
    if isinstance(tensor, Sharded) and (
        tensor.spec.offset or not is_dense(tensor, memory_order(tensor))
    ):
        refuse(function)
    return NotImplemented


@decomposition("data= set_ resize_ resize_as_", dist.irecv)
def refuse(function: Function, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"{name_of(function)} needs a tensor's own memory, and a sharded tensor has only a part; "
        "make a new tensor instead, or pass plan="
    )


@decomposition("record_stream")
def record_stream(function: Function, tensor: Sharded, stream: Any) -> None:
    tensor.local.record_stream(stream)
