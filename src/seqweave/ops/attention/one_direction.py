"""One direction of one attention call on one rank: validate, agree, plan, run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from seqweave.backends.kernel import Kernel
from seqweave.backends.protocol import at_least_float32, cast
from seqweave.comm.cp_group import ALONE, CPGroup
from seqweave.comm.terms import Terms
from seqweave.comm.transport import TensorSpec, Transport
from seqweave.encoding import target_of
from seqweave.ops.attention import executor, room
from seqweave.ops.attention.arguments import Arguments
from seqweave.ops.attention.call_plans import Plan, choose, plan_of
from seqweave.ops.attention.mask_rows import fetch_rows
from seqweave.ops.attention.replay import Replay
from seqweave.schedule.planner import make_schedule
from seqweave.schedule.stages import AttentionSpec, Schedule

# The output, its [batch, tokens, heads, 1] LSE, a number by which backward is known, and what
# backward takes in place of the inputs, if anything. The LSE is unset unless someone needs it.
Results = tuple[Tensor, Tensor, Tensor, list[Tensor]]
_Result = TypeVar("_Result")
_Prepare = Callable[[], tuple[Schedule, Kernel]]


def forward(arguments: Arguments) -> Results:
    out, lse, kept = attend(arguments)
    if not (arguments.may_keep or arguments.room):  # a graph counts on one buffer
        kept = [out.new_empty(0, dtype=torch.uint8)]
    number = torch.full((1,), group_of(arguments).calls, dtype=torch.int64, device="cpu")
    return out, unset_lse(out) if lse is None else lse, number, kept


def unset_lse(out: Tensor) -> Tensor:
    return out.new_empty((*out.shape[:3], 1), dtype=at_least_float32(out.dtype))


def attend(arguments: Arguments) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """The output, its LSE if someone needs it, and what is kept for backward."""
    return _run(arguments, "forward", _forward)


def replay(plan: Plan, cp_group: CPGroup, layer: str, *shards: Tensor) -> Tensor:
    """`attend`, for arguments that are known to have this plan, and the plan a replay."""
    assert plan.replay is not None
    handshake = cp_group.propose(Terms("forward", layer, *plan.terms[2:]), None)
    with cp_group.communicating("forward", plan.replay.kernel.device, handshake):
        return _result(plan.replay(cp_group.transport, *shards), shards[0].dtype)


def backward(
    arguments: Arguments, grad_out: Tensor, saved: list[Tensor], number: Tensor
) -> list[Tensor]:
    """A gradient for each of query, key, value, the joint ones and sinks that is given.

    `saved` is what forward kept, or else its output and LSE.
    """
    return _run(arguments, f"backward of call {int(number)}", partial(_backward, grad_out, saved))


def _forward(
    arguments: Arguments, plan: Plan, prepare: _Prepare, transport: Transport
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    query, key, value = _with_joint(arguments)
    if plan.replay and plan.replay.is_usable(transport):
        return _result(plan.replay(transport, query, key, value), query.dtype), None, []
    schedule, kernel = prepare()
    needs_lse = arguments.return_lse or arguments.gradients
    run = executor.Forward(schedule, kernel, transport, key, value)
    (out, *rest), kept = run(query, key, value, arguments.sinks, needs_lse)
    if not (plan.has_run or needs_lse) and plan.kernel and arguments.sinks is None:
        plan.replay, plan.has_run = Replay.of(run), True
    lse = _result(rest[0], at_least_float32(query.dtype)) if rest and needs_lse else None
    out = _result(out, query.dtype)
    if arguments.room:
        kept = [
            room.pack(kept if schedule.kept else [query, key, value, out, *rest], arguments.room)
        ]
    return out, lse, kept


def _backward(
    grad_out: Tensor,
    saved: list[Tensor],
    arguments: Arguments,
    plan: Plan,
    prepare: _Prepare,
    transport: Transport,
) -> list[Tensor]:
    (query, key, value), (schedule, kernel) = _with_joint(arguments), prepare()
    run = executor.Backward(schedule, kernel, transport, key, value)
    if arguments.room:
        lse_spec = TensorSpec((*query.shape[:3], 1), at_least_float32(query.dtype))
        shards = query, key, value, TensorSpec(grad_out.shape, query.dtype), lse_spec
        saved = room.unpack(saved[0], run.kept_specs() if schedule.kept else shards)
    grads = run(saved if schedule.kept or arguments.room else [query, key, value, *saved], grad_out)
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


def terms_of(arguments: Arguments) -> Terms:
    """Of a forward that has run."""
    plan = plan_of(arguments, group_of(arguments), {"operation": "forward"})
    return Terms("forward", arguments.layer, *plan.terms[2:])


def group_of(arguments: Arguments) -> CPGroup:
    return ALONE if arguments.cp_group is None else target_of(arguments.cp_group)


def _run(
    arguments: Arguments,
    operation: str,
    body: Callable[[Arguments, Plan, _Prepare, Transport], _Result],
) -> _Result:
    cp_group, device = group_of(arguments), arguments.query.device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return _run(arguments, operation, body)
    fields: dict[str, object] = {"operation": operation}
    try:
        plan = plan_of(arguments, cp_group, fields)
    except Exception as error:  # of any kind, as a mask function or a backend may raise it
        if arguments.layer and type(error) is ValueError:
            error.args = (f"in layer {arguments.layer}: {error}",)
        cp_group.agree(fields, error)
        raise
    own = () if plan.checked.layout else (arguments.query.size(1), arguments.key.size(1))
    handshake = cp_group.propose(Terms(operation, arguments.layer, *plan.terms[2:]), None, own)
    lengths = handshake.wait() if handshake and own else [own]
    try:
        spec, strategy = plan.chosen or choose(plan, arguments, cp_group, lengths)
    except BaseException:
        if handshake:
            handshake.wait()  # only if the ranks agree do they all have this error
        raise

    def prepare() -> tuple[Schedule, Kernel]:
        if plan.replay:
            return plan.replay.schedule, plan.replay.kernel
        schedule = make_schedule(spec, strategy, cp_group.rank)
        return schedule, plan.kernel or _kernel(plan, arguments, spec, schedule, cp_group.transport)

    with cp_group.communicating(operation, device, handshake):
        return body(arguments, plan, prepare, cp_group.transport)


def _kernel(
    plan: Plan, arguments: Arguments, spec: AttentionSpec, schedule: Schedule, transport: Transport
) -> Kernel:
    checked, query, residual = plan.checked, arguments.query, plan.checked.pattern.residual
    kernel = Kernel(
        checked.backend,
        query.device,
        checked.backend.working_dtype(query.dtype),
        checked.scale,
        arguments.softcap,
        spec.extent,
        residual,
        ()
        if residual is None
        else fetch_rows(spec, schedule, transport, arguments.mask_data, query.device),
        arguments.dropout_p,
        arguments.seed,
    )
    if plan.chosen and residual is None and arguments.seed is None:
        plan.kernel = kernel
    return kernel


def _with_joint(arguments: Arguments) -> Sequence[Tensor]:
    if arguments.joint_query is None:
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
