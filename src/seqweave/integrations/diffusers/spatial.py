"""Hints for autoencoders, UNets and their ControlNets: each rank takes a band of rows."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch, scope
from seqweave.models.block_frame import BlockFrame
from seqweave.models.frames import CallArguments
from seqweave.models.route import ShardedRoute
from seqweave.nested import replace
from seqweave.scope import Scope
from seqweave.sharded.entrances import gathered

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_HALVES = "encoder", "decoder"


def accepts(model: nn.Module) -> bool:
    is_unet = hasattr(model, "conv_in") and hasattr(model, "down_blocks")
    return is_unet or is_autoencoder(model)


def is_autoencoder(model: nn.Module) -> bool:
    convolves = any(isinstance(each, _CONVOLUTIONS + _TRANSPOSED) for each in model.modules())
    return convolves and hasattr(type(model), "decode")


def install(model: nn.Module, route: ShardedRoute, undo: ExitStack) -> None:
    """Shard inside `encode` and `decode`, so that each tile and chunk is shared out evenly."""
    parts = dict(_called_parts(model))
    route.watch(parts, undo)
    for path, part in parts.items() if route.cp.size > 1 else ():
        if path in _HALVES or _reads_neighbours(part):
            _BandFrame(path, route, part).attach(part, undo)
        if path in _HALVES:
            route.wrap(part, "forward", undo)
    for name in ("encode", "decode"):
        if hasattr(type(model), name):
            route.wrap(model, name, undo)


def _called_parts(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    found = []
    for name, child in module.named_children():
        listed = isinstance(child, (nn.ModuleList, nn.ModuleDict))
        found += _called_parts(child, f"{prefix}{name}.") if listed else [(prefix + name, child)]
    return found


def _reads_neighbours(part: nn.Module) -> bool:
    layers = [each for each in part.modules() if isinstance(each, _CONVOLUTIONS + _TRANSPOSED)]
    return any(max(each.kernel_size) > 1 for each in layers)


class _BandFrame(BlockFrame):
    """Shards a part's first argument: a picture or video by height, and audio by time."""

    route: ShardedRoute

    def __init__(self, path: str, route: ShardedRoute, part: nn.Module) -> None:
        super().__init__(path, route, part, True, None)
        first = next((each for each in part.modules() if hasattr(each, "weight")), None)
        self.features = getattr(first, "in_features", None)  # if it may take tokens

    def enter(self, module: nn.Module, arguments: CallArguments) -> tuple[Scope, Any]:
        args, kwargs = arguments
        given = args[0] if args else kwargs.get(self.names[0]) if self.names else None
        replay = not is_dynamo_compiling() and _torch.autograd.in_backward()
        called_alone = self.route.running is None and not replay
        if called_alone or not isinstance(given, Tensor):
            return scope.state.scope, []
        if given.dim() < 3 or not given.numel():
            return scope.state.scope, []
        is_audio = given.dim() == 3 and (
            given.size(2) != self.features or given.size(1) == self.features
        )
        shard = self.route.shard(given, -1 if is_audio else -2)
        return scope.state.scope, [(given, shard)]

    def leave(self, module: nn.Module, output: Any, saved: Any) -> Any:
        # `blend_v` joins tiles row by row, and each row would gather its whole tile.
        model = self.route.model
        blends = getattr(model, "use_tiling", False) and hasattr(model, "blend_v")
        return replace(output, Tensor, gathered) if blends else output
