"""Hints for the models of transformers. None of them decides a result.

| Hint | Where |
|---|---|
| shard at the embedding, in a layout balanced for the mask | `call_tokens.py` |
| build no `[length, length]` mask | `mask_interface.py` |
| run transformers' attention functions as one call | `attention_interface.py` |
| keep the K/V cache sharded | `call_tokens.py` and `entry_points.py` |
"""

from __future__ import annotations

import sys
import warnings
from contextlib import ExitStack

from torch import nn

from seqweave.models.route import ShardedRoute


def accepts(model: nn.Module) -> bool:
    """Whether it holds a model of transformers 5. Asking does not import transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if not hasattr(getattr(modeling, "AttentionInterface", None), "get_interface"):
        return False
    return any(isinstance(each, modeling.PreTrainedModel) for each in model.modules())  # type: ignore[union-attr]


def install(model: nn.Module, route: ShardedRoute, undo: ExitStack) -> None:
    try:
        from seqweave.integrations.transformers import entry_points
    except ImportError as error:
        warnings.warn(
            f"seqweave runs this version of transformers with no hints, and so slower: {error}",
            stacklevel=1,
        )
        route.shard_at_blocks(model, undo)
        if hasattr(model, "generate"):
            route.wrap(model, "generate", undo)
    else:
        entry_points.install(model, route, undo)
