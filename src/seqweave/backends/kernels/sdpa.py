"""The kernels behind PyTorch's SDPA on GPUs: flash on ROCm and XPU, memory-efficient and cuDNN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad

from seqweave import _torch
from seqweave.backends import hardware
from seqweave.backends.kernels.accelerated import (
    HALF,
    Accelerated,
    Differentiable,
    Rebased,
    dense,
    repeat_heads,
    round_up,
)
from seqweave.backends.protocol import Options, Request, heads_first


def torch_refusal(backend: Accelerated, request: Request, kernel: SDPBackend) -> str | None:
    """The raw ops skip SDPA's checks, which know the bad builds and GPUs. So ask those."""
    dropout_p = 0.5 * request.dropout
    size, value_size = backend.padded_sizes(request.head_size, request.value_size)
    query, key, value = (
        torch.empty(1, 1, 64, last, dtype=request.dtype, device=request.device)
        for last in (size, size, value_size)
    )
    gates = torch.backends.cuda
    accepts = getattr(gates, f"can_use_{kernel.name.lower()}")
    with sdpa_kernel(kernel), torch.set_grad_enabled(request.gradients):
        query.requires_grad_(request.gradients)
        if accepts(gates.SDPAParams(query, key, value, None, dropout_p, False, False)):
            return None
    return (
        f"this PyTorch does not offer it on this GPU for {request.dtype} and head sizes {size} "
        f"and {value_size}{' with gradients' * request.gradients}"
        f"{' with dropout' * request.dropout}"
        f"{' in deterministic mode' * request.deterministic}"
    )


class SdpaFlash(Differentiable):
    """Full and causal only. XPU has no other form, and ROCm anchors its windows top left."""

    def __init__(self, platform: str) -> None:
        self.name, self.platforms = f"{platform}_flash", (platform,)

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        if "xpu" in self.platforms:
            return None  # it has no gate that Python can ask
        return torch_refusal(self, request, SDPBackend.FLASH_ATTENTION)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _torch.kernels.sdpa_flash(
            *heads_first(query, key, value), is_causal=options.causal, scale=options.scale
        )
        return out.transpose(1, 2), lse

    def differentiate(
        self, grad_out: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
    ) -> Sequence[Tensor]:
        grads = _torch.kernels.sdpa_flash_backward(
            *heads_first(grad_out, *inputs, out), lse, **_lengths(inputs), **_shared(out, options)
        )
        return heads_first(*grads)


class Efficient(Differentiable):
    name = "efficient"
    platforms = ("cuda", "rocm")
    capabilities = range(50, 1000)
    dtypes = (*HALF, torch.float32)
    largest_head = 2**16
    one_head_size = False
    takes_bias = broadcasts_bias = draws_dropout = True

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        if request.dropout and hardware.of(request.device).platform != "cuda":
            return "it has no dropout on ROCm that backward can replay"
        return torch_refusal(self, request, SDPBackend.EFFICIENT_ATTENTION)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        rebased = Rebased(options.bias)
        out, lse, *_ = _torch.kernels.sdpa_efficient(
            *heads_first(query, *repeat_heads(query.size(2), key, value)),
            _aligned_bias(rebased.bias, query, key),
            compute_log_sumexp=True,
            dropout_p=options.dropout_p,
            is_causal=options.causal,
            scale=options.scale,
        )
        return out.transpose(1, 2), rebased.true_lse(lse[..., : query.size(1)])

    def differentiate(
        self, grad_out: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
    ) -> Sequence[Tensor]:
        query, key, value = inputs
        rebased = Rebased(options.bias)
        lse = rebased.kernel_lse(lse)
        if hardware.of(query.device).platform == "cuda":
            lse = pad(lse, (0, -lse.size(2) % 32), value=math.inf)
        grads = _torch.kernels.sdpa_efficient_backward(
            *heads_first(grad_out, query, *repeat_heads(query.size(2), key, value)),
            _aligned_bias(rebased.bias, query, key),
            out.transpose(1, 2),
            lse,
            grad_input_mask=[True, True, True, False],
            **_shared(out, options),
        )
        grad_query, *others = heads_first(*grads[:3])
        if key.size(2) < query.size(2):
            groups = [each.unflatten(2, (key.size(2), -1)) for each in others]
            others = [each.sum(3, dtype=torch.float32) for each in groups]
        return [grad_query, *others]


class Cudnn(Differentiable):
    """A lone key or query is given twice.

    cuDNN refuses one key, and on Blackwell is silently wrong for one query. The second key adds
    log 2 to the LSE, and the second query's upstream gradient is 0.
    """

    name = "cudnn"
    one_head_size = False
    takes_bias = broadcasts_bias = True

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        return torch_refusal(self, request, SDPBackend.CUDNN_ATTENTION)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        if key.size(1) == 1:
            out, lse = self.attend(query, _twice(key), _twice(value), options)
            return out, lse - math.log(2)
        if query.size(1) == 1:
            out, lse = self.attend(_twice(query), key, value, options)
            return out[:, :1], lse[..., :1]
        rebased = Rebased(options.bias)
        out, lse, *_ = _torch.kernels.sdpa_cudnn(
            # The output takes the query's layout, and backward's plans assume that it is dense.
            *heads_first(dense(query), key, value),
            _aligned_bias(rebased.bias, query, key),
            compute_log_sumexp=True,
            is_causal=options.causal,
            scale=options.scale,
        )
        return out.transpose(1, 2), rebased.true_lse(lse[..., 0])

    def differentiate(
        self, grad_out: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
    ) -> Sequence[Tensor]:
        query, key, value = inputs
        if key.size(1) == 1:
            inputs = query, _twice(key), _twice(value)
            grads = self.differentiate(grad_out, inputs, out, dense(lse + math.log(2)), options)
            return [grads[0], *(each.sum(1, keepdim=True) for each in grads[1:])]
        if query.size(1) == 1:
            grad_out, lse = pad(grad_out, (0, 0, 0, 0, 0, 1)), _twice(lse, dim=2)
            inputs = _twice(query), key, value
            grads = self.differentiate(dense(grad_out), inputs, dense(_twice(out)), lse, options)
            return [grads[0][:, :1], *grads[1:]]
        rebased = Rebased(options.bias)
        grads = _torch.kernels.sdpa_cudnn_backward(
            *heads_first(grad_out, dense(query), key, value, out),
            rebased.kernel_lse(lse)[..., None],
            attn_bias=_aligned_bias(rebased.bias, query, key),
            **_lengths(inputs),
            **_shared(out, options),
        )
        return heads_first(*grads)


def _twice(tensor: Tensor, dim: int = 1) -> Tensor:
    return torch.cat([tensor, tensor], dim)


def _aligned_bias(bias: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """In the query's dtype and the scores' shape, with rows that start 16 elements apart."""
    if bias is None:
        return None
    batch, queries, heads, _ = query.shape
    keys = key.size(1)
    rows = query.new_empty(*bias.shape[:3], round_up(keys, 16))
    return rows[..., :keys].copy_(bias).expand(batch, heads, queries, keys)


def _lengths(inputs: Sequence[Tensor]) -> dict[str, Any]:
    """Offsets must be None: even an empty tensor selects the packed form."""
    query, key, _ = inputs
    return {"cum_seq_q": None, "cum_seq_k": None, "max_q": query.size(1), "max_k": key.size(1)}


def _shared(out: Tensor, options: Options) -> dict[str, Any]:
    """Keywords of every backward op."""
    if options.dropout_p:  # only the efficient kernel, which reads these on the host
        seed, offset = torch.tensor([options.seed, 0], device="cpu")
    else:
        seed = offset = out.new_empty((), dtype=torch.int64)
    return {
        "philox_seed": seed,
        "philox_offset": offset,
        "dropout_p": options.dropout_p,
        "is_causal": options.causal,
        "scale": options.scale,
    }
