"""The causal depthwise convolution in front of a recurrence: the library's own, on widened runs."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from seqweave.halo import fetch_ranges, trim, widen, widened_positions
from seqweave.sharded.library_functions import kernel_rule
from seqweave.sharded.redistribute import align, full_tensors
from seqweave.sharded.rulebook import Function, decomposition
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, from_local, to_local


def sibling(function: Function, *names: str) -> Function:
    """The first of these that the function's own file has."""
    module = sys.modules[function.__module__]
    return next(getattr(module, name) for name in names if hasattr(module, name))


def sharding_along(tensor: object, dim: int) -> Sharding | None:
    """The tensor's sharding, if that dimension is the sharded one."""
    return tensor.sharding if isinstance(tensor, Sharded) and tensor.sharding.dim == dim else None


@kernel_rule("transformers:causal_conv1d_fn", "causal_conv1d:causal_conv1d_fn", tokens=("x", 2))
def causal_conv1d(
    function: Function,
    x: Tensor,  # [batch, channels, tokens]
    weight: Tensor,  # [channels, width]
    bias: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,  # [batch, tokens]
    initial_states: Tensor | None = None,  # [batch, channels, width - 1]
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    **options: Any,
) -> Any:
    if not (sharding := sharding_along(x, 2)):
        return NotImplemented
    reach = (weight.size(-1) - 1) * options.get("dilation", 1)
    widened, packing = _widen(function, x, sharding, reach, seq_idx, initial_states)
    out = _trim(function(widened, weight, bias, **packing, **options), sharding, reach)
    if not return_final_states:
        return out
    final = _last_rows(x, sharding, reach)
    if initial_states is not None and sharding.length < reach:
        final = torch.cat([initial_states, final], 2)[..., -reach:]
    final = torch.nn.functional.pad(final, (reach - final.size(2), 0))
    return out, final if final_states_out is None else final_states_out.copy_(final)


@decomposition("transformers:causal_conv1d_forward")
def cached_causal_conv1d(
    function: Function,
    conv1d: torch.nn.Conv1d,
    x: Tensor,  # [batch, channels, tokens]
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **options: Any,
) -> Any:
    """The cache gets the last rows, whole, so that decoding needs no other rank."""
    sharding = sharding_along(x, 2)
    # A cache that can roll back keeps every row. The function's own body hands it the shards.
    if not sharding or cache is None or cache.is_recording_past(layer_idx):
        return NotImplemented
    width, weight = conv1d.kernel_size[0], conv1d.weight.squeeze(1)
    state = cache.get_conv_state(layer_idx, state_idx=state_idx)
    convolve = sibling(function, "causal_conv1d_fn")
    out = convolve(x, weight, conv1d.bias, activation=activation, initial_states=state, **options)

    last = full_tensors(x[..., -width:])
    cache.update_conv_state(last, layer_idx, state_idx=state_idx, conv_kernel_size=width)
    if state_idx == 0:  # the cache counts the tokens that it is shown
        cache.layers[layer_idx].cumulative_length_linear.add_(sharding.length - last.size(2))
    return out


def _widen(
    function: Function,
    x: Tensor,
    sharding: Sharding,
    reach: int,
    seq_idx: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each run after the `reach` rows before it, and the `seq_idx=` of those rows if it is given.

    The rows before the first token are the last of `state`, or zeros.
    """
    cp, layout = sharding.cp, sharding.layout
    # The fused kernel takes `seq_idx` only with channels last, and those only in multiples of 8.
    if x.size(1) % 8:
        widened = widen(to_local(x), cp, layout, reach, 0, 2)
    else:
        widened = widen(to_local(x).mT, cp, layout, reach, 0, 1).mT
    if seq_idx is None and state is None:
        return widened, {}
    positions = widened_positions(widened, cp, layout, reach, 0, 2)
    if state is not None and reach:
        earlier = state.mT.index_select(1, positions.clamp(max=-1) + state.size(2)).mT
        widened = torch.where(positions < 0, earlier.to(x.dtype), widened)
    if seq_idx is None:
        return widened, {}
    whole = align(seq_idx, None, function)
    return widened, {"seq_idx": whole.index_select(1, positions.clamp(min=0))}


def _trim(out: Tensor, sharding: Sharding, reach: int) -> Tensor:
    windows = out.mT[:, reach:]
    return from_local(trim(windows, sharding.cp, sharding.layout, reach, 1).mT, sharding)


def _last_rows(x: Tensor, sharding: Sharding, count: int) -> Tensor:
    """On every rank. Fewer, if the sequence is shorter."""
    cp, length = sharding.cp, sharding.length
    ranges = [(rank, max(length - count, 0), length, 1) for rank in range(cp.size)]
    return fetch_ranges(to_local(x), cp, sharding.layout, ranges, 2)
