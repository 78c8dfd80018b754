"""Linear layers with the quantised weights of bitsandbytes and torchao."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqweave.integrations.kernels.token_wise import row_wise, sharding_of_rows
from seqweave.sharded.rulebook import Function, collective
from seqweave.sharded.tensor import Sharded, from_local

_first_by_rows = row_wise(0)


@collective("bitsandbytes:MatMul4Bit bitsandbytes:MatMul8bitFp")
def dequantized_product(function: Function, rows: Tensor, weight: Any, out: Any, *rest: Any) -> Any:
    return _first_by_rows(function, rows, weight, out, *rest) if out is None else NotImplemented


@collective("bitsandbytes:MatMul8bitLt")
def int8_product(
    function: Function, rows: Tensor, weight: Any, out: Any, bias: Any, state: Any
) -> Any:
    """With a threshold, LLM.int8 picks its outlier features over all the tokens."""
    if state is None or state.threshold > 0:
        return NotImplemented
    return dequantized_product(function, rows, weight, out, bias, state)


collective("bitsandbytes:gemm_4bit")(_first_by_rows)


@collective("torchao:Float8Tensor torchao:Int8Tensor")
def quantized_activations(function: Function, rows: Tensor, weight: Any, bias: Any = None) -> Any:
    """Activations may be quantised with one scale for each row, or one for the tensor."""
    if (
        function is not functional.linear
        or isinstance(weight, Sharded)
        or isinstance(bias, Sharded)
    ):
        return NotImplemented
    options, kinds = weight.act_quant_kwargs, sys.modules["torchao.quantization.granularity"]
    granularity = None if options is None else options.granularity
    per_row = type(granularity) is kinds.PerRow and getattr(granularity, "dim", -1) == -1
    if options is None or per_row or type(granularity) is kinds.PerToken:
        return _first_by_rows(function, rows, weight, bias)
    if (
        type(granularity) is not kinds.PerTensor
        or getattr(weight, "act_pre_scale", None) is not None
    ):
        return NotImplemented
    # The scale follows from the extremes. So each rank adds two rows that have those of all ranks.
    sharding = sharding_of_rows(rows)
    assert isinstance(rows, Sharded)
    flat = rows.local.flatten(0, -2)
    lows, highs = sharding.cp._all_gather(torch.stack(flat.detach().aminmax())).unbind(1)
    extremes = torch.stack([lows.min(), highs.max()])[:, None].expand(2, flat.size(1))
    result = function(torch.cat([flat, extremes]), weight, bias)[:-2]
    return from_local(result.unflatten(0, rows.local.shape[:-1]), sharding)


@collective("torchao:Int4Tensor torchao:Int4PreshuffledTensor torchao:Int4TilePackedTo4dTensor")
@collective("torchao:Int4PlainInt32Tensor torchao:IntxUnpackedToInt8Tensor torchao:NF4Tensor")
def quantized_weights(function: Function, rows: Tensor, weight: Any, bias: Any = None) -> Any:
    """These quantise each row of activations alone, if at all."""
    if function is not functional.linear:
        return NotImplemented
    return _first_by_rows(function, rows, weight, bias)
