"""SageAttention 2: quantised, and forward only."""

import inspect
from typing import Any

import torch
from torch import Tensor

from seqweave.backends import hardware
from seqweave.backends.kernels.accelerated import Accelerated, repeat_heads
from seqweave.backends.protocol import Options, Request


class Sage(Accelerated):
    name, package, module = "sage", "sageattention 2 or later", "sageattention"
    capabilities = 80, 86, 89, 90, 120, 121  # its dispatch raises for any other
    largest_head = 128
    exact = False

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        # Version 1 swallows the keyword, and writes to the keys.
        if "return_lse" not in inspect.signature(kernels.sageattn).parameters:
            return f"it needs {self.package}, and the installed one is older"
        return None

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        """Its kernels always launch on the default stream, so all of its work must go there."""
        device = query.device
        if hardware.is_capturing(device):
            raise ValueError(
                "backend 'sage' cannot be captured in a CUDA graph, which would miss its kernels; "
                "use another backend"
            )
        current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
        if current == default:
            return self._run(query, key, value, options)
        default.wait_stream(current)
        with torch.cuda.stream(default):
            out, lse = self._run(query, key, value, options)
        current.wait_stream(default)
        out.record_stream(current)
        lse.record_stream(current)
        return out, lse

    def _run(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        return self.kernels.sageattn(
            query,
            *repeat_heads(query.size(2), key, value),  # some releases have no LSE for shared heads
            tensor_layout="NHD",
            is_causal=options.causal,
            sm_scale=options.scale,
            return_lse=True,
        )
