"""Run code that is declared token-wise on this rank's tokens, as plain tensors."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch
from seqweave.backends import hardware
from seqweave.call import Averager, current
from seqweave.context import ContextParallel
from seqweave.encoding import freeze
from seqweave.nested import find, replace
from seqweave.sharded import aliases, gradients
from seqweave.sharded.averaging import averager_of
from seqweave.sharded.dispatch import gather_first
from seqweave.sharded.redistribute import local_part, name_of
from seqweave.sharded.rulebook import DeclinedError, Function
from seqweave.sharded.tensor import Sharded, from_local

# The nodes whose backward has been seen to build no graph, and so to call no backward of its own.
_plain_backwards: weakref.WeakSet[type] = weakref.WeakSet()


def on_own_tokens(
    function: Function,
    args: Any,
    kwargs: dict[str, Any],
    module: nn.Module | None = None,
    uses_all_weights: bool = False,
) -> Any:
    """`module` is the one whose forward it is. `uses_all_weights` holds whatever the tokens are."""
    tensors = find((args, kwargs), Tensor)
    if (lead := next((each for each in tensors if type(each) is Sharded), None)) is None:
        return function(*args, **kwargs)
    try:
        if module is not None and module.training and any(map(_drops_out, module.modules())):
            raise DeclinedError
        dims = [_token_dim(each, lead) for each in tensors]
    except DeclinedError:
        return gather_first(function, args, kwargs, writes_unseen=not torch.compiler.is_compiling())
    cp, parts = lead.sharding.cp, {}
    for each, dim in zip(tensors, dims, strict=True):
        if dim is not None:
            part = local_part(each, lead.sharding.at(dim), function)
            # A kernel that was handed a contiguous tensor may count on that.
            parts[id(each)] = part.contiguous() if each.is_contiguous() else part
    places = _parameter_places(module)
    wholes = [*[each for each in tensors if id(each) not in parts], *[p for *_, p in places]]
    trained = list({id(each): each for each in wholes if gradients.needs_gradient(each)}.values())
    if uses_all_weights:  # each is summed, and its part freed, before the next
        reduced: Sequence[Tensor] = [gradients.replicated(each, cp) for each in trained]
    else:
        reduced = gradients.together(gradients.total, trained, cp, ask=True)
    parts.update(zip(map(id, trained), reduced, strict=True))

    first_node = _torch.autograd.next_sequence_number()
    args, kwargs = replace((args, kwargs), Tensor, lambda each: parts.get(id(each), each))
    with _swapped([(own, name, parts[id(p)]) for own, name, p in places if id(p) in parts]):
        before = _random_state(lead.device)
        output = function(*args, **kwargs)
    if before != _random_state(lead.device):
        raise ValueError(
            f"{name_of(function)} is declared token_wise, but draws random numbers, which would "
            "not be one device's; draw them outside it, or drop the declaration"
        )
    if torch.is_grad_enabled():
        results = find(output, Tensor, objects=True)
        _sum_what_was_captured(results, list(parts.values()), first_node, trained, cp)
    shards = {id(each.local): each for each in tensors if type(each) is Sharded}
    for each in shards.values():
        if not aliases.links_of(each):  # a kernel may have written to it
            aliases.note_write(each)

    def finished(result: Tensor) -> Tensor:
        if id(result) in shards:
            return shards[id(result)]
        if reduced and not uses_all_weights:
            result = _torch.autograd.builtin_apply(_Tied)(result, *reduced)
        return from_local(result, lead.sharding.at(_result_dim(function, result, lead)))

    return replace(output, Tensor, finished, objects=True)


def _drops_out(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0


def _random_state(device: torch.device) -> object:
    if torch.compiler.is_compiling():
        return None
    if device.type == "cpu":
        return freeze(torch.get_rng_state())
    module = torch.get_device_module(device)
    is_free = hasattr(module, "get_rng_state") and not hardware.is_capturing(device)
    return freeze(module.get_rng_state(device)) if is_free else None


def _token_dim(tensor: Tensor, lead: Sharded) -> int | None:
    """A whole tensor's is found by its size. Where that could mislead, the call is declined."""
    length, own = lead.sharding.length, lead.sharding.dim
    # Few kernels take no tokens. And a result's tokens must not pass for its samples or heads.
    others = [size for dim, size in enumerate(lead.shape[:-1]) if dim != own]
    if any(count == 0 or count in others for count in lead.sharding.owners.counts):
        raise DeclinedError
    if isinstance(tensor, Sharded):
        if tensor.sharding.length != length:
            raise DeclinedError
        return tensor.sharding.dim
    dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
    if not dims or isinstance(tensor, nn.Parameter):
        return None
    if len(dims) > 1 or any(size == length for dim, size in enumerate(lead.shape) if dim != own):
        raise DeclinedError
    return dims[0]


def _result_dim(function: Function, result: Tensor, lead: Sharded) -> int:
    """Where the lead has its tokens, counted from the front or from the back."""
    own, owned = lead.sharding.dim, lead.sharding.owned
    dims = [dim for dim, size in enumerate(result.shape) if size == owned]
    if not dims:
        raise ValueError(
            f"{name_of(function)} is declared token_wise, but gave a result of shape "
            f"{list(result.shape)} for {owned} tokens; each needs a row for each token"
        )
    if result.shape[: own + 1] == lead.local.shape[: own + 1]:
        return own
    back = own - lead.ndim + result.ndim
    return back if back in dims else dims[0]


def _parameter_places(module: nn.Module | None) -> list[tuple[dict[str, Any], str, Tensor]]:
    """FSDP's sharded parameters are left to it."""
    owners = module.modules() if module is not None and torch.is_grad_enabled() else ()
    return [
        (own, name, each)
        for own in map(_torch.modules.own_parameters, owners)
        for name, each in own.items()
        if each is not None and not _torch.dispatch.has_own_dispatch(type(each))
    ]


@contextlib.contextmanager
def _swapped(places: list[tuple[dict[str, Any], str, Tensor]]) -> Iterator[None]:
    originals = [own[name] for own, name, _ in places]
    for own, name, new in places:
        own[name] = new
    try:
        yield
    finally:
        for (own, name, _), original in zip(places, originals, strict=True):
            own[name] = original


class _Tied(torch.autograd.Function):
    """Takes backward to the weights on every rank, also on one whose tokens used none of them."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *weights: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def _sum_what_was_captured(
    results: Sequence[Tensor],
    given: Sequence[Tensor],
    first_node: int,
    weights: Sequence[Tensor],
    cp: ContextParallel,
) -> None:
    """The code may use whole tensors that it was not handed. Their edges show in its graph."""
    seen = {each.grad_fn for each in given}
    leaves = {id(each) for each in given}
    pending = [each.grad_fn for each in results if each.grad_fn not in seen]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        captured = {}
        for index, (source, _) in enumerate(node.next_functions):
            leaf = getattr(source, "variable", None)
            if source is None or source in seen or (leaf is not None and id(leaf) in leaves):
                continue
            if leaf is None and _torch.autograd.sequence_number(source) >= first_node:
                pending.append(source)
            else:
                captured[index] = None if leaf is None else averager_of(leaf, cp)
        if captured:
            node.register_hook(partial(_summed, captured, cp))
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            _refuse_direct_accumulation(node, weights)


def _summed(captured: dict[int, Averager | None], cp: ContextParallel, found: Any, _: Any) -> Any:
    return tuple(
        gradients.total(cp, captured[index], each)
        if index in captured and each is not None
        else each
        for index, each in enumerate(found)
    )


def _refuse_direct_accumulation(node: Any, weights: Sequence[Tensor]) -> None:
    """A backward that adds to `.grad` itself would leave only this rank's part there."""
    if torch.compiler.is_compiling():
        return
    leaves, before = [each for each in weights if each.is_leaf], list[Any]()
    if (model := current.cell.value.model) is not None and type(node) not in _plain_backwards:
        leaves += model.parameters()

    def states() -> list[Any]:
        return [
            None if (own := each.grad) is None else (id(own), aliases.stamp(own)) for each in leaves
        ]

    def note(_: Any) -> None:
        before[:] = states(), _torch.autograd.next_sequence_number()

    def check(*_: Any) -> None:
        if before[1] == _torch.autograd.next_sequence_number():
            _plain_backwards.add(type(node))
        if states() != before[0]:
            raise ValueError(
                f"{node.name()} adds to a parameter's .grad itself, so it cannot run on shards; "
                "drop its token_wise declaration"
            )

    node.register_prehook(note)
    node.register_hook(check)
