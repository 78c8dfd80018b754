"""Notice ranks whose copies of a model differ."""

from __future__ import annotations

import warnings
import zlib

import torch
from torch import Tensor, nn

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.encoding import freeze

_CHUNK = 2**22  # elements converted to float32 at once


def warn_if_different(cp: ContextParallel, model: nn.Module) -> None:
    """Every rank warns, naming the first parameter that differs from the first rank's."""
    if not cp.check:
        return
    named = [(name, each.data) for name, each in model.named_parameters() if _is_whole(each)]
    sums = [_sums(each) for _, each in named]
    own = torch.stack([each.to(sums[0].device) for each in sums]).cpu() if sums else torch.zeros(0)
    digest = zlib.crc32(freeze(own).content) // 2
    seen = cp._cp_group.agree({"operation": "a model's weights"}, None, (digest, len(named)))
    if len(set(seen)) == 1 or len({count for _, count in seen}) > 1:
        return
    theirs = cp._all_gather(own)  # [ranks, parameters, 2]
    differs = ((theirs - theirs[0]).abs() > 1e-6 * theirs[0, :, 1:]).any(2).T.nonzero()
    if len(differs):
        index, rank = differs[0].tolist()
        warnings.warn(
            f"the ranks' weights differ: parameter {named[index][0]} has other values on rank "
            f"{rank} than on rank 0, so the result is that of no one model. Seed the ranks alike "
            "before building it, or load the same weights on each",
            stacklevel=1,
        )


def _is_whole(parameter: Tensor) -> bool:
    """FSDP, ZeRO and tensor parallelism hold a part on each rank, and offloading holds none."""
    parted = (*_torch.modules.FSDP_PART_FLAGS, "ds_id", "tensor_model_parallel")
    if any(getattr(parameter, name, False) is not False for name in parted):
        return False
    if isinstance(parameter, nn.parameter.UninitializedParameter):
        return False
    data = parameter.data
    return type(data) is Tensor and not (data.is_meta or data.is_complex() or data.is_sparse)


def _sums(tensor: Tensor) -> Tensor:
    """The sum of the values, and of their sizes."""
    chunks = (each.float() for each in tensor.flatten().split(_CHUNK))
    return torch.stack([torch.stack([each.sum(), each.norm(1)]) for each in chunks]).sum(0)
