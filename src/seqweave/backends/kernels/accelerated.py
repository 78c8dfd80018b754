"""What the adapters of fused accelerator kernels share: limits, padding and alignment."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from seqweave.backends import hardware
from seqweave.backends.protocol import Backend, Options, Request

HALF = (torch.bfloat16, torch.float16)
_ALIGNMENT = 16  # bytes, of pointers and strides: the width of a vector load
_ABSORBING = -(2.0**24)  # beside a bias below this, float32 keeps nothing of a score


class Accelerated(Backend):
    """Subclasses write `attend` and `differentiate`, and get tensors that a raw kernel can read.

    Head sizes are padded with zeros, which change no score, and every tensor is aligned.
    """

    platforms: Sequence[str] = ("cuda",)
    capabilities: Sequence[int] = range(80, 1000)  # on NVIDIA GPUs
    dtypes: Sequence[torch.dtype] = HALF
    head_multiple = 8
    largest_head = 256
    one_head_size = True  # for keys and values
    module = ""  # the one that holds the kernel, unless it is torch's own
    package = ""  # what a user installs to get it

    def refusal(self, request: Request) -> str | None:
        platform, capability = hardware.of(request.device)
        if platform not in self.platforms:
            package = f", and needs {self.package}" if self.package else ""
            return f"it runs on {' or '.join(self.platforms)} devices, not on {platform}{package}"
        if platform == "cuda" and capability not in self.capabilities:
            return f"it has no kernel for an sm{capability} GPU"
        if request.dtype not in self.dtypes:
            return f"it takes {' or '.join(map(str, self.dtypes))}, not {request.dtype}"
        if (size := max(request.head_size, request.value_size)) > self.largest_head:
            return f"it takes head sizes up to {self.largest_head}, not {size}"
        if request.scale <= 0:
            return "it needs a positive scale"  # these kernels mask and find the peak unscaled
        try:
            return self.further_refusal(request, self.kernels)
        except Exception as error:  # a build for another torch raises almost anything
            return f"it needs {self.package or 'its kernel'}, which failed to load: {error}"

    def further_refusal(self, request: Request, kernels: Any) -> str | None:
        return None

    @cached_property
    def kernels(self) -> Any:
        return importlib.import_module(self.module) if self.module else None

    def padded_sizes(self, head_size: int, value_size: int) -> tuple[int, int]:
        if self.one_head_size:
            head_size = value_size = max(head_size, value_size)
        return round_up(head_size, self.head_multiple), round_up(value_size, self.head_multiple)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        size, value_size = self.padded_sizes(key.shape[3], value.shape[3])
        inputs = _fit(query, size), _fit(key, size), _fit(value, value_size)
        if options.dropout_p:  # these kernels take no seed, but draw from the device's generator
            with hardware.seeded(query.device, options.seed):
                out, lse = self.attend(*inputs, options)
        else:
            out, lse = self.attend(*inputs, options)
        return out if value_size == value.shape[3] else out[..., : value.shape[3]], lse

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class Differentiable(Accelerated):
    def backward(
        self,
        grad_out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        sizes = key.shape[3], value.shape[3]
        size, value_size = self.padded_sizes(*sizes)
        inputs = _fit(query, size), _fit(key, size), _fit(value, value_size)
        # Kernels assume the strides of these three, and do not check them.
        grad_out, out = dense(_fit(grad_out, value_size)), dense(_fit(out, value_size))
        dq, dk, dv = self.differentiate(grad_out, inputs, out, dense(lse), options)[:3]
        if (size, value_size) == sizes:
            return dq, dk, dv
        return dq[..., : sizes[0]], dk[..., : sizes[0]], dv[..., : sizes[1]]

    def differentiate(
        self, grad_out: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
    ) -> Sequence[Tensor]:
        raise NotImplementedError


class Rebased:
    """A bias, less each row's largest value, for a kernel that takes it in the query's dtype.

    That keeps the values which matter exact in 16 bits, and leaves the kernel no row that is
    hidden, or that overflows to hidden: kernels disagree on such a row's LSE.
    """

    def __init__(self, bias: Tensor | None) -> None:
        self.bias = self._peak = None
        if bias is not None:
            self._peak = bias.amax(-1)
            self.bias = (bias - self._peak[..., None]).nan_to_num_(0, neginf=-math.inf)

    def true_lse(self, lse: Tensor) -> Tensor:
        return lse if self._peak is None else lse + self._peak

    def kernel_lse(self, lse: Tensor) -> Tensor:
        """For backward. A hidden row gets an LSE that gives its keys no weight."""
        if self._peak is None:
            return lse
        return dense(torch.where(self._peak < _ABSORBING, -_ABSORBING, lse - self._peak))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def dense(tensor: Tensor) -> Tensor:
    """Aligned, with the strides of a new tensor, also in dimensions of size 1."""
    if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(-1).view(tensor.shape)


def philox_state(like: Tensor, options: Options) -> Tensor:
    """The int64 seed and offset from which forward drew. Kernels read it only for dropout."""
    if not options.dropout_p:
        return like.new_empty(2, dtype=torch.int64)
    return torch.arange(1, -1, -1, device=like.device) * options.seed  # no copy from the host


def repeat_heads(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Keys and values with a head for each query head."""
    repeats = heads // tensors[0].size(2)
    return [each.repeat_interleave(repeats, 2) if repeats > 1 else each for each in tensors]


def _fit(tensor: Tensor, size: int) -> Tensor:
    if tensor.shape[3] < size:
        tensor = pad(tensor, (0, size - tensor.shape[3]))
    steps = sample, token, head = tensor.stride()[:3]
    if 0 in steps or ((sample | token | head) * tensor.itemsize | tensor.data_ptr()) % _ALIGNMENT:
        return dense(tensor)
    return tensor
