"""Linear recurrences on shards. All of this can be compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from seqweave import call, scope
from seqweave.backends.hardware import autocast_dtype
from seqweave.context import ContextParallel
from seqweave.halo import fetch_index
from seqweave.layouts.layout import Layout
from seqweave.layouts.placements import most_runs
from seqweave.markers import marker
from seqweave.ops.scan.custom_ops import scan_op
from seqweave.ops.scan.recurrence import Recurrence, recurrence_of, register_while_compiling
from seqweave.ops.tangents import tangent_error

# Each run costs a kernel call and a state. With more on a rank, moving the tokens is cheaper.
_MOST_RUNS = 16


def scan(
    kernel: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *gates: Tensor,
    cp: ContextParallel | None = None,
    layout: Layout | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    log_decay: Tensor | None = None,
    parameters: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """This rank's rows of what a linear recurrence's kernel would give on the whole sequence.

    The recurrence must have this form, where `A`, `b` and `c` may depend on anything but the
    values and the state. The delta rules, gated linear attention and Mamba 2 all have it.

        state[t] = A[t] @ state[t - 1] + outer(b[t], value[t])        out[t] = c[t] @ state[t]

    Args:
        kernel: Called as flash-linear-attention's kernels are, on runs of tokens:
            `kernel(query, key, value, *gates, initial_state=, output_final_state=, **options)`.
            It returns `(out, final_state)`, and backward calls it again.
        query: `[batch, local length, heads, key size]`.
        key: `[batch, local length, heads, key size]`.
        value: `[batch, local length, value heads, value size]`.
        gates: The kernel's other tensors with a row for each token: `[batch, local length, ...]`.
        cp: The ranks. Inside a parallel model or `context_parallel`, leave it and `layout` out.
            Elsewhere, without it, the kernel runs once on the tensors as they are.
        layout: Which tokens each rank holds. It is needed with `cp`.
        initial_state: `[batch or documents, value heads, key size, value size]`, on every rank.
        output_final_state: Whether to give every rank the last state, shaped like the first.
        cu_seqlens: The global boundaries of the documents packed into a batch of one. The kernel
            gets those of its run, as `cu_seqlens=`.
        log_decay: `[batch, local length, value heads]`. It promises that `A[t]` is the number
            `exp(log_decay[t])` and that `c[t]` is `query[t]`, unscaled, which saves arithmetic.
            The kernel does not get it.
        parameters: Whole tensors that the kernel takes by keyword, and that get gradients.
        options: Other keywords for the kernel. None may be a tensor.

    Returns:
        The output, shaped and typed like `value`, and the final state or None.

    Raises:
        ValueError: An argument is invalid on some rank, or the kernel's results have other shapes.
        RankMismatchError: The ranks' calls differ.
    """
    tokens = [query, key, value, *gates]
    if not torch.compiler.is_dynamo_compiling() and has_torch_function(tokens):
        return handle_torch_function(
            scan,
            tokens,
            kernel,
            *tokens,
            cp=cp,
            layout=layout,
            initial_state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            log_decay=log_decay,
            parameters=parameters,
            **options,
        )
    around = scope.state.scope
    if around.router is not None and isinstance(query, Tensor) and isinstance(key, Tensor):
        around = around.router.route(around, query, key, cp, layout, True)
    if cp is None or cp is around.cp:
        cp, layout = around.cp, around.layout if layout is None else layout
    wholes = dict(parameters or {})
    if cp is None:
        if layout is not None and getattr(layout, "ranks", None) != 1:
            raise ValueError(f"a scan of shards under {layout!r} needs cp=")
        # The tracer cannot tell whether a model's tensors are sharded. One token never is.
        is_traced = torch.compiler.is_dynamo_compiling() and call.current.cell.value.is_parallel
        if is_traced and query.size(1) > 1 and not any(map(torch.is_tensor, options.values())):
            known = register_while_compiling(kernel, tuple(wholes), None, options)
            extras = initial_state, bool(output_final_state), cu_seqlens, log_decay
            return _in_graph(known, tokens, list(wholes.values()), *extras)
        packing = {} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
        states = {"initial_state": initial_state, "output_final_state": output_final_state}
        return kernel(*tokens, **states, **packing, **wholes, **options)
    if not isinstance(cp, ContextParallel):
        raise ValueError(f"cp must be a seqweave.ContextParallel, got {type(cp).__name__}")

    # The op raises for what is found here, so that every rank hears of it.
    optional = [initial_state, log_decay, cu_seqlens]
    error = _argument_error(kernel, tokens, [*optional, *wholes.values()], layout, options)
    if error or layout is None:
        kernel, tokens, wholes, options = scan, [torch.empty(0, 0, 0, 0, device="cpu")] * 3, {}, {}
        initial_state = log_decay = cu_seqlens = None
        layout = Layout.contiguous(0, cp.size)

    slots, given = most_runs(layout.spec, layout.ranks), layout
    if slots is None or slots > _MOST_RUNS:
        slots, layout = 1, Layout.contiguous(given.length, given.ranks)
        tokens = [_moved(each, cp, given, layout) for each in tokens]
        log_decay = None if log_decay is None else _moved(log_decay.detach(), cp, given, layout)

    device = tokens[0].device.type
    autocast = autocast_dtype(device)
    if torch.compiler.is_compiling():
        recurrence_key = register_while_compiling(kernel, tuple(wholes), autocast, options)
    else:
        recurrence = Recurrence(kernel, tuple(wholes), autocast, options)
        recurrence_key = recurrence.register()
    inputs = [*tokens, *wholes.values(), *([] if initial_state is None else [initial_state])]
    out, final, *_ = scan_op(
        tokens,
        list(wholes.values()),
        initial_state,
        None if log_decay is None else log_decay.detach(),
        cu_seqlens,
        cp._handle,
        list(layout.data),
        layout.spec,
        recurrence_key,
        slots,
        bool(output_final_state),
        torch.is_grad_enabled(),
        torch.is_grad_enabled() and any(each.requires_grad for each in inputs),
        error or tangent_error(inputs),
    )
    if layout is not given:
        out = _moved(out, cp, layout, given)
    return out, final if output_final_state else None


def _shapes(known: int, tokens: list[Tensor], *others: Any) -> tuple[Tensor, Tensor | None]:
    key, value = tokens[1:3]
    output_final_state, cu_seqlens = others[2:4]
    count = value.size(0) if cu_seqlens is None else cu_seqlens.size(0) - 1
    dtype = torch.promote_types(value.dtype, torch.float32)
    final = value.new_empty(count, value.size(2), key.size(3), value.size(3), dtype=dtype)
    return value.new_empty(value.shape), final if output_final_state else None


@marker(_shapes)
def _in_graph(
    known: int,
    tokens: list[Tensor],
    parameters: list[Tensor],
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    log_decay: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    recurrence = recurrence_of(known)
    return scan(
        recurrence.kernel,
        *tokens,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        log_decay=log_decay,
        parameters=dict(zip(recurrence.parameter_names, parameters, strict=True)),
        **recurrence.options,
    )


def _moved(shard: Tensor, cp: ContextParallel, source: Layout, target: Layout) -> Tensor:
    return fetch_index(shard, cp, source, torch.arange(source.length, device="cpu"), target, 1)


def _argument_error(
    kernel: object,
    tokens: Sequence[Any],
    optional: Sequence[Any],
    layout: object,
    options: Mapping[str, object],
) -> str:
    if not callable(kernel):
        return f"kernel must be callable, got {type(kernel).__name__}"
    for each in (*tokens, *(each for each in optional if each is not None)):
        if not isinstance(each, Tensor):
            return f"expected a tensor, got {type(each).__name__}; pass options by keyword"
    if any(each.dim() != 4 for each in tokens[:3]) or any(each.dim() < 2 for each in tokens):
        return (
            "query, key and value must be [batch, local length, heads, size], and each gate "
            f"[batch, local length, ...]; got {[each.dim() for each in tokens]} dimensions"
        )
    if not isinstance(layout, Layout):
        return (
            "a scan needs layout=, to know which positions each rank holds; for shards in rank "
            f"order, pass Layout.contiguous or Layout.from_sizes. Got {type(layout).__name__}"
        )
    for name, option in options.items():
        if isinstance(option, Tensor):
            return (
                f"{name} is a tensor: pass it by position if it has a row for each token, and "
                "otherwise in parameters="
            )
    return ""
