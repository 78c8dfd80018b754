"""Find the backend for a call."""

from __future__ import annotations

import difflib
import math
import os
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, reduce
from operator import or_
from typing import Any

import torch

from seqweave import _torch
from seqweave.backends import graphs, hardware, self_check
from seqweave.backends.kernels.cpu_flash import CpuFlash
from seqweave.backends.kernels.flash import CudaFlash, Flash2, Flash3
from seqweave.backends.kernels.flash_4 import Flash4
from seqweave.backends.kernels.flex import Flex
from seqweave.backends.kernels.math import Math
from seqweave.backends.kernels.npu import Npu
from seqweave.backends.kernels.sage import Sage
from seqweave.backends.kernels.sdpa import Cudnn, Efficient, SdpaFlash
from seqweave.backends.protocol import Backend, Form, Request

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_TORCH_FLASH = ("cuda_flash", "rocm_flash", "xpu_flash", "cpu_flash")
_NATIVE = (*_TORCH_FLASH, "efficient", "cudnn", "npu", "math")
_SOUND_CUDNN = 91501  # earlier ones can be wrong at lengths that 128 does not divide
_CUDNN_IS_FASTER = (90, 100, 103)  # than flash-attn 2; the GPUs on which PyTorch prefers it
_LONG = 1024  # tokens
_FORMS = {  # of the words in a mask's spec
    "causal": Form.CAUSAL,
    "window": Form.WINDOW,
    "blocks": Form.BLOCKS,
    **dict.fromkeys(("documents", "spans", "padding"), Form.PACKED),
    **dict.fromkeys(("dense", "function", "traced"), Form.BIAS),
}

# Names that stand for the first of some backends to take the call, fastest first. All but "auto"
# are diffusers'.
ALIASES: dict[str, tuple[str, ...]] = {
    "auto": ("flash_3", "flash_4", "flash", *_NATIVE[:-1], "flex", "math"),
    "native": _NATIVE,
    "_native_flash": _TORCH_FLASH,
    "_native_cudnn": ("cudnn",),
    "_native_efficient": ("efficient",),
    "_native_math": ("math",),
    "_native_npu": ("npu",),
    "flash_varlen": ("flash",),
    "flash_varlen_hub": ("flash_hub",),
    "_flash_3": ("flash_3",),
    "_flash_varlen_3": ("flash_3",),
    "_flash_3_hub": ("flash_3_hub",),
    "_flash_3_varlen_hub": ("flash_3_hub",),
}


def _built_in() -> dict[str, Backend]:
    flashes = [kind(hub) for kind in (Flash2, Flash3, Flash4) for hub in (False, True)]
    natives = [CpuFlash(), CudaFlash(), SdpaFlash("rocm"), SdpaFlash("xpu"), Cudnn(), Efficient()]
    return {each.name: each for each in (*natives, Flex(), *flashes, Sage(), Npu(), Math())}


backends = _built_in()
_RESERVED = {*backends, *ALIASES}
_failures: dict[tuple[Backend, Request], str | None] = {}


def register_backend(backend: Backend) -> None:
    """Let calls name a backend of your own. Call it on every rank.

    Args:
        backend: An instance of a `Backend` subclass. It replaces one that was registered under
            the same name.

    Raises:
        ValueError: If it is not a hashable `Backend`, has no name or a built-in one, or takes
            packing without windows.
    """
    if not isinstance(backend, Backend) or not isinstance(backend, Hashable):
        raise ValueError(f"expected a hashable instance of a seqweave.Backend, got {backend!r}")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name or name in _RESERVED:
        raise ValueError(f"a backend needs a name that seqweave does not use itself, got {name!r}")
    if backend.takes_packing and not backend.takes_window:
        raise ValueError(f"backend {name!r} sets takes_packing, which needs takes_window too")
    backends[name] = backend
    choose.cache_clear()


def available_backends() -> list[str]:
    """List the backends that take some call on this machine.

    Returns:
        Their names, without those that would have to download a kernel to find out.
    """
    requests = [Request(d, dtype, 64, 64) for d in hardware.local_devices() for dtype in DTYPES]
    usable = {name for request in requests for name in _accepting(request)}
    return [name for name in backends if name in usable]


def shapes_recur(mask_spec: str, queries: int | None, keys: int | None) -> bool:
    """Whether a call is likely to be repeated at these whole lengths, which are None if unknown.

    Diffusion repeats its attention at every step, full or under a tensor mask, and training packs
    causal batches to a round length. Prompts and decode steps have a new length each time.
    """
    if queries is None:
        return not mask_spec
    if queries != keys or queries < _LONG:
        return False
    return mask_spec in ("", "dense") or (mask_spec == "causal" and queries % _LONG == 0)


@lru_cache(maxsize=64)
def forms_of(mask_spec: str) -> Form:
    """The forms that a mask leads to. If its tiles take another, `require` checks that one."""
    return reduce(or_, (_FORMS.get(word, Form(0)) for word in mask_spec.split()), Form(0))


@_torch.compiler.assume_constant_result
def takes_tensor_masks(name: str) -> bool:
    """Whether a backend of this name does."""
    return any(backends[each].takes_bias for each in ALIASES.get(name, (name,)) if each in backends)


def check_name(name: object) -> None:
    if not isinstance(name, str) or (name not in backends and name not in ALIASES):
        nearest = difflib.get_close_matches(str(name), [*backends, *ALIASES], n=1, cutoff=0)
        raise ValueError(
            f"unknown backend {name!r}; did you mean {nearest[0]!r}? "
            f"These run here: {', '.join(available_backends())}"
        )


def refusal(backend: Backend, request: Request) -> str | None:
    """Why the backend does not accept the request, or None. No kernel runs."""
    has_dropout = backend.takes_dropout or backend.draws_dropout
    for needed, taken, reason in (
        (request.bias, backend.takes_bias, "it takes no tensor or function as a mask"),
        (request.blocks, backend.takes_blocks or backend.takes_bias, "it takes no block mask"),
        (request.softcap, backend.takes_softcap, "it has no softcap"),
        (request.dropout, has_dropout, "it has no dropout that backward can replay"),
        (request.gradients, backend.has_backward, "it has no backward, so gives no gradients"),
    ):
        if needed and not taken:
            return reason
    return backend.refusal(request)


def failure(backend: Backend, request: Request) -> str | None:
    """What the backend's self-check finds wrong, or None. Each check runs once."""
    for check in _checks(backend, request) if type(backend) is not Math else ():
        if (backend, check) not in _failures:
            graphs.refuse_capture(request.device)
            _failures[backend, check] = found = self_check.failure(backend, check)
            if not found:  # a check with gradients has covered forward
                _failures.setdefault((backend, replace(check, gradients=False)), None)
        if found := _failures[backend, check]:
            return found
    return None


@lru_cache(maxsize=256)
def require(backend: Backend, *request: Any, **features: Any) -> None:
    """Raise unless the chosen backend passes the check for a launch. The rest make a `Request`."""
    if reason := failure(backend, Request(*request, **features)):
        raise ValueError(f"backend {backend.name!r} cannot run this call: {reason}; name another")


def accepts(name: str, request: Request) -> bool:
    """Whether a backend of this name may take the request. No kernel runs."""
    check_name(name)
    return any(not refusal(backends[each], request) for each in _candidates(name, request))


@lru_cache(maxsize=256)
def choose(name: str, request: Request) -> Backend:
    check_name(name)
    reasons = {}
    for each in _candidates(name, request):
        backend = backends[each]
        if reason := refusal(backend, request):
            reasons[each] = reason
        elif reason := failure(backend, request):
            reasons[each] = reason
            if name in ("auto", "native"):
                _warn_once(f"seqweave passes over backend {each!r}: {reason}")
        else:
            if reasons and each == "math" and hardware.of(request.device).platform != "cpu":
                _warn_once(
                    f"no fused attention kernel takes this call on {request.device.type}, so the "
                    "slow 'math' backend runs it; name a backend to learn why it refuses"
                )
            return backend
    why = "; ".join(f"{each}: {text}" if each != name else text for each, text in reasons.items())
    raise ValueError(
        f"backend {name!r} cannot run this call: {why}. These can: {', '.join(_accepting(request))}"
    )


def _candidates(name: str, request: Request) -> Sequence[str]:
    names = list(ALIASES.get(name, (name,)))
    if request.blocks:
        names.sort(key=lambda each: not backends[each].takes_blocks)
    if "cudnn" not in names[1:]:
        return names
    capability = hardware.of(request.device).capability
    if not (capability and request.cudnn_enabled and hardware.cudnn_version() >= _SOUND_CUDNN):
        names.remove("cudnn")
    elif request.plain and capability in _CUDNN_IS_FASTER and not _cudnn_is_deprioritized():
        # Only where shapes recur: each new one costs a plan, which takes tens of milliseconds.
        names.remove("cudnn")
        names.insert(names.index("flash" if "flash" in names else "cuda_flash"), "cudnn")
    return names


def _cudnn_is_deprioritized() -> bool:
    return os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"


def _accepting(request: Request) -> Iterator[str]:
    for name, backend in backends.items():
        takes = not backend.downloads and not refusal(backend, request)
        if takes and not any(_failures.get((backend, each)) for each in _checks(backend, request)):
            yield name


def _checks(backend: Backend, request: Request) -> Iterator[Request]:
    """One for each form. The scale is not the default, to show a kernel that drops it."""
    dtype, scale = backend.working_dtype(request.dtype), 1.25 / math.sqrt(request.head_size)
    for form in self_check.forms_to_try(backend, request):
        own = replace(request, forms=form, blocks=form is Form.BLOCKS)
        check = replace(own, dtype=dtype, scale=scale, bias=False, plain=False, cudnn_enabled=True)
        yield own if backend.refusal(check) else check


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
