"""flash-attn 4: windows, packed sequences and block sparsity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.backends import hardware
from seqweave.backends.block_sparsity import block_lists
from seqweave.backends.kernels.flash import FlashPackage, is_deterministic, varlen_of, window_of
from seqweave.backends.kernels.flex import Flex
from seqweave.backends.protocol import Options, Request

_SPARSE_BLOCKS = {90: (128, 128), 100: (256, 128), 103: (256, 128)}  # queries and keys, by GPU
_LARGE_HEADS = (192, 128), (256, 256)  # of K and V: all above 128 that sm100 and sm110 take
_SPARSE_HEAD = 128  # larger heads have tiles that do not divide those blocks


class Flash4(FlashPackage):
    """Where its blocks do not line up with a block mask's, that launch goes to flex attention."""

    name, package, module = "flash_4", "flash-attn-4", "flash_attn.cute.interface"
    repository = "kernels-community/flash-attn4", 0
    capabilities = range(80, 130)
    one_head_size = False
    takes_blocks = True
    flex = Flex()

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        capability = hardware.of(request.device).capability
        if request.gradients and capability < 90:
            return f"it has no backward for an sm{capability} GPU"
        if request.gradients and request.deterministic and capability >= 120:
            return f"it has no deterministic backward for an sm{capability} GPU"
        sizes = self.padded_sizes(request.head_size, request.value_size)
        if 100 <= capability < 120 and max(sizes) > 128 and sizes not in _LARGE_HEADS:
            return (
                f"on an sm{capability} GPU it takes K and V head sizes up to 128, or "
                f"{' or '.join(map(str, _LARGE_HEADS))}, not {sizes}"
            )
        if capability == 90 and request.gradients and request.grouped and sizes[0] != sizes[1]:
            return "on an sm90 GPU its backward takes grouped heads only if K and V have one size"
        if not request.blocks:
            return None
        lists = getattr(kernels, "BlockSparseTensorsTorch", None)
        if "block_size" not in getattr(lists, "_fields", ()):
            return "this build is too old for block masks"
        if capability not in _SPARSE_BLOCKS:
            return f"it has no block sparsity on an sm{capability} GPU"
        if max(request.head_size, request.value_size) > _SPARSE_HEAD:
            return f"with a block mask it takes head sizes up to {_SPARSE_HEAD}"
        if request.gradients and request.deterministic:
            return "its backward with a block mask is not deterministic"
        return self.flex.refusal(request)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        if options.blocks and not _lines_up(options):
            return self.flex.forward(query, key, value, options)
        return super().attend(query, key, value, options)

    def differentiate(
        self, grad_out: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
    ) -> Sequence[Tensor]:
        if options.blocks and not _lines_up(options):
            query, key, value = inputs
            return self.flex.backward(grad_out, query, key, value, out, lse, options)
        return super().differentiate(grad_out, inputs, out, lse, options)

    def run(self, inputs: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        keywords = self._keywords(options, backward=False)
        return self.kernels._flash_attn_fwd(*inputs, **keywords, return_lse=True)

    def run_backward(self, tensors: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        grad_out, *inputs, out, lse = tensors
        keywords = self._keywords(options, backward=True)
        return self.kernels._flash_attn_bwd(
            *inputs, out, grad_out, lse, **keywords, deterministic=is_deterministic()
        )[:3]

    def _keywords(self, options: Options, backward: bool) -> dict[str, Any]:
        causal, left, right = window_of(options, unlimited=None)
        keywords = {
            **varlen_of(options),
            "softmax_scale": float(options.scale),
            "causal": causal,
            "window_size_left": left,
            "window_size_right": right,
            "softcap": options.softcap or 0.0,
        }
        if options.blocks:
            size = _sparse_block(options.blocks.flags.device)
            _, full = options.blocks.classify(size)
            counts, indices = block_lists(full.mT if backward else full)  # backward walks by keys
            keywords["pack_gqa"] = False  # packed heads would share one list of blocks
            keywords["block_sparse_tensors"] = self.kernels.BlockSparseTensorsTorch(
                torch.zeros_like(counts), indices, counts, indices, block_size=size
            )
        return keywords


def _sparse_block(device: torch.device) -> tuple[int, int]:
    return _SPARSE_BLOCKS[hardware.of(device).capability]


def _lines_up(options: Options) -> bool:
    assert options.blocks is not None
    geometry = options.blocks.geometry
    return geometry.kernel_blocks(_sparse_block(geometry.device)).aligned
