"""Linear recurrences: each library's own kernel, in a scan or after an all-to-all."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqweave.integrations.kernels.short_convolutions import sharding_along
from seqweave.layouts.layout import Layout
from seqweave.nested import find
from seqweave.ops.all_to_all import channel_share, trade
from seqweave.scan import scan
from seqweave.sharded.library_functions import kernel_rule
from seqweave.sharded.redistribute import align, all_gather, full_tensors
from seqweave.sharded.rulebook import Function, collective, decomposition
from seqweave.sharded.rules.kv_buffers import FEW_TOKENS
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local

# transformers hands a forward's keywords to every kernel. These change with each batch.
_PER_BATCH = "max_length_q", "max_length_k", "num_items_in_batch"


@decomposition(
    "transformers:torch_recurrent_gated_delta_rule fla:fused_recurrent_gated_delta_rule",
    "transformers:recurrent_kimi_delta_attention fla:fused_recurrent_kda",
)
def few_steps(function: Function, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Every rank steps through a draft's last tokens, so that the state stays whole."""
    if query.size(1) >= FEW_TOKENS:
        return NotImplemented
    return function(*full_tensors((query, *args)), **full_tensors(kwargs))


def _shards(function: Function, sharding: Sharding, *tensors: Tensor) -> list[Tensor]:
    return [align(tensor, sharding, function) for tensor in tensors]


def _given(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those keywords that a kernel may read. The rest are for attention, or for the loss."""
    return {
        name: value
        for name, value in keywords.items()
        if isinstance(value, (int, float, str)) and name not in _PER_BATCH
    }


@collective(scan)
def any_scan(
    function: Function,
    kernel: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *gates: Tensor,
    cp: object = None,
    layout: object = None,
    log_decay: Tensor | None = None,
    **keywords: Any,
) -> Any:
    sharding = sharding_along(value, 1) or sharding_along(key, 1) or sharding_along(query, 1)
    if not sharding:
        return NotImplemented
    if layout is not None or (cp is not None and cp is not sharding.cp):
        raise ValueError("these tensors know their ranks and layout; call scan without either")
    tokens = _shards(function, sharding, query, key, value, *gates)
    if log_decay is not None:
        (log_decay,) = _shards(function, sharding, log_decay)
    keywords.update(cp=sharding.cp, layout=sharding.layout, log_decay=log_decay)
    out, final = scan(kernel, *tokens, **keywords)
    return from_local(out, sharding), final


@collective(scan)
def scan_of_samples(
    function: Function,
    kernel: Function,
    *tokens: Tensor,
    initial_state: Tensor | None = None,
    log_decay: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """Each rank has whole samples, so only the final states travel."""
    own = next(filter(None, (sharding_along(each, 0) for each in tokens)), None)
    if not own or 0 in own.owners.counts or keywords["cp"] or keywords["layout"] is not None:
        return NotImplemented
    given = *tokens, *([] if initial_state is None else [initial_state])
    if any(each.size(0) != own.length for each in given) or find(keywords, Sharded):
        return NotImplemented
    state = None if initial_state is None else align(initial_state, own, function)
    out, final = scan(kernel, *_shards(function, own, *tokens), initial_state=state, **keywords)
    return from_local(out, own), None if final is None else all_gather(from_local(final, own))


@kernel_rule(
    "transformers:torch_chunk_gated_delta_rule",
    "transformers:chunk_kimi_delta_attention",
    "fla:chunk_gated_delta_rule",
    "fla:chunk_kda",
    tokens=("v", 1),
)
def delta_rule(
    function: Function,
    q: Tensor,  # [batch, tokens, heads, size], like k and v
    k: Tensor,
    v: Tensor,
    g: Tensor,  # [batch, tokens, value heads], or with the key size last
    beta: Tensor,  # [batch, tokens, value heads]
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    **keywords: Any,
) -> Any:
    if cp_context is not None or return_intermediate_states or not sharding_along(v, 1):
        return NotImplemented
    transposed = state_v_first or transpose_state_layout
    out, final = any_scan(
        function,
        function,
        *(q, k, v, g, beta),
        initial_state=initial_state.mT
        if transposed and initial_state is not None
        else initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        parameters=_given(A_log=A_log, dt_bias=dt_bias),
        **_settings(keywords),
    )
    return out, final.mT.contiguous() if transposed and final is not None else final


@kernel_rule(
    "transformers:mamba2_chunk_scan", "mamba_ssm:mamba_chunk_scan_combined", tokens=("x", 1)
)
def mamba2_scan(
    function: Function,
    x: Tensor,  # [batch, tokens, heads, head size], like z
    dt: Tensor,  # [batch, tokens, heads]
    A: Tensor,  # [heads]
    B: Tensor,  # [batch, tokens, groups, state size], like C
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,  # [batch, heads, head size, state size]
    seq_idx: Tensor | None = None,  # [batch, tokens]
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    **keywords: Any,
) -> Any:
    if return_varlen_states or not (sharding := sharding_along(x, 1)):
        return NotImplemented
    C, B, x, dt = _shards(function, sharding, C, B, x, dt)
    # Outside the kernel, so that it and the scan see the very same steps.
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    gates, log_decay = [dt], dt.detach() * A.detach()
    if seq_idx is not None:
        whole = align(seq_idx, None, function)
        (resets,) = _shards(function, sharding, whole != functional.pad(whole, (1, -1)))
        gates, log_decay = [dt, resets], log_decay.masked_fill(resets[..., None], -math.inf)
    out, final = scan(
        _mamba2_kernel,
        *(C, B, x, *gates),
        cp=sharding.cp,
        layout=sharding.layout,
        initial_state=None if initial_states is None else initial_states.mT,
        output_final_state=return_final_states,
        log_decay=log_decay,
        parameters=_given(A=A, D=D),
        library_kernel=function,
        chunk_size=chunk_size,
        **_settings(keywords),
    )
    if z is not None:
        out = out * functional.silu(_shards(function, sharding, z)[0])
    return (
        from_local(out, sharding)
        if final is None
        else (from_local(out, sharding), final.mT.contiguous())
    )


def _mamba2_kernel(
    C: Tensor,
    B: Tensor,
    x: Tensor,
    dt: Tensor,
    resets: Tensor | None = None,  # [batch, tokens]: where a document begins
    *,
    A: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    library_kernel: Function,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The library's kernel, called as `scan` calls one."""
    if resets is not None:
        # The kernel gives the initial state to the document that is numbered 0.
        options["seq_idx"] = resets.cumsum(1, dtype=torch.int32) - resets[:, :1].int()
        if initial_state is not None:
            initial_state = initial_state.masked_fill(resets[:, 0, None, None, None], 0)
    result = library_kernel(
        *(x, dt, A, B, C),
        initial_states=None if initial_state is None else initial_state.mT.contiguous(),
        return_final_states=output_final_state,
        dt_limit=(-math.inf, math.inf),
        **options,
    )
    return (result[0], result[1].mT) if output_final_state else (result, None)


@kernel_rule("transformers:mamba_selective_scan", "mamba_ssm:selective_scan_fn", tokens=("u", 2))
def selective_scan(
    function: Function,
    u: Tensor,  # [batch, channels, tokens], like delta and z
    delta: Tensor,
    A: Tensor,  # [channels, state size]
    B: Tensor,  # [batch, state size, tokens], like C
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **options: Any,
) -> Any:
    """Mamba 1's kernel takes no initial state, so each rank scans all tokens of some channels."""
    sharding = sharding_along(u, 2)
    if not sharding or B.dim() != 3 or C.dim() != 3 or A.is_complex():
        return NotImplemented
    cp, layout, channels = sharding.cp, sharding.layout, u.size(1)
    if channels < cp.size:
        return NotImplemented
    u, delta, B, C = _shards(function, sharding, u, delta, B, C)
    # Every channel reads B and C, so each rank's share of them is a copy.
    shards = [u, delta, B.repeat(1, cp.size, 1), C.repeat(1, cp.size, 1)]
    counts = [shard.size(1) for shard in shards]
    u, delta, B, C = trade(shards, counts, cp._handle, cp.rank, layout, to_channels=True)

    own = channel_share(channels, cp.rank, cp.size)
    result = function(
        *(u, delta, A[own], B, C),
        D=None if D is None else D[own],
        delta_bias=None if delta_bias is None else delta_bias[own],
        delta_softplus=delta_softplus,
        return_last_state=return_last_state,
        **options,
    )
    out = result[0] if return_last_state else result
    (out,) = trade([out], [channels], cp._handle, cp.rank, layout, to_channels=False)
    if z is not None:  # the gate need not travel
        out = out * functional.silu(_shards(function, sharding, z)[0])
    if not return_last_state:
        return from_local(out, sharding)
    # Likewise each rank's share of the last state is a copy.
    copies = Layout.contiguous(cp.size * A.size(1), cp.size)
    states = [result[1].repeat(1, 1, cp.size)]
    (last,) = trade(states, [channels], cp._handle, cp.rank, copies, to_channels=False)
    return from_local(out, sharding), last
