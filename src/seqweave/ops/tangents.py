"""Notice forward-mode derivatives, which torch would pass through a custom op as zeros."""

from collections.abc import Iterable

from torch import Tensor
from torch.autograd import forward_ad

from seqweave import _torch


def tangent_error(values: Iterable[object]) -> str:
    """What to tell a caller if one of these has a tangent, and otherwise nothing."""
    if _torch.autograd.forward_ad_level() < 0:
        return ""
    if not any(_has_tangent(value) for value in values if isinstance(value, Tensor)):
        return ""
    return "there is no forward-mode derivative (jvp), but a tensor has a tangent; use backward"


def _has_tangent(tensor: Tensor) -> bool:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        return True
    if not _torch.autograd.functorch_transforms_active():
        return False
    # The tangent of an outer `torch.func.jvp` shows only outside the inner one.
    transform = _torch.autograd.current_functorch_transform()
    outside = _torch.autograd.unwrap_for_grad(tensor, transform.level())
    with transform.lower():
        return _has_tangent(outside)
