"""Tell the compiler that an op communicates."""

from typing import Any

import torch
from torch.fx import traceback
from torch.library import CustomOpDef
from torch.utils import checkpoint

from seqweave import _torch


def mark_communicating(op: CustomOpDef) -> None:
    """Keep the op and its order, even on a rank that does not use its result."""
    op.register_effect(torch.library.EffectType.ORDERED)
    op.register_torch_dispatch(_torch.compiler.FunctionalTensorMode, _when_compiled)
    if mode := _torch.autograd.selective_checkpoint_mode():
        op.register_torch_dispatch(mode, _save_when_compiled)


def _when_compiled(mode: Any, op: Any, *call: Any) -> Any:
    # The ordered effect wraps the op in another, which hides its `cudagraph_unsafe` tag.
    _torch.compiler.keep_out_of_cuda_graphs(op.name())
    if torch.__version__ < "2.13":
        _torch.compiler.donate_only_tensors()
        # It tags a checkpoint's nodes beforehand, with no policy to ask.
        if (tags := traceback.get_current_meta()).get("recompute"):
            tags["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
    return mode.__torch_dispatch__(op, *call)


def _save_when_compiled(mode: Any, *call: Any) -> Any:
    # The compiler cannot move an ordered op into backward, so a compiled checkpoint keeps its
    # results and recomputes only what is around it.
    policy = mode.policy_fn
    if _torch.compiler.detect_fake_mode() is not None:
        mode.policy_fn = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        mode.policy_fn = policy
