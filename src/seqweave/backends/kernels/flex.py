"""FlexAttention: any mask together with a softcap, skipping the blocks that the mask hides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import flex_attention as flex

from seqweave import _torch
from seqweave.backends.block_sparsity import BlockSparsity, block_lists
from seqweave.backends.kernels.accelerated import HALF, Differentiable
from seqweave.backends.protocol import Options, heads_first

_VARIANTS = 256  # past dynamo's own limit of 8, a call would hold all its scores in memory
_BLOCK = 128  # tokens; flex's own default


class Flex(Differentiable):
    name, package, module = "flex", "triton", "triton"
    platforms = ("cuda", "rocm", "xpu")
    dtypes = (*HALF, torch.float32)
    head_multiple = 16
    one_head_size = False
    takes_bias = broadcasts_bias = takes_blocks = takes_softcap = True

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        cap = None
        if options.softcap:
            cap = query.new_full((), options.softcap, dtype=torch.float32)
        inputs, scale, blocks = heads_first(query, key, value), options.scale, options.blocks
        with _torch.compiler.recompile_limit(_VARIANTS):
            if blocks is None:
                out, lse = _compiled(_attend)(inputs, scale, options.causal, options.bias, cap)
            else:
                size = _block_size(blocks, query.requires_grad and torch.is_grad_enabled())
                flags = blocks.flags.expand(*inputs[0].shape[:2], -1, -1)
                tensors = flags, *blocks.geometry.indices, *blocks.classify((size, size))
                out, lse = _compiled(_attend_blocks)(inputs, scale, cap, tensors, size < _BLOCK)
        return out.transpose(1, 2), lse

    def differentiate(
        self, grad_out: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
    ) -> Sequence[Tensor]:
        """Flex has no backward to call, but its LSE has a gradient: differentiate the merge."""
        # Inside a custom op, only leaving inference mode turns autograd back on. The hooks hide
        # this graph from a checkpoint around the call.
        with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            query, key, value = leaves = [each.detach().requires_grad_() for each in inputs]
            own_out, own_lse = self.attend(query, key, value, options)
            with torch.no_grad():
                share = (own_lse - lse).exp().transpose(1, 2)[..., None]
                grad_own = grad_out * share
                grad_lse = (grad_own * (own_out.float() - out)).sum(-1).transpose(1, 2)
            return torch.autograd.grad((own_out, own_lse), leaves, (grad_own, grad_lse))


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)


def _block_size(blocks: BlockSparsity, gradients: bool) -> int:
    """Forward can follow a mask's blocks of 64. Backward's own tiles span 128 tokens."""
    return _BLOCK // 2 if blocks.geometry.block_size % _BLOCK and not gradients else _BLOCK


def _attend_blocks(
    inputs: Sequence[Tensor],
    scale: float,
    cap: Tensor | None,
    tensors: Sequence[Tensor],
    small: bool,
) -> tuple[Tensor, Tensor]:
    flags, rows, columns, first_key, stop_key, partial, full = tensors

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return flags[b, h, rows[i], columns[j]] & (first_key[i] <= j) & (j < stop_key[i])

    def capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score if cap is None else cap * torch.tanh(score / cap)

    size = _BLOCK // 2 if small else _BLOCK
    blocks = flex.BlockMask.from_kv_blocks(
        *block_lists(partial),
        *block_lists(full),
        BLOCK_SIZE=size,
        mask_mod=visible,
        seq_lengths=(inputs[0].size(2), inputs[1].size(2)),
        compute_q_blocks=inputs[0].requires_grad,
    )
    tiles = {"BLOCK_M": size, "BLOCK_N": size} if small else None
    return _flex_attention(inputs, capped, blocks, scale, tiles)


def _attend(
    inputs: Sequence[Tensor], scale: float, causal: bool, bias: Tensor | None, cap: Tensor | None
) -> tuple[Tensor, Tensor]:
    query, key, _ = inputs
    lengths = query.size(2), key.size(2)
    batch, heads = (None, None) if bias is None else bias.shape[:2]
    bias = None if bias is None else bias.expand(*query.shape[:2], *lengths)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j <= i if bias is None else bias[b, h, i, j] > -math.inf

    def modified(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = score if cap is None else cap * torch.tanh(score / cap)
        return score if bias is None else score + bias[b, h, i, j]

    blocks = None
    if causal or bias is not None:
        blocks = flex.create_block_mask(visible, batch, heads, *lengths, device=query.device)
    return _flex_attention(inputs, modified, blocks, scale, None)


def _flex_attention(
    inputs: Sequence[Tensor],
    score_mod: Callable[..., Tensor],
    blocks: flex.BlockMask | None,
    scale: float,
    tiles: Any,
) -> tuple[Tensor, Tensor]:
    query, key, value = inputs
    wanted = flex.AuxRequest(lse=True)
    out, extra = flex.flex_attention(
        query, key, value, score_mod, blocks, scale, True, kernel_options=tiles, return_aux=wanted
    )
    assert extra.lse is not None
    return out, extra.lse
