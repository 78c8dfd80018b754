"""Where to shard. A poor guess here costs time and never the result, so plain signs are enough."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from seqweave.sharded.lazy import Lazy

_ATTENTION = re.compile("attention|attn|sdpa", re.IGNORECASE)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the members of each list of layers in which some layer attends.

    If nothing is named for attention, any list of layers that have several matrices will do.
    """
    stacks = {
        path: stack
        for path, stack in model.named_modules()
        if isinstance(stack, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    }
    for is_block in (attends, _has_matrices):
        blocks = {
            f"{path}.{name}".lstrip("."): block
            for path, stack in stacks.items()
            if any(is_block(each) for each in stack.children())
            for name, block in stack.named_children()
            if _has_matrices(block) or is_block(block)
        }
        if blocks:
            return blocks
    return {}


def attends(block: nn.Module) -> bool:
    for module in block.modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if _ATTENTION.search(" ".join([type(module).__name__, *(code.co_names if code else ())])):
            return True
    return False


def _has_matrices(block: nn.Module) -> bool:
    return sum(each.dim() == 2 for each in block.parameters()) > 1


def widths(block: nn.Module) -> tuple[int, ...]:
    """The sizes that a token's features may have: those of the block's parameters."""
    return tuple({size for each in block.parameters() for size in each.shape})


def hidden_states(arguments: Iterable[Any], widths: tuple[int, ...]) -> list[Tensor]:
    """The first argument with tokens' features, and any longer of its kind."""
    found = []
    for each in arguments:
        is_tensor = isinstance(each, Tensor) and not isinstance(each, Lazy)
        is_float = is_tensor and each.dtype.is_floating_point
        if is_float and each.dim() >= 2 and (not widths or each.size(-1) in widths):
            found.append((each, each.shape))
    if len(found) < 2:
        return [found[0][0]] if found else []
    first, shape = [*[each for each in found if len(each[1]) >= 3], *found][0]
    alike = [pair for pair in found if len(pair[1]) == len(shape) and pair[1][-1] == shape[-1]]
    return [first, *[each for each, own in alike if math.prod(own) > math.prod(shape)]]


def token_dims(shape: Sequence[int]) -> tuple[int, int | None]:
    """The tokens' dimension, and the batch's if it is the only other one before the features.

    The tokens' is the longest, which serves batch-first and sequence-first.
    """
    longest = len(shape) - 2
    for dim in reversed(range(longest)):
        longest = dim if shape[dim] > shape[longest] else longest
    return longest, 1 - longest if len(shape) == 3 else None
