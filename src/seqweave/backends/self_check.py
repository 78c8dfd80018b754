"""Try a backend on small inputs against `math` in float64, before it is trusted with a call."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.backends.block_sparsity import BlockGeometry, BlockSparsity
from seqweave.backends.kernels.math import Math
from seqweave.backends.protocol import Backend, Form, Options, Packing, Request, at_least_float32

# The largest error in an LSE, or in anything else as a share of its largest value. They find wrong
# conventions, not rounding: float32 may be computed as TF32.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_INEXACT_TOLERANCE = 0.2
_HEADS, _GROUPED_HEADS = 4, 2
_SEED = 2**40 + 1
_HOST = torch.device("cpu")


class _Case(NamedTuple):
    name: str
    queries: tuple[int, ...] = (19,)  # several lengths are packed
    keys: tuple[int, ...] = (37,)
    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    bias: bool = False
    block_size: int = 0


class _Mismatch(Exception):
    pass


def failure(backend: Backend, request: Request) -> str | None:
    """What the backend gets wrong in the one form of this request, or None."""
    device = request.device
    devices = [] if device.type == "cpu" else [device]
    for case in _cases(backend, request.forms):
        try:
            with torch.random.fork_rng(devices, device_type=device.type), torch.no_grad():
                _try(backend, request, case)
        except torch.OutOfMemoryError:
            raise  # it says nothing of the backend
        except Exception as error:
            found = error if isinstance(error, _Mismatch) else f"it raised {error!r}"
            return f"it failed its self-check on {device} in {request.dtype}: {case.name}, {found}"
    return None


def forms_to_try(backend: Backend, request: Request) -> list[Form]:
    """Those of the request that the backend takes. It runs any other as full tiles."""
    taken = {
        Form.WINDOW: backend.takes_window,
        Form.PACKED: backend.takes_packing,
        Form.BIAS: backend.takes_bias,
        Form.BLOCKS: backend.takes_blocks and request.blocks,
    }
    return [each for each in Form if each in request.forms and taken.get(each, True)] or [Form.FULL]


def _cases(backend: Backend, form: Form) -> list[_Case]:
    causal = _Case("with a causal mask", keys=(19,), causal=True)
    if backend.takes_window:
        causal = _Case("with a causal mask anchored bottom right", window=(None, 0))
    return {
        Form.FULL: [_Case("with no mask")],
        Form.SINGLE: [_Case("with one query and one key", (1,), (1,))],
        Form.CAUSAL: [causal],
        Form.WINDOW: [_Case("with a window", window=(5, 2))],
        Form.PACKED: [_Case("with packed sequences", (7, 1, 11), (7, 9, 21), window=(None, 0))],
        Form.BIAS: [_Case("with a bias that hides a row", bias=True)],
        Form.BLOCKS: [
            _Case("with a block mask", (300,), (600,), block_size=256),
            _Case("with small blocks", (150,), (300,), block_size=100),
        ],
    }[form]


def _try(backend: Backend, request: Request, case: _Case) -> None:
    dtype, device = backend.working_dtype(request.dtype), request.device
    tolerance = _TOLERANCES[dtype] if backend.exact else _INEXACT_TOLERANCE
    generator = torch.Generator(_HOST).manual_seed(0)
    noise = partial(torch.randn, generator=generator, dtype=torch.float64, device=_HOST)
    batch, queries, keys = 1 if len(case.keys) > 1 else 2, sum(case.queries), sum(case.keys)
    kv_heads = _GROUPED_HEADS if request.grouped else _HEADS
    query, key, value, grad_out, other_out = (
        tensor.bfloat16().to(dtype).double()  # exact in whatever precision it multiplies
        for tensor in (
            noise(batch, queries, _HEADS, request.head_size),
            # Keys with a mean show a kernel that subtracts it, and so shifts each shard's LSE.
            noise(batch, keys, kv_heads, request.head_size) + 0.5,
            noise(batch, keys, kv_heads, request.value_size),
            noise(batch, queries, _HEADS, request.value_size),
            noise(batch, queries, _HEADS, request.value_size),
        )
    )
    options, plain = _options(case, request, dtype, noise(2, batch, _HEADS, queries, keys))
    if request.dropout and backend.draws_dropout:
        options = replace(options, dropout=None, dropout_p=0.5, seed=_SEED)
    if case.block_size:
        options, plain = _with_blocks(options, plain, case, device)
    inputs = [each.to(device, dtype, copy=True) for each in (query, key, value)]
    if options.dropout_p:
        plain = replace(plain, dropout=_drawn_dropout(backend, inputs, options, plain))
    out, lse = Math().forward(query, key, value, plain)
    seen = lse.isfinite()
    rows = seen.transpose(1, 2)[..., None]
    out, lse = out.where(rows, 0), lse.where(seen, 0)

    got_out, got_lse = backend.forward(inputs[0], inputs[1], inputs[2], options)
    for given, original in zip(inputs, (query, key, value), strict=True):
        _compare("an input, which it must not write to,", given, original, 0)
    _compare("its output", got_out, out, tolerance * float(out.abs().max()), rows)
    if case.block_size and got_lse is not None:
        blind = got_out.cpu().masked_select(~rows), got_lse.cpu().masked_select(~seen).exp()
        if any(bool(each.any()) for each in blind):
            raise _Mismatch("a row that sees no block must give zeros and an LSE of -inf")
    if backend.has_lse:
        _compare("its LSE (natural log, [batch, heads, queries])", got_lse, lse, tolerance, seen)
        if got_lse is not None and got_lse.dtype != at_least_float32(dtype):
            raise _Mismatch(f"its LSE is {got_lse.dtype}, not {at_least_float32(dtype)}")
        out, lse = other_out, lse + noise(lse.shape).abs()  # as if merged with other keys
    if request.gradients:
        expected = Math().backward(grad_out, query, key, value, out, lse, plain)
        grad_out, out = grad_out.to(device, dtype), out.to(device, dtype).contiguous()
        lse = (lse * backend.has_lse).to(device, at_least_float32(dtype)).contiguous()
        grads = backend.backward(grad_out, inputs[0], inputs[1], inputs[2], out, lse, options)
        for name, got, wanted in zip(("dQ", "dK", "dV"), grads, expected, strict=True):
            allowed = tolerance * max(float(wanted.abs().max()), 1)
            _compare(f"its {name} from a merged output and LSE", got, wanted, allowed)


def _options(
    case: _Case, request: Request, dtype: torch.dtype, noise: Tensor
) -> tuple[Options, Options]:
    """The case for the backend, and for `math`, which gets every mask as a bias."""
    left, right = (None, 0) if case.causal else case.window
    blocks = []
    for queries, keys in zip(case.queries, case.keys, strict=True):
        block, anchor = torch.ones(queries, keys, dtype=torch.bool, device=_HOST), keys - queries
        block = block if right is None else block.tril(anchor + right)
        blocks.append(block if left is None else block.triu(anchor - left))
    bias = torch.zeros_like(noise[0]).masked_fill_(~torch.block_diag(*blocks), -math.inf)
    if case.bias:
        bias = noise[0].to(dtype).double().masked_fill_(noise[0] < -0.5, -math.inf)
        bias[0, :, 3] = -math.inf
    dropout = 2 * (noise[1] > 0).double() if request.dropout else None
    plain = Options(request.scale, softcap=2.0 if request.softcap else None, dropout=dropout)

    packing = None
    if len(blocks) > 1:
        query_offsets, key_offsets = (
            torch.tensor([0, *lengths], device=request.device).cumsum(0, dtype=torch.int32)
            for lengths in (case.queries, case.keys)
        )
        packing = Packing(query_offsets, key_offsets, max(case.queries), max(case.keys))
    options = replace(
        plain,
        causal=case.causal,
        window=case.window,
        packing=packing,
        bias=bias.to(request.device, at_least_float32(dtype)) if case.bias else None,
        dropout=None if dropout is None else dropout.to(request.device, dtype),
    )
    return options, replace(plain, bias=bias)


def _with_blocks(
    options: Options, plain: Options, case: _Case, device: torch.device
) -> tuple[Options, Options]:
    """Two rows of three blocks, the last ones short. Each choice of them falls to some head."""
    (queries,), (keys,) = case.queries, case.keys
    choices = torch.arange(2 * _HEADS * 2, device=_HOST).view(2, _HEADS, 2, 1) * 3 // 2
    flags = choices & torch.tensor([1, 2, 4], device=_HOST) != 0
    rows, columns = (torch.arange(n, device=_HOST) // case.block_size for n in (queries, keys))
    first_key, stop_key = torch.zeros_like(rows), torch.full_like(rows, keys)
    geometry = BlockGeometry(rows, columns, first_key, stop_key, case.block_size, device)
    bias = flags[:, :, rows[:, None], columns].double().log()
    blocks = BlockSparsity(flags.to(device), geometry)
    return replace(options, blocks=blocks), replace(plain, bias=bias)


def _drawn_dropout(
    backend: Backend, inputs: list[Tensor], options: Options, plain: Options
) -> Tensor:
    """The factors that a seed gives: with V the identity, the output is the kept weights."""
    query, key, value = inputs
    batch, keys, kv_heads, size = value.shape
    identity = torch.eye(keys, keys + -keys % size, dtype=value.dtype, device=value.device)
    parts = identity[None, :, None].repeat(batch, 1, kv_heads, 1).split(size, 3)
    blank = torch.zeros_like(query)  # so that no weight is small enough to round to 0
    outs = [backend.forward(blank, key, part.contiguous(), options)[0] for part in parts]
    kept = torch.cat(outs, 3)[..., :keys].transpose(1, 2).cpu() != 0
    assert plain.bias is not None
    visible = kept[plain.bias.isfinite()]
    if len(visible) > 500 and not 0.4 < (share := float(visible.double().mean())) < 0.6:
        raise _Mismatch(f"its dropout of 0.5 keeps {share:.0%} of the weights")
    return 2 * kept.double()


def _compare(
    name: str, got: Tensor | None, expected: Tensor, allowed: float, where: Tensor | None = None
) -> None:
    if got is None or got.shape != expected.shape:
        found = "is missing" if got is None else f"has shape {list(got.shape)}"
        raise _Mismatch(f"{name} {found}; expected shape {list(expected.shape)}")
    errors = (got.cpu().double() - expected).abs()
    error = float((errors if where is None else errors.where(where, 0)).max())
    if not error <= allowed:
        raise _Mismatch(f"{name} is off by {error:.2g}, where {allowed:.2g} is allowed")
