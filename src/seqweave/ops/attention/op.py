"""Attention as a custom op, which `torch.compile` keeps whole and in order.

Where nothing would see the op, its body is called directly, which spares the host the dispatcher.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.backends.protocol import at_least_float32
from seqweave.ops import cuda_graphs
from seqweave.ops.attention import one_direction, packed
from seqweave.ops.attention.arguments import Arguments
from seqweave.ops.attention.call_plans import are_structured
from seqweave.ops.effects import define_communicating, mark_communicating
from seqweave.ops.tangents import tangent_error

_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, "
    "Tensor? joint_query, Tensor? joint_key, Tensor? joint_value, Tensor? sinks, "
    "Tensor? seed, Tensor? cp_group, Tensor[] layout_data, Tensor[] kv_layout_data, "
    "Tensor[] mask_data, str layout_spec, str kv_layout_spec, str mask_spec, str joint_strategy, "
    "str backend, str layer, str deferred_error, float? scale, float? softcap, float dropout_p, "
    "bool gradients, bool return_lse, bool may_keep, SymInt room"
)
_DIFFERENTIABLE = 7  # the leading arguments
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))


def run(arguments: Arguments) -> tuple[Tensor, Any]:
    """The output, and its LSE if `return_lse` is set."""
    if torch.compiler.is_compiling() or not _is_unobserved(arguments):
        if _inference_op is None or not _can_be_captured(arguments):
            return attention_op(*arguments)[:2]
        results = _inference_op(*packed.pack(arguments))
        return results[0], results[1] if arguments.return_lse else None
    if arguments.gradients:
        return _Attention.apply(*arguments[:_DIFFERENTIABLE], arguments)
    return _directly(one_direction.attend, arguments)[:2]


def _can_be_captured(arguments: Arguments) -> bool:
    """Whether a CUDA graph can hold the call, for as long as its values on the host stay."""
    return (
        not (arguments.gradients or arguments.deferred_error)
        and arguments.seed is None
        and (arguments.cp_group is None or bool(arguments.layout_spec))
        and are_structured(arguments.layout_spec, arguments.kv_layout_spec, arguments.mask_spec)
    )


@_torch.compiler.never_compiled
def _is_unobserved(arguments: Arguments, *others: Tensor) -> bool:
    tensors = *arguments[:_DIFFERENTIABLE], *arguments.mask_data, *others
    return (
        _PLAIN.issuperset(map(type, tensors))
        and not _torch.dispatch.is_observed()
        and not arguments.query.is_meta
    )


@_torch.compiler.never_compiled
def _directly(body: Callable[..., Any], *arguments: Any) -> Any:
    """As the dispatcher would call it."""
    with _torch.dispatch.without_function_modes(), _torch.dispatch.below_autograd():
        return body(*arguments)


class _Attention(torch.autograd.Function):
    @staticmethod
    @_torch.compiler.never_compiled
    def forward(ctx: Any, *tensors_and_arguments: Any) -> tuple[Tensor, Tensor]:
        arguments = tensors_and_arguments[-1]
        results = _directly(one_direction.forward, arguments)
        _save(ctx, arguments, results)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, grad_out)[:_DIFFERENTIABLE], None


@torch.library.custom_op(
    "seqweave::attention",
    mutates_args=(),
    schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor[])",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def attention_op(*arguments: Any) -> one_direction.Results:
    return one_direction.forward(Arguments(*arguments))


@torch.library.custom_op(
    "seqweave::attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor[] saved, Tensor number, {_SCHEMA}) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _backward_op(
    grad_out: Tensor, saved: list[Tensor], number: Tensor, *arguments: Any
) -> list[Tensor]:
    return one_direction.backward(Arguments(*arguments), grad_out, saved, number)


@attention_op.register_fake
def _fake(*flat: Any) -> one_direction.Results:
    arguments = Arguments(*flat)
    query, _, value = arguments.shards
    number = torch.empty(1, dtype=torch.int64, device="cpu")
    kept = [] if arguments.may_keep else [query.new_empty(arguments.room, dtype=torch.uint8)]
    if any(tensor.dim() != 4 for tensor in (*arguments.shards, *arguments.joint)):
        return torch.empty_like(query), query.new_empty(0, 0, 0, 1), number, kept  # the op raises
    batch, length, heads, _ = query.shape
    length += arguments.joint_lengths[0]
    lse = query.new_empty(batch, length, heads, 1, dtype=at_least_float32(query.dtype))
    return query.new_empty(batch, length, heads, value.size(3)), lse, number, kept


@_backward_op.register_fake
def _(grad_out: Tensor, saved: list[Tensor], number: Tensor, *arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in arguments[:_DIFFERENTIABLE] if each is not None]


def _infer(*flat: Any) -> list[Tensor]:
    arguments = packed.unpack(*flat)
    out, lse, _ = _directly(one_direction.attend, arguments)
    if (calls := cuda_graphs.first_run.calls) is not None:
        calls[one_direction.group_of(arguments)].append(one_direction.terms_of(arguments))
    if not arguments.return_lse:
        return [out]
    return [out, one_direction.unset_lse(out) if lse is None else lse]


def _fake_inference(*flat: Any) -> list[Tensor]:
    if flat[0].is_cuda:  # a tracer always comes here, even if the compiler has the graph cached
        _torch.cuda_graphs.wrap_partitions(cuda_graphs.OP, cuda_graphs.Partition)
    arguments = packed.unpack(*flat)
    return list(_fake(*arguments)[: 1 + arguments.return_lse])


# It has no result on the host, at which a CUDA graph would have to end.
_inference_op = define_communicating(
    cuda_graphs.OP, f"({packed.SCHEMA}) -> Tensor[]", _infer, _fake_inference
)
# What a tracer makes of a call. The results of both begin with the output and the LSE.
TRACED = _torch.dispatch.overload_of(attention_op), *filter(None, [_inference_op])


def arguments_of(*flat: Any) -> Arguments:
    """From those of either op."""
    return Arguments(*flat) if len(flat) == len(Arguments._fields) else packed.unpack(*flat)


def _save(ctx: Any, inputs: tuple[Any, ...], output: one_direction.Results) -> None:
    out, lse, number, kept = output
    ctx.mark_non_differentiable(lse, *kept)
    ctx.set_materialize_grads(False)
    ctx.out_shape, ctx.outlines, tensors = out.shape, None, inputs[:_DIFFERENTIABLE]
    arguments = Arguments(*inputs)
    if kept and (arguments.may_keep or kept[0].numel() > 0):
        # In place of the shards, of which backward then needs only the shapes.
        ctx.outlines = [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]
        ctx.save_for_backward(*kept)
    else:
        ctx.save_for_backward(out, lse, *tensors)
    # Out of reach of saved-tensor hooks, which would part a handle from the object it holds.
    ctx.number, ctx.settings = number, inputs[_DIFFERENTIABLE:]
    ctx.mask_versions = _mask_versions(arguments)


def _outline(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def _without_room(flat: Sequence[Any]) -> Sequence[Any]:
    """A compiled checkpoint recomputes the shards, which takes less memory than any buffer."""
    return *flat[:-1], 0


def _mask_versions(arguments: Arguments) -> list[int]:
    return [
        _torch.dispatch.version(tensor)
        for tensor in arguments.mask_data
        if not tensor.is_inference()
    ]


def _backward(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    if ctx.outlines:
        tensors: list[Any] = [each and _outline(*each) for each in ctx.outlines]
        arguments = Arguments(*tensors, *ctx.settings)
    else:
        saved, tensors = saved[:2], saved[2:]
        arguments = Arguments(*_without_room((*tensors, *ctx.settings)))
    deferred_error = tangent_error([grad_out])
    if _mask_versions(arguments) != ctx.mask_versions:
        deferred_error = (
            "a tensor mask was changed in place between forward and backward; pass a copy"
        )
    if grad_out is None:  # the peers still need this rank's part
        grad_out = arguments.query.new_zeros(ctx.out_shape)
    arguments = arguments._replace(deferred_error=deferred_error)
    # The op refuses a second derivative, and a batch of gradients.
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or _torch.dispatch.is_legacy_batched(grad_out)
        or not _is_unobserved(arguments, grad_out)
    ):
        grads = iter(_backward_op(grad_out, saved, ctx.number, *arguments))
    else:
        grads = iter(_directly(one_direction.backward, arguments, grad_out, saved, ctx.number))
    return (
        *(None if tensor is None else next(grads) for tensor in tensors),
        *([None] * len(each) if isinstance(each, list) else None for each in ctx.settings),
    )


attention_op.register_autograd(_backward, setup_context=_save)
mark_communicating(attention_op, in_checkpoint=_without_room)
mark_communicating(_backward_op)
