"""The scan as a custom op. The compiler sees neither the kernel nor where the tokens are cut."""

from typing import Any

import torch
from torch import Tensor

from seqweave.ops.effects import mark_communicating
from seqweave.ops.scan import passes
from seqweave.ops.scan.passes import ScanResults
from seqweave.ops.scan.recurrence import recurrence_of
from seqweave.ops.scan.scan_call import SCHEMA, ScanCall
from seqweave.ops.tangents import tangent_error


@torch.library.custom_op(
    "seqweave::scan",
    mutates_args=(),
    schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def scan_op(*arguments: Any) -> tuple[Tensor, ...]:
    call = ScanCall(*arguments)
    with torch.autocast(call.spec.device.type, enabled=False):
        return tuple(passes.forward(call))


@torch.library.custom_op(
    "seqweave::scan_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor? grad_final, Tensor[] saved, {SCHEMA}) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def scan_backward_op(
    grad_out: Tensor, grad_final: Tensor | None, saved: list[Tensor], *arguments: Any
) -> list[Tensor]:
    call, unsaved = ScanCall(*arguments), grad_out.new_empty(0)
    with torch.autocast(call.spec.device.type, enabled=False):
        return passes.backward(call, ScanResults(unsaved, unsaved, *saved), grad_out, grad_final)


@scan_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(ScanResults.empty(ScanCall(*arguments)))


@scan_backward_op.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in ScanCall(*arguments[3:]).differentiable]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call, (_, final, *saved, number) = ScanCall(*inputs), output
    ctx.mark_non_differentiable(*saved, *([] if call.output_final_state else [final]))
    ctx.set_materialize_grads(False)
    # A cache overwrites its state in place with the final one.
    initial_state = None if call.initial_state is None else call.initial_state.detach().clone()
    ctx.save_for_backward(*saved, initial_state, *inputs[3:5], *call.tokens, *call.parameters)
    # Out of reach of saved-tensor hooks, which would part a handle from the object it holds.
    ctx.number, ctx.settings, ctx.token_count = number, inputs[5:], len(call.tokens)
    ctx.recurrence = recurrence_of(call.recurrence)  # keeps its key good


def _backward(ctx: Any, grad_out: Tensor | None, grad_final: Tensor | None, *_: None) -> Any:
    reads, starts, transitions, initial_state, log_decay, cu_seqlens, *rest = ctx.saved_tensors
    tokens, parameters = rest[: ctx.token_count], rest[ctx.token_count :]
    call = ScanCall(tokens, parameters, initial_state, log_decay, cu_seqlens, *ctx.settings)
    call = call._replace(deferred_error=tangent_error([grad_out, grad_final]))
    if grad_out is None:  # the peers still need this rank's part
        grad_out = torch.zeros_like(tokens[2])
    saved = [reads, starts, transitions, ctx.number]
    grads = iter(scan_backward_op(grad_out, grad_final, saved, *call))
    return (
        [next(grads) if each.is_floating_point() else None for each in tokens],
        [next(grads) if each.is_floating_point() else None for each in parameters],
        next(grads, None),
        None,  # the kernel's own gates carry the decay's gradient
        None,
        *([None] * len(each) if isinstance(each, list) else None for each in ctx.settings),
    )


scan_op.register_autograd(_backward, setup_context=_save)
mark_communicating(scan_op)
mark_communicating(scan_backward_op)
