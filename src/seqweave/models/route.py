"""The route of a model that takes whole inputs: shard on the way in, gather on the way out.

An adapter gives its hints through the methods of `ShardedRoute`. None of them can change a result.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch, scope
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.models import blocks as block_hints
from seqweave.models import generators, hooks, inputs, weights
from seqweave.models.block_frame import BlockFrame, LayoutHint
from seqweave.models.steps import Step
from seqweave.nested import replace
from seqweave.sharded import guards
from seqweave.sharded.sharding import Owners, Sharding
from seqweave.sharded.tensor import Sharded, as_shards, gather, mark, take, whole_shape

_LARGE_OUTPUT = 2**30  # bytes


class ShardedRoute:
    def __init__(
        self,
        model: nn.Module,
        cp: ContextParallel,
        sharded_outputs: bool = False,
        broadcast_inputs: bool = False,
    ) -> None:
        self.model, self.cp = model, cp
        self.sharded_outputs, self.broadcast_inputs = sharded_outputs, broadcast_inputs
        self.running: nn.Module | None = None  # the outermost way in
        self.found_tokens = True  # ever, since a step cache may skip all the blocks of a call
        self.gathers: list[tuple[str, str]] | None = None  # (layer, operation), for `check_model`
        self.longest = 0
        self.verdicts: dict[Any, list[int] | None] = {}
        self._blocks: set[nn.Module] = set()
        self._warned: set[object] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedRoute:
        """A copy of a part of the model shares the route, or it would copy all the other parts."""
        if id(self.model) not in memo:
            return self
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def sharding(self, layout: Layout | int, dim: int) -> Sharding:
        """Of tokens along `dim`, which is not negative. A length is split evenly."""
        return Sharding(self, dim, Owners(self.cp, (layout,)))

    def shard(self, whole: Tensor, dim: int, layout: Layout | None = None) -> Tensor:
        """A copy of this rank's tokens, which behaves as `whole`."""
        if isinstance(whole, Sharded) or self.cp.size == 1:
            return whole
        if layout is not None and layout.length != whole.size(dim):
            raise ValueError(f"{layout} does not fit {whole.size(dim)} tokens")
        sharding = self.sharding(whole.size(dim) if layout is None else layout, dim % whole.dim())
        shard = take(whole, sharding).clone()
        if not is_dynamo_compiling():
            self.longest, shard = max(self.longest, sharding.length), guards.versioned(shard)
        return mark(shard, sharding)

    def shard_at_blocks(
        self,
        module: nn.Module,
        undo: ExitStack,
        layout: LayoutHint | None = None,
        blocks: Mapping[str, nn.Module] | None = None,
    ) -> None:
        """Shard the hidden states that enter a block whole.

        `layout` takes the block's arguments by name and the length, and gives None to leave them
        whole. It must depend on nothing else, since a checkpoint's replay asks again.
        """
        if blocks is None:
            blocks = block_hints.find_blocks(module)
            if layout is None and not blocks:
                raise _no_place(module, "it has no ModuleList or Sequential of blocks")
            self.found_tokens = layout is not None or self.cp.size == 1
        self._attach(blocks, undo, True, layout)

    def watch(self, blocks: Mapping[str, nn.Module], undo: ExitStack) -> None:
        """Name these layers in errors, and warn of gathers inside them."""
        self._attach(blocks, undo, False, None)

    def _attach(
        self,
        blocks: Mapping[str, nn.Module],
        undo: ExitStack,
        shards: bool,
        layout: LayoutHint | None,
    ) -> None:
        for path, block in blocks.items() if self.cp.size > 1 else ():
            self._blocks.add(block)
            BlockFrame(path, self, block, shards, layout).attach(block, undo)

    def wrap(self, module: nn.Module, name: str, undo: ExitStack) -> None:
        """Make a method a way into the model. Only the outermost checks inputs and gathers."""
        if self.cp.size == 1:
            return
        names = inputs.positional_names(module, name)
        hooks.override(module, name, _way_in, self, names, undo=undo)
        if name == "forward":  # also around its hooks, which may fail, or take our forward away
            hooks.override(module, _torch.modules.MODULE_CALL, _way_in, self, names, undo=undo)

    @_torch.compiler.never_compiled
    def begin(self, names: tuple[str, ...], args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The arguments to run with, and the random states to give back afterwards."""
        given = inputs.by_name(names, args, kwargs)
        if not is_dynamo_compiling() and "weights" not in self._warned:
            self._warned.add("weights")
            weights.warn_if_different(self.cp, self.model)
        if self.broadcast_inputs:
            args, kwargs = inputs.broadcast(self.cp, (args, kwargs))
            generators.adopt_first(self.cp, inputs.leaves(given))
            return args, kwargs, []
        if not self.cp.check:
            return args, kwargs, []
        inputs.check_same_inputs(self.cp, given, fields=True)
        return args, kwargs, generators.adopt_first(self.cp, inputs.leaves(given))

    @_torch.compiler.never_compiled
    def end(self, output: Any) -> Any:
        if not self.found_tokens:
            raise _no_place(self.model, "no block was called with a float [..., tokens, features]")
        if not is_dynamo_compiling() and guards.watched.copies:
            with as_shards():
                guards.carry_writes()
            guards.watched.copies.clear()
        if self.sharded_outputs:
            return output
        return replace(output, Sharded, self._gather_output, objects=True)

    def _gather_output(self, tensor: Sharded) -> Tensor:
        if not is_dynamo_compiling():
            with as_shards():
                size = whole_shape(tensor).numel() * tensor.element_size()
            if size > _LARGE_OUTPUT:
                self._warn_once(
                    "large output",
                    f"seqweave gathers an output of {size / 2**30:.1f} GiB on every rank; pass "
                    "sharded_outputs=True to enable_parallelism, and each keeps only its share",
                )
        return gather(tensor)

    def report_gather(self, operation: str) -> None:
        """Outside the blocks a gather is expected. Inside, warn once for each kind of module."""
        if is_dynamo_compiling():
            _warn_when_traced(operation, scope.state.scope.layer)
            return
        callers = hooks.running_modules()
        key = operation, type(callers[0]) if callers else None
        warns = key not in self._warned and not self._blocks.isdisjoint(callers)
        if not warns and self.gathers is None:
            return
        paths = {each: path for path, each in reversed(hooks.modules_of(self.model).items())}
        module = next((each for each in callers if each in paths), self.model)
        layer = f"{paths[module]} ({type(module).__name__})".lstrip()
        if self.gathers is not None:
            self.gathers.append((layer, operation))
        elif warns:
            self._warn_once(key, _gather_warning(operation, layer))

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=1)


@partial(_torch.compiler.never_compiled, callees=False)
def _way_in(
    module: nn.Module,
    method: Callable[..., Any],
    route: ShardedRoute,
    names: tuple[str, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if route.running is not None:
        output = method(*args, **kwargs)
        return route.end(output) if route.running is module else output
    own_states: generators.OwnStates = []
    with Step(route.cp):
        try:
            scope.assign(route, "running", module)
            args, kwargs, own_states = route.begin(names, args, kwargs)
            return route.end(method(*args, **kwargs))
        finally:
            scope.assign(route, "running", None)
            generators.give_back(own_states)


def _gather_warning(operation: str, layer: str) -> str:
    return (
        f"seqweave gathers the whole sequence for {operation} in {layer}: "
        "the result is right, but the ranks repeat that work"
    )


@_torch.compiler.assume_constant_result
def _warn_when_traced(operation: str, layer: str) -> None:
    if layer:
        warnings.warn(_gather_warning(operation, f"compiled {layer}"), stacklevel=1)


def _no_place(model: nn.Module, why: str) -> ValueError:
    return ValueError(
        f"found no place to shard {type(model).__name__}, as {why}; name one with plan=, such as "
        'plan={"layer": {"x": sw.Split(1)}, "head": sw.Gather(1)}'
    )
