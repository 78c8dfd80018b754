"""Tell the compiler that an op communicates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import traceback
from torch.library import CustomOpDef
from torch.utils import checkpoint

from seqweave import _torch

_Change = Callable[[Sequence[Any]], Sequence[Any]]
_library = torch.library.Library("seqweave", "FRAGMENT")


def mark_communicating(op: CustomOpDef, in_checkpoint: _Change = tuple) -> None:
    """Keep the op and its order, even on a rank that does not use its result.

    `in_checkpoint` gives the arguments that it gets in a compiled checkpoint.
    """
    op.register_effect(torch.library.EffectType.ORDERED)
    _register_modes(op, in_checkpoint)


def define_communicating(name: str, schema: str, body: Callable[..., Any], fake: Any) -> Any:
    """An op with no gradient, which spares each call the Python layers of a `custom_op`.

    None if this version of torch cannot keep its order.
    """
    torch.library.define(name, schema, lib=_library)
    torch.library.impl(name, "default", _torch.compiler.never_compiled(body), lib=_library)
    torch.library.register_fake(name, fake, lib=_library)
    if not _torch.dispatch.register_ordered_effect(_library, name):
        return None
    _register_modes(name, tuple)
    return getattr(torch.ops.seqweave, name.removeprefix("seqweave::")).default


def _register_modes(op: CustomOpDef | str, change: _Change) -> None:
    if mode := _torch.compiler.FunctionalTensorMode:
        torch.library.register_torch_dispatch(op, mode, partial(_when_compiled, change))
    if mode := _torch.autograd.selective_checkpoint_mode():
        torch.library.register_torch_dispatch(op, mode, partial(_save_when_compiled, change))


def _when_compiled(change: _Change, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    _torch.compiler.keep_order_in_inductor(op)
    # The ordered effect wraps the op in another, which hides its `cudagraph_unsafe` tag.
    if torch.Tag.cudagraph_unsafe in op.tags:
        _torch.compiler.keep_out_of_cuda_graphs(op.name())
    if _torch.compiler.tags_checkpoints_beforehand():
        _torch.compiler.donate_only_tensors()
        if (tags := traceback.get_current_meta()).get("recompute"):
            tags["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
            args = change(args)
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _save_when_compiled(
    change: _Change, mode: Any, op: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    # The compiler cannot move an ordered op into backward, so a compiled checkpoint keeps its
    # results and recomputes only what is around it.
    policy = mode.policy_fn
    if _torch.compiler.detect_fake_mode() is not None:
        mode.policy_fn = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
        args = change(args)
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        mode.policy_fn = policy
