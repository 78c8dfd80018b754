"""Raise a `ValueError` from code that may be traced, where it would become a compiler error."""

import torch
from torch import Tensor

from seqweave.ops.effects import mark_communicating


def refuse(message: str) -> None:
    """Raise now or, if this is traced, when the graph gets here. Tracing then goes on."""
    if not torch.compiler.is_compiling():
        raise ValueError(message)
    _refuse_op(torch.empty(0, device="cpu"), message)


def refuse_local(what: str) -> None:
    refuse(
        f"{what} ran without seqweave, on this rank's shard alone. The tokens are split, so "
        "attention must call scaled_dot_product_attention or seqweave.attention"
    )


@torch.library.custom_op("seqweave::refuse", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _refuse_op(anchor: Tensor, message: str) -> None:
    raise ValueError(message)


_refuse_op.register_fake(lambda *_: None)
mark_communicating(_refuse_op)
