"""Notice an activation checkpoint whose replay would run attention outside its scope."""

import torch

from seqweave import _torch
from seqweave.ops.refusal import refuse
from seqweave.scope import Scope


def at_entry() -> object:
    """What a scope notes as it begins. None asks for no check, since nothing will be replayed."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    return _innermost()


def check_replayable(around: Scope) -> None:
    if around.checkpoint is None:
        return
    if torch.compiler.is_compiling():
        escapes = around.checkpoint is False and _traced_in_checkpoint()
    else:
        innermost = _innermost()
        escapes = innermost is not False and innermost is not around.checkpoint
    if escapes:
        refuse(
            f"attention{around.where} runs in an activation checkpoint whose replay would see only "
            "this rank's shard. Checkpoint whole modules of a model under enable_parallelism "
            "(sharded_inputs=True for shards), or enter context_parallel inside the checkpoint"
        )


def _innermost() -> object:
    """True in a reentrant checkpoint, the hook of a non-reentrant one, and otherwise False."""
    if not _torch.autograd.forward_grad_enabled() and not torch.is_inference_mode_enabled():
        return True  # as in the forward of any autograd.Function
    pack = _torch.autograd.saved_tensors_pack_hook()
    return pack if getattr(pack, "__module__", "") == "torch.utils.checkpoint" else False


@_torch.compiler.assume_constant_result
def _traced_in_checkpoint() -> bool:
    return _innermost() is not False
