"""Have transformers' mask builders read the host's copies, so that none waits for the device."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from seqweave import host_copies
from seqweave.host_copies import remember, upload
from seqweave.sharded.redistribute import full_tensors
from seqweave.sharded.tensor import Wrapper


def on_host(tensor: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and isinstance(tensor, Wrapper):
        tensor = full_tensors(tensor)
    return host_copies.on_host(tensor)


def share(enabled: bool) -> None:
    """It holds only during a call, since the compiled code of other models would notice."""
    if torch.compiler.is_compiling():
        return
    for name, ours in (
        ("_preprocess_mask_arguments", _with_padding_copy),
        ("find_packed_sequence_indices", _packing_on_host),
    ):
        current: Any = getattr(masking_utils, name, None)
        if enabled and current:
            setattr(masking_utils, name, partial(ours, current))
        elif getattr(current, "func", None) is ours:
            setattr(masking_utils, name, current.args[0])


def _with_padding_copy(
    preprocess: Any, config: Any, embeddings: Tensor, mask: Any, *rest: Any, **options: Any
) -> Any:
    """Each builder gets the padding mask as a new bool tensor."""
    if type(mask) is Tensor and mask.dim() == 2:
        mask = remember(mask.to(embeddings.device, torch.bool), on_host(mask).bool())
    return preprocess(config, embeddings, mask, *rest, **options)


def _packing_on_host(find_packing: Any, positions: Tensor) -> Any:
    if torch.compiler.is_compiling():
        return find_packing(positions)
    documents = find_packing(on_host(positions))
    if documents is None:
        return None
    return remember(upload(documents, positions.device), documents)
