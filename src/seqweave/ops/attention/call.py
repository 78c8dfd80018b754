"""One direction of one attention call on one rank: validate, agree, plan, run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from seqweave.backends.kernel import Kernel
from seqweave.backends.protocol import at_least_float32, cast
from seqweave.comm.cp_group import ALONE, CPGroup
from seqweave.comm.terms import Terms
from seqweave.encoding import target_of
from seqweave.ops.attention import executor
from seqweave.ops.attention.arguments import Arguments
from seqweave.ops.attention.mask_rows import fetch_rows
from seqweave.ops.attention.plans import choose, plan_of
from seqweave.schedule.planner import make_schedule
from seqweave.schedule.stages import Schedule

# The output, its [batch, tokens, heads, 1] LSE, a number by which backward is known, and what
# backward takes in place of the inputs, if anything. The LSE is unset unless someone needs it.
Results = tuple[Tensor, Tensor, Tensor, list[Tensor]]


def forward(arguments: Arguments) -> Results:
    with _prepared(arguments, "forward") as (cp_group, schedule, kernel):
        query, key, value = _with_joint(arguments)
        run = executor.Forward(schedule, kernel, cp_group.transport, key, value)
        (out, *rest), kept = run(query, key, value, arguments.sinks)
        dtype = at_least_float32(query.dtype)
        lse = _result(rest[0], dtype) if rest else out.new_empty((*out.shape[:3], 1), dtype=dtype)
        number = torch.full((1,), cp_group.calls, dtype=torch.int64, device="cpu")
        return _result(out, query.dtype), lse, number, kept


def backward(
    arguments: Arguments, grad_out: Tensor, saved: list[Tensor], number: Tensor
) -> list[Tensor]:
    """A gradient for each of query, key, value, the joint ones and sinks that is given.

    `saved` is what forward kept, or else its output and LSE.
    """
    with _prepared(arguments, f"backward of call {int(number)}") as (cp_group, schedule, kernel):
        query, key, value = _with_joint(arguments)
        run = executor.Backward(schedule, kernel, cp_group.transport, key, value)
        grads = run(saved if schedule.kept else [query, key, value, *saved], grad_out)
        if arguments.joint:
            grads = _without_joint(arguments, grads)
        grads = [_result(grad, query.dtype) for grad in grads]
        if (sinks := arguments.sinks) is not None:
            out, lse = saved
            share = (sinks[:, None] - lse).exp().masked_fill_(lse == -torch.inf, 0)
            pull = (grad_out.to(lse.dtype) * out).sum(-1, keepdim=True)
            grads.append(-(share * pull).sum((0, 1, 3)).to(sinks.dtype))
        return grads


def _result(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, and alone in its memory, as the op promises the compiler."""
    if tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes():
        return cast(tensor, dtype)
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


@contextlib.contextmanager
def _prepared(arguments: Arguments, operation: str) -> Iterator[tuple[CPGroup, Schedule, Kernel]]:
    cp_group: CPGroup = ALONE if arguments.cp_group is None else target_of(arguments.cp_group)
    query, key, _ = arguments.shards
    fields: dict[str, object] = {"operation": operation}
    with _without_autocast(query.device):
        try:
            plan = plan_of(arguments, cp_group, fields)
        except Exception as error:  # of any kind, as a mask function or a backend may raise it
            if arguments.layer and type(error) is ValueError:
                error.args = (f"in layer {arguments.layer}: {error}",)
            cp_group.agree(fields, error)
            raise
        checked, terms = plan.checked, Terms(operation, arguments.layer, *plan.terms[2:])
        own = () if checked.layout else (query.size(1), key.size(1))
        handshake = cp_group.propose(terms, None, own)
        lengths = handshake.wait() if handshake and own else [own]
        try:
            spec, strategy = plan.chosen or choose(plan, arguments, cp_group, lengths)
        except BaseException:
            if handshake:
                handshake.wait()  # only if the ranks agree do they all have this error
            raise
        with cp_group.communicating(operation, query.device, handshake):
            schedule, mask_data = make_schedule(spec, strategy, cp_group.rank), arguments.mask_data
            if (residual := checked.pattern.residual) is not None:
                mask_data = fetch_rows(spec, schedule, cp_group.transport, mask_data, query.device)
            kernel = Kernel(
                checked.backend,
                query.device,
                checked.backend.working_dtype(query.dtype),
                checked.scale,
                arguments.softcap,
                spec.extent,
                residual,
                mask_data,
                arguments.dropout_p,
                arguments.seed,
            )
            yield cp_group, schedule, kernel


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _with_joint(arguments: Arguments) -> Sequence[Tensor]:
    if not arguments.joint:
        return arguments.shards
    order = 1 if arguments.joint_strategy == "front" else -1
    pairs = zip(arguments.joint, arguments.shards, strict=True)
    return [torch.cat(pair[::order], dim=1) for pair in pairs]


def _without_joint(arguments: Arguments, grads: Sequence[Tensor]) -> list[Tensor]:
    """The sharded tokens' three gradients and then the joint tokens'."""
    order = 1 if arguments.joint_strategy == "front" else -1
    parts = [
        grad.split([joint.size(1), shard.size(1)][::order], dim=1)[::order]
        for grad, joint, shard in zip(grads, arguments.joint, arguments.shards, strict=True)
    ]
    return [part[which] for which in (1, 0) for part in parts]
