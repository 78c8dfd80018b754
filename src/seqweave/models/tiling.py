"""Where a model's token-wise parts are deferred, so that they can run in tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch, hooks
from seqweave.models.blocks import attends
from seqweave.nested import replace
from seqweave.sharded import entrances
from seqweave.sharded.deferred import Deferred


def tile_parts(blocks: Iterable[nn.Module], undo: ExitStack) -> None:
    """Each largest part of these blocks that does not attend, such as a norm or an MLP."""
    for part in {each: None for block in blocks for each in _parts(block)}:
        hooks.override(part, "forward", _in_tiles, undo=undo)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if attends(child) or isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _parts(child)
        elif not hasattr(child, "in_features"):  # a linear layer alone has no temporaries
            yield child


def is_unhooked(module: nn.Module, apart_from_fsdp: bool = False) -> bool:
    """A hook may free the weights of its layer as soon as that has returned."""
    if _torch.modules.has_global_hooks():
        return False
    for each in module.modules():
        before, _, after, _ = _torch.modules.module_hooks(each)
        for hook in (*before.values(), *after.values()):
            if not (apart_from_fsdp and _torch.data_parallel.is_fsdp_hook(hook)):
                return False
        if "forward" in vars(each) and not hooks.is_only_ours(each, "forward"):
            return False
    return True


@partial(_torch.compiler.never_compiled, callees=False)
def _in_tiles(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (args and isinstance(args[0], Tensor)) or not all(map(is_unhooked, module.children())):
        return forward(*args, **kwargs)
    rows = entrances.defer(args[0], False, True)
    output = replace(forward(rows, *args[1:], **kwargs), Tensor, entrances.computed)
    if not is_dynamo_compiling() and isinstance(rows, Deferred) and rows is not args[0]:
        rows.origin.compute_all()  # those that the module has kept
    return output
