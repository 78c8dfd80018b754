"""The forward and the backward of a scan.

A segment is affine in the state `h` that it starts from:

    output = o + R h          last state = S + M h

The columns of a state do not mix. So one call of the kernel gives all four, if the value is widened
by columns of zeros and the state starts as `[0 | I]`: it returns `[o | R]` and `[S | M]`. Where the
state only decays, nothing is widened: `M` is the product of the decays, and `R` the decayed query.

Every rank does that at once, and then the ranks chain their `S` and `M` to find each `h`. Gradients
chain the same way from the other end. Backward thus knows each segment's true first state and the
true gradient of its last, and differentiates the plain kernel between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqweave import _torch
from seqweave.comm.cp_group import CPGroup
from seqweave.encoding import integers, target_of
from seqweave.host_copies import upload
from seqweave.ops.scan.recurrence import recurrence_of
from seqweave.ops.scan.scan_call import ScanCall
from seqweave.ops.scan.segments import Segment
from seqweave.ops.scan.states import advance, pass_states, share_final_states, sum_final_gradients


class ScanResults(NamedTuple):
    out: Tensor  # [batch, local length, heads, value size]
    final: Tensor  # [batch or documents, heads, key size, value size], or empty
    reads: Tensor  # R: [batch, local length, heads, key size], or empty with `log_decay`
    starts: Tensor  # h, of the rank's segments that take a state: [slots, *state]
    transitions: Tensor  # M, of the same: [slots, *transition]
    number: Tensor  # of the call

    @classmethod
    def empty(cls, call: ScanCall) -> ScanResults:
        value, spec = call.tokens[2], call.spec
        return cls(
            value.new_empty(value.shape),
            spec.empty(*(call.final_shape if call.output_final_state else [0])),
            value.new_empty((*value.shape[:3], spec.state[2]) if call.log_decay is None else 0),
            spec.empty(call.slots, *spec.state),
            spec.empty(call.slots, *spec.transition),
            torch.empty(1, dtype=torch.int64, device="cpu"),
        )


def forward(call: ScanCall) -> ScanResults:
    cp_group: CPGroup = target_of(call.cp_group)
    fields: dict[str, object] = {"operation": "scan"}
    try:
        call.validate(fields)
        segments = call.segments()
        own = [segment for segment in segments if segment.owner == cp_group.rank]
        results = ScanResults.empty(call)
        # The kernels start first: they hide the handshake, and it spreads their refusals.
        summaries = _run_segments(call, own, results)
    except Exception as error:
        try:
            cp_group.agree(fields, error)
        except ValueError:
            if isinstance(error, ValueError):
                raise
        raise  # such as running out of memory, which callers catch by its type
    cp_group.agree(fields, None)

    spec = call.spec
    with cp_group.communicating("scan", spec.device):
        starts = pass_states(cp_group, "scan", segments, summaries, spec)
        for slot, segment in enumerate(segment for segment in own if segment.takes):
            start = results.starts[slot].copy_(starts[slot])
            _add_read(call, results, segment.rows, start)
            if call.output_final_state and not segment.gives:
                end = results.final[segment.states(spec.state[0])]
                end.copy_(advance(end, results.transitions[slot], start))
        if call.output_final_state:
            share_final_states(cp_group, segments, results.final, spec.state[0])
        return results._replace(number=integers([cp_group.calls]))


def _run_segments(call: ScanCall, own: Sequence[Segment], results: ScanResults) -> list[Tensor]:
    """Write `o`, `R`, `M` and the `S` of finished documents. Gives what `pass_states` takes."""
    spec, summaries, transitions = call.spec, [], iter(results.transitions)
    batch, heads, key_size, value_size = spec.state
    if call.output_final_state:  # an empty document keeps its initial state
        results.final[:] = 0 if call.initial_state is None else call.initial_state
    parameters = [each.detach() for each in call.parameters]
    for segment in own:
        tokens = [each.detach()[:, segment.rows] for each in call.tokens]
        start = _given_start(call, segment)
        widened = segment.takes and call.log_decay is None
        if widened:
            tokens[2] = functional.pad(tokens[2], (0, key_size))
            identity = torch.eye(key_size, dtype=spec.dtype, device=spec.device)
            start = functional.pad(identity.expand(batch, heads, -1, -1), (value_size, 0))
        wanted = segment.takes or segment.gives or call.output_final_state
        out, end = _run_untracked(call, segment, tokens, parameters, start, wanted)
        results.out[:, segment.rows] = out[..., :value_size]
        if not wanted:
            continue
        summary = [end[..., :value_size].to(spec.dtype)]
        if widened:
            results.reads[:, segment.rows] = out[..., value_size:]
            summary.append(next(transitions).copy_(end[..., value_size:]))
        elif segment.takes:
            summary.append(next(transitions).copy_(_decays(call, segment.rows)[:, -1, ..., None]))
        if segment.gives:
            summaries += summary
        elif call.output_final_state:
            results.final[segment.states(batch)] = summary[0]
    return summaries


def _run_untracked(
    call: ScanCall,
    segment: Segment,
    tokens: Sequence[Tensor],
    parameters: Sequence[Tensor],
    start: Tensor | None,
    wanted: bool,
) -> tuple[Tensor, Tensor]:
    """The inputs are detached, so a result with a history shows a tensor that backward misses."""
    arguments = tokens, parameters, start, wanted, _packing(call, segment)
    if not call.grad_enabled:
        return recurrence_of(call.recurrence)(*arguments)
    with _torch.autograd.recording():
        out, end = recurrence_of(call.recurrence)(*arguments)
    if out.requires_grad:
        raise ValueError(
            "the kernel uses a tensor that requires gradients but is not among its arguments, so "
            "it would get none; pass it in parameters="
        )
    return out, end


def backward(
    call: ScanCall, saved: ScanResults, grad_out: Tensor, grad_final: Tensor | None
) -> list[Tensor]:
    """The gradients of `call.differentiable`. Those of whole tensors are this rank's part."""
    cp_group: CPGroup = target_of(call.cp_group)
    fields: dict[str, object] = {
        "operation": f"backward of scan, call {int(saved.number)}",
        "a gradient for the final state": grad_final is not None,
    }
    try:
        call.validate(fields)
    except ValueError as error:
        cp_group.agree(fields, error)
        raise
    cp_group.agree(fields, None)

    spec, batch = call.spec, call.spec.state[0]
    with cp_group.communicating("scan backward", spec.device):
        segments = call.segments()
        own = [segment for segment in segments if segment.owner == cp_group.rank]
        taking = [segment for segment in own if segment.takes]
        if grad_final is not None:
            grad_final = grad_final.clone()
            sum_final_gradients(cp_group, segments, grad_final, batch)

        summaries = []
        for slot, segment in reversed(list(enumerate(taking))):
            grad_start = _read_gradient(call, saved, segment.rows, grad_out)
            transition = saved.transitions[slot].mT
            if grad_final is not None and not segment.gives:
                grad_start = advance(grad_start, transition, grad_final[segment.states(batch)])
            summaries += [grad_start, transition] if segment.gives else [grad_start]
        flipped = [segment.reversed() for segment in reversed(segments)]
        grad_ends = pass_states(cp_group, "scan backward", flipped, summaries, spec)

        tokens = [each.new_empty(each.shape) for each in call.tokens if each.is_floating_point()]
        wholes = [
            each.new_zeros(each.shape) for each in call.parameters if each.is_floating_point()
        ]
        initial = _gradient_through_empty_documents(call, segments, grad_final)
        starts = iter(saved.starts)
        for segment in own:
            start = next(starts) if segment.takes else _given_start(call, segment)
            grad_end = None if grad_final is None else grad_final[segment.states(batch)]
            grad_end = grad_ends.pop() if segment.gives else grad_end
            grads = _differentiate(call, segment, start, grad_out[:, segment.rows], grad_end)
            for total in tokens:
                total[:, segment.rows] = grads.pop(0)
            for total in wholes:
                total += grads.pop(0)
            if initial and not segment.takes:
                initial[0][segment.states(batch)] = grads.pop(0)
        return tokens + wholes + initial


def _differentiate(
    call: ScanCall,
    segment: Segment,
    start: Tensor | None,
    grad_out: Tensor,
    grad_end: Tensor | None,
) -> list[Tensor]:
    """The gradients of the segment's tokens, of the parameters, and of `start`."""

    def leaf(tensor: Tensor) -> Tensor:
        """As a view: `autograd.grad` refuses a leaf on which a module tracker has put hooks."""
        return tensor.detach().requires_grad_(tensor.is_floating_point()).view_as(tensor)

    with _torch.autograd.recording():
        tokens = [leaf(each[:, segment.rows]) for each in call.tokens]
        parameters = [leaf(each) for each in call.parameters]
        start = None if start is None else leaf(start)
        arguments = tokens, parameters, start, grad_end is not None, _packing(call, segment)
        results = recurrence_of(call.recurrence)(*arguments)
        grads = [grad_out] if grad_end is None else [grad_out, grad_end]
        leaves = [t for t in (*tokens, *parameters, start) if t is not None and t.requires_grad]
        found = torch.autograd.grad(results[: len(grads)], leaves, grads, materialize_grads=True)
    return [each.detach() for each in found]


def _gradient_through_empty_documents(
    call: ScanCall, segments: Sequence[Segment], grad_final: Tensor | None
) -> list[Tensor]:
    """The initial state's gradient before any kernel adds to it, if there is that state."""
    if call.initial_state is None:
        return []
    grad = call.initial_state.new_zeros(call.final_shape)
    if grad_final is not None:
        grad.copy_(grad_final)
        for segment in segments:
            grad[segment.states(call.spec.state[0])] = 0
    return [grad]


def _given_start(call: ScanCall, segment: Segment) -> Tensor | None:
    if segment.takes or call.initial_state is None:
        return None
    return call.initial_state.detach()[segment.states(call.spec.state[0])]


def _packing(call: ScanCall, segment: Segment) -> Tensor | None:
    if call.cu_seqlens is None or segment.takes:
        return None
    return _on_device(segment.cu_seqlens, call.cu_seqlens.dtype, call.spec.device)


@lru_cache(maxsize=64)
def _on_device(values: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One tensor for all layers, since kernels cache what they derive from it by its identity."""
    with torch.inference_mode(False):
        return upload(torch.tensor(values, dtype=dtype, device="cpu"), device)


def _decays(call: ScanCall, rows: slice) -> Tensor:
    """How much of a segment's first state is left at each token: [batch, rows, heads, 1]."""
    assert call.log_decay is not None
    # A GPU sums along the last dimension in parallel, but along another one token by token.
    return call.log_decay[:, rows].mT.cumsum(-1, dtype=call.spec.dtype).exp_().mT[..., None]


def _add_read(call: ScanCall, results: ScanResults, rows: slice, start: Tensor) -> None:
    """Add `R h` to the output."""
    reads = (results.reads if call.log_decay is None else call.tokens[0])[:, rows]
    groups = start.to(reads.dtype).unflatten(1, (reads.size(2), -1))
    read = torch.einsum("btgk,bgrkv->btgrv", reads, groups).flatten(2, 3)
    if call.log_decay is None:
        results.out[:, rows].add_(read)
    else:
        results.out[:, rows].addcmul_(read, _decays(call, rows))


def _read_gradient(call: ScanCall, saved: ScanResults, rows: slice, grad_out: Tensor) -> Tensor:
    """The gradient of `h` through `R h`."""
    reads, grad = (
        (saved.reads if call.log_decay is None else call.tokens[0])[:, rows],
        grad_out[:, rows],
    )
    if call.log_decay is not None:
        grad = grad * _decays(call, rows).to(grad.dtype)
    groups = grad.to(reads.dtype).unflatten(2, (reads.size(2), -1))
    return torch.einsum("btgk,btgrv->bgrkv", reads, groups).flatten(1, 2).to(call.spec.dtype)
