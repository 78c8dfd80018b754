"""FlashAttention with windows and packed sequences: PyTorch's copy, and flash-attn 2 and 3."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from seqweave import _torch
from seqweave.backends import hardware
from seqweave.backends.kernels.accelerated import Differentiable, philox_state
from seqweave.backends.kernels.sdpa import torch_refusal
from seqweave.backends.protocol import Options, Request

_VARLEN = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"


class _Flash(Differentiable):
    """Packed tensors have no batch dimension for the kernel, and their LSE is [heads, tokens]."""

    takes_window = takes_packing = True

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        if options.packing:
            out, lse = self.run([query[0], key[0], value[0]], options)[:2]
            return out[None], lse[None]
        out, lse = self.run([query, key, value], options)[:2]
        return out, lse

    def differentiate(
        self, grad_out: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
    ) -> Sequence[Tensor]:
        tensors = [grad_out, *inputs, out, lse]
        if options.packing:
            grads = self.run_backward([each[0] for each in tensors], options)
            return [grad[None] for grad in grads]
        return self.run_backward(tensors, options)

    def run(self, inputs: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        raise NotImplementedError

    def run_backward(self, tensors: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        """`tensors` are the upstream gradient, query, key, value, output and LSE."""
        raise NotImplementedError


class CudaFlash(_Flash):
    name = "cuda_flash"
    draws_dropout = True

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        return torch_refusal(self, request, SDPBackend.FLASH_ATTENTION)

    def run(self, inputs: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        return _torch.kernels.cuda_flash_attention(
            *inputs, **self._keywords(inputs, options), return_debug_mask=False
        )

    def run_backward(self, tensors: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        state = philox_state(tensors[0], options).view(torch.uint64)
        return _torch.kernels.cuda_flash_attention_backward(
            *tensors, **self._keywords(tensors[1:], options), rng_state=state, unused=state[0]
        )

    def _keywords(self, inputs: Sequence[Tensor], options: Options) -> dict[str, Any]:
        causal, left, right = window_of(options, unlimited=None)
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = varlen_of(options).values()
        return {
            "cum_seq_q": cu_seqlens_q,
            "cum_seq_k": cu_seqlens_k,
            "max_q": max_seqlen_q or inputs[0].shape[1],
            "max_k": max_seqlen_k or inputs[1].shape[1],
            "dropout_p": options.dropout_p,
            "is_causal": causal,
            "scale": float(options.scale),
            "window_size_left": left,
            "window_size_right": right,
        }


class FlashPackage(_Flash):
    """An installed flash-attn, or with `hub` its build on the Hugging Face kernel hub."""

    takes_softcap = True
    repository: tuple[str, int]  # on the hub, and the version that diffusers uses too

    def __init__(self, hub: bool = False) -> None:
        if hub:
            self.name, self.downloads = f"{self.name}_hub", True
            self.package = f"the kernels package and {self.repository[0]} from the hub"

    @cached_property
    def kernels(self) -> Any:
        if not self.downloads:
            return importlib.import_module(self.module)
        name, version = self.repository
        build = importlib.import_module("kernels").get_kernel(name, version=version)
        return getattr(build, self.module.rpartition(".")[2])


class Flash2(FlashPackage):
    name, package, module = "flash", "flash-attn 2.7 or later", "flash_attn.flash_attn_interface"
    repository = "kernels-community/flash-attn2", 4
    platforms = ("cuda", "rocm")
    draws_dropout = True

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        if not hasattr(kernels, "_wrapped_flash_attn_forward"):
            return f"it needs {self.package}, and the installed one is older"
        if request.dropout and request.softcap:
            return "it has no dropout together with a softcap"
        return None

    def run(self, inputs: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        run = self._op("forward", options)
        return run(*inputs, **self._keywords(options), return_softmax=False)

    def run_backward(self, tensors: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        run, grads = self._op("backward", options), _empty_gradients(tensors)
        state = philox_state(tensors[0], options) if options.dropout_p else None
        keywords = self._keywords(options)
        run(*tensors, *grads, **keywords, deterministic=is_deterministic(), rng_state=state)
        return grads

    def _op(self, direction: str, options: Options) -> Any:
        varlen = "varlen_" if options.packing else ""
        return getattr(self.kernels, f"_wrapped_flash_attn_{varlen}{direction}")

    def _keywords(self, options: Options) -> dict[str, Any]:
        causal, left, right = window_of(options, unlimited=-1)
        return {
            **(varlen_of(options) if options.packing else {}),
            "dropout_p": options.dropout_p,
            "softmax_scale": float(options.scale),
            "causal": causal,
            "window_size_left": left,
            "window_size_right": right,
            "softcap": options.softcap or 0.0,
            "alibi_slopes": None,
        }


class Flash3(FlashPackage):
    name, package, module = "flash_3", "flash-attn 3", "flash_attn_interface"
    repository = "kernels-community/flash-attn3", 1
    capabilities = range(80, 100)

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        # A launch with no kernel for this GPU calls exit(1), so the self-check must not try it.
        capability = hardware.of(request.device).capability
        if capability == 90 or self.downloads:  # `get_kernel` checks a build's architectures
            return None
        try:
            flags = importlib.import_module("flash_attn_config").CONFIG["build_flags"]
        except ImportError:
            return f"this build is too old to say whether it has kernels for an sm{capability} GPU"
        return "this build is for sm90 alone" if flags["FLASHATTENTION_DISABLE_SM8x"] else None

    def run(self, inputs: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        causal, keywords = self._keywords(options)
        used = {"softmax_scale": float(options.scale), "causal": causal, **varlen_of(options)}
        return self.kernels._flash_attn_forward(*inputs, **self._required | used | keywords)

    def run_backward(self, tensors: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        grads, (causal, keywords) = _empty_gradients(tensors), self._keywords(options)
        *offsets, max_seqlen_q, max_seqlen_k = varlen_of(options).values()
        # By position, as builds differ in these names.
        leading = *offsets, None, None, max_seqlen_q, max_seqlen_k, *grads, float(options.scale)
        self.kernels._flash_attn_backward(
            *tensors, *leading, causal, **keywords, deterministic=is_deterministic()
        )
        return grads

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        """Of forward. In newer builds it is a custom op, which shows none but *args, **kwargs."""
        return dict(inspect.signature(self.kernels._flash_attn_forward).parameters)

    @cached_property
    def _required(self) -> dict[str, Any]:
        """Builds from 2025 have no defaults for the arguments of their many other features."""
        others = list(self._parameters.items())[3:]
        return {name: None for name, each in others if each.default is each.empty}

    def _keywords(self, options: Options) -> tuple[bool, dict[str, Any]]:
        causal, left, right = window_of(options, unlimited=-1)
        shared = {"softcap": options.softcap or 0.0, "sm_margin": options.sm_margin}
        if "window_size" in self._parameters:
            return causal, {"window_size": (left, right), **shared}
        return causal, {"window_size_left": left, "window_size_right": right, **shared}


def window_of(options: Options, unlimited: int | None) -> tuple[bool, int | None, int | None]:
    """The causal flag and the window's sides, with this kernel's value for an unlimited one."""
    left, right = options.window
    if left is None and right == 0:
        return True, unlimited, unlimited
    return False, unlimited if left is None else left, unlimited if right is None else right


def varlen_of(options: Options) -> dict[str, Any]:
    if not (packing := options.packing):
        return dict.fromkeys(_VARLEN)
    values = packing.query_offsets, packing.key_offsets, packing.longest_query, packing.longest_key
    return dict(zip(_VARLEN, values, strict=True))


def _empty_gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[1:4]]


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()
