"""Kernels that fuse a whole Mamba layer, taken apart into a convolution and a scan.

The parts are the kernels that the fused one's own module has. A library's unfused path will not do:
transformers' masks padding once more, and in some models normalises over other groups.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from seqweave.integrations.kernels.recurrences import mamba2_scan, selective_scan
from seqweave.integrations.kernels.short_convolutions import causal_conv1d, sharding_along, sibling
from seqweave.sharded.library_functions import kernel_rule
from seqweave.sharded.rulebook import Function
from seqweave.sharded.tensor import from_local, to_local


def _is_placeholder(function: Function, like: Tensor) -> bool:
    """Where it has no kernel, transformers' function returns None whatever it is given.

    A kernel refuses a tensor of one dimension before it launches anything.
    """
    try:
        return function(*[to_local(like).new_empty(0)] * 8) is None
    except Exception:
        return False


@kernel_rule(
    "transformers:mamba2_split_conv1d_scan_combined",
    "mamba_ssm:mamba_split_conv1d_scan_combined",
    tokens=("zxbcdt", 1),
)
def mamba2_layer(
    function: Function,
    zxbcdt: Tensor,  # [batch, tokens, z, x, B, C and dt side by side]
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    *,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    **_: Any,
) -> Any:
    if not (sharding := sharding_along(zxbcdt, 1)) or _is_placeholder(function, zxbcdt):
        return NotImplemented
    heads, convolved = D.size(0), conv1d_weight.size(0)
    width = heads * (headdim or D.size(1))
    if zxbcdt.size(2) != width + convolved + heads:  # an MLP's channels ride along
        return NotImplemented
    z, xBC, dt = to_local(zxbcdt).split([width, convolved, heads], 2)
    xBC = causal_conv1d(
        sibling(function, "causal_conv1d_fn"),
        *(from_local(xBC.mT, sharding.at(2)), conv1d_weight, conv1d_bias),
        seq_idx=seq_idx,
        activation=activation,
    )
    x, BC = to_local(xBC).mT.split([width, convolved - width], 2)
    B, C = BC.unflatten(2, (2, ngroups, (convolved - width) // (2 * ngroups))).unbind(2)
    x, dt, B, C = (
        from_local(t, sharding) for t in (x.unflatten(2, (heads, width // heads)), dt, B, C)
    )
    result = mamba2_scan(
        sibling(function, "mamba2_chunk_scan", "mamba_chunk_scan_combined"),
        *(x, dt, A, B, C, chunk_size, D),
        dt_bias=dt_bias,
        initial_states=initial_states,
        seq_idx=seq_idx,
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=return_final_states,
    )
    out, gate = (
        to_local(result[0] if return_final_states else result).flatten(2),
        functional.silu(z),
    )
    if rmsnorm_weight is None:
        out = out * gate
    else:
        groups = (out if norm_before_gate else out * gate).unflatten(2, (ngroups, width // ngroups))
        normed = functional.rms_norm(groups, groups.shape[-1:], eps=rmsnorm_eps).flatten(2)
        out = ((normed * gate if norm_before_gate else normed) * rmsnorm_weight).to(z.dtype)
    if outproj_weight is not None:
        out = functional.linear(out, outproj_weight, outproj_bias)
    return (
        (from_local(out, sharding), result[1]) if return_final_states else from_local(out, sharding)
    )


@kernel_rule("transformers:mamba_inner_fn", "mamba_ssm:mamba_inner_fn", tokens=("xz", 2))
def mamba_layer(
    function: Function,
    xz: Tensor,  # [batch, x and z side by side, tokens]
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    *,
    delta_softplus: bool = True,
) -> Any:
    if not (sharding := sharding_along(xz, 2)) or _is_placeholder(function, xz):
        return NotImplemented
    if B is not None or C is not None or A.is_complex() or A.size(0) < sharding.cp.size:
        return NotImplemented
    x, z = (from_local(each, sharding) for each in to_local(xz).chunk(2, 1))
    convolution = sibling(function, "causal_conv1d_fn")
    x = causal_conv1d(convolution, x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu")
    sizes = [delta_proj_weight.size(1), A.size(1), A.size(1)]
    low_rank, B, C = functional.linear(to_local(x).mT, x_proj_weight).split(sizes, 2)
    delta = functional.linear(low_rank, delta_proj_weight)
    delta, B, C = (from_local(each.mT, sharding) for each in (delta, B, C))
    kernel = sibling(function, "mamba_selective_scan", "selective_scan_fn")
    out = to_local(selective_scan(kernel, x, delta, A, B, C, D, z, delta_bias, delta_softplus)).mT
    bias = None if out_proj_bias is None else out_proj_bias.to(out.dtype)
    return from_local(functional.linear(out, out_proj_weight, bias), sharding.at(1))
