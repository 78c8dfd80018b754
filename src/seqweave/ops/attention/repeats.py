"""Recognise an eager call that repeats an earlier one, and go straight to its replay."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.comm.cp_group import CPGroup
from seqweave.encoding import freeze
from seqweave.masks.mask import Mask
from seqweave.ops.attention import one_direction
from seqweave.ops.attention.arguments import Arguments
from seqweave.ops.attention.call_plans import are_structured, global_settings, plan_of

_KEPT = 32  # signatures
_PLAIN = frozenset((type(None), bool, int, float, str))


@_torch.compiler.never_compiled
def signature(
    tensors: tuple[Any, Any, Any], layouts: tuple[Any, Any], mask: Any, *settings: Any
) -> Hashable:
    """All that decides the call, or None if it needs more than a replay can give."""
    query, key, value = tensors
    if not (type(query) is type(key) is type(value) is Tensor):
        return None
    tracked = query.requires_grad or key.requires_grad or value.requires_grad
    if (
        (tracked and torch.is_grad_enabled())
        or _torch.dispatch.is_observed()
        or _torch.dispatch.any_autocast_enabled()
        or _torch.autograd.forward_ad_level() >= 0
        or not _PLAIN.issuperset(map(type, settings))
    ):
        return None
    if mask is not None:
        if not (isinstance(mask, Mask) and are_structured(mask.spec)):
            return None
        if not all([type(each) is Tensor and each.is_cpu for each in mask.data]):  # noqa: C419
            return None
        mask = mask.spec, *map(freeze, mask.data)
    return (
        *(query.shape, query.dtype, query.device),
        *(key.shape, key.dtype, key.device),
        *(value.shape, value.dtype, value.device),
        *map(id, layouts),
        mask,
        settings,
        global_settings(),
    )


@_torch.compiler.never_compiled
def run(
    group: CPGroup, signature: Hashable, tensors: tuple[Tensor, Tensor, Tensor], layer: str
) -> Tensor | None:
    """The output, if the call is known."""
    plan, _ = group.repeats.get(signature) or (None, None)
    if plan is None or not plan.is_current() or not plan.replay.is_usable(group.transport):
        return None
    with _torch.dispatch.without_function_modes(), _torch.dispatch.below_autograd():
        return one_direction.replay(plan, group, layer, *tensors)


@_torch.compiler.never_compiled
def remember(
    group: CPGroup, signature: Hashable, arguments: Arguments, layouts: tuple[Any, Any]
) -> None:
    """After the call has run. The layouts are kept, so that no other gets their ids."""
    if signature in group.repeats or arguments.query.is_meta:
        return
    if len(group.repeats) >= _KEPT:
        group.repeats.clear()
    plan = plan_of(arguments, group, {"operation": "forward"})
    group.repeats[signature] = plan if plan.replay else None, layouts
