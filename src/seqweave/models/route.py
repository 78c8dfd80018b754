"""The route of a model that takes whole inputs: shard on the way in, gather on the way out.

An adapter gives its hints through the methods of `ShardedRoute`. None of them can change a result.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqweave import _torch, call, hooks, patches, scope
from seqweave.context import ContextParallel
from seqweave.errors import RankMismatchError
from seqweave.layouts.layout import Layout
from seqweave.models import blocks as block_hints
from seqweave.models import devices, generators, inputs, offloading, tiling
from seqweave.models.block_frame import BlockFrame, LayoutHint
from seqweave.models.model_steps import Step
from seqweave.models.opening import Opening
from seqweave.nested import leaves, replace
from seqweave.sharded import entrances, graph_pass
from seqweave.sharded.averaging import by_running_ddp
from seqweave.sharded.sharding import Ranks
from seqweave.sharded.tensor import Sharded

UNDO = "_seqweave_parallelism"  # on a parallel model
_LARGE_OUTPUT = 2**30  # bytes


class ShardedRoute:
    def __init__(
        self,
        model: nn.Module,
        cp: ContextParallel,
        sharded_outputs: bool = False,
        broadcast_inputs: bool = False,
        layout: Layout | None = None,
        save_memory: bool = False,
    ) -> None:
        self.save_memory = save_memory
        self.model, self.cp, self.layout = model, cp, layout  # for sequences of that length
        self.is_causal = self.has_gathered = False  # in some earlier call
        self._seen: set[str] = set()  # which of the two, in this call
        self.sharded_outputs, self.broadcast_inputs = sharded_outputs, broadcast_inputs
        self.running: nn.Module | None = None  # the outermost entry point
        self.guidance: Any = None
        self.first_input: Any = None  # of that call
        self.found_tokens = True  # ever, since a step cache may skip all the blocks of a call
        self.gathers: list[tuple[str, str]] | None = None  # (layer, operation), for `check_model`
        self.ranks_name = graph_pass.name_for_markers(Ranks.of(cp))
        self.opening = Opening(model, cp, draws_alike=True)
        self.lease = patches.Lease()
        self.blocks: set[nn.Module] = set()
        self._warned: set[object] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedRoute:
        """A copy of a part of the model shares the route, or it would copy all the other parts."""
        if id(self.model) not in memo:
            return self
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def shard(self, tensor: Tensor, dim: int, layout: Layout | None = None) -> Tensor:
        """It stands for `tensor`. One that is sharded stays so."""
        if self.cp.size == 1:
            return tensor
        tokens = entrances.encoded(tensor.size(dim) if layout is None else layout)
        return entrances.enter(tensor, self.ranks_name, tokens, dim % tensor.ndim)

    def shard_tokens(self, tensor: Tensor, dim: int, batch_dim: int | None) -> Tensor:
        """Where no adapter has said how. Shards that a reshape has left uneven are evened out."""
        if self.cp.size == 1 or tensor.size(dim) < self.cp.size:
            return tensor
        if self.layout is not None and self.layout.length == tensor.size(dim):
            return self.shard(tensor, dim, self.layout)
        return entrances.enter_tokens(tensor, self.ranks_name, dim, batch_dim)

    def note_causal(self) -> None:
        self._seen.add("causal")

    @_torch.compiler.never_compiled
    def learn(self) -> None:
        """Only from a call that all ranks finished, or they could learn different things."""
        if not is_dynamo_compiling():
            self.is_causal |= "causal" in self._seen
            self.has_gathered |= "gather" in self._seen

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

    def shard_at_embeddings(self, undo: ExitStack) -> None:
        """Those that are given the model's first argument, which is then its token ids."""
        for module in self.model.modules() if self.cp.size > 1 else ():
            if isinstance(module, nn.Embedding):
                hooks.override(module, "forward", _embed, self, undo=undo)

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
        if self.save_memory:
            tiling.tile_parts(blocks.values(), undo)
        for path, block in blocks.items() if self.cp.size > 1 else ():
            self.blocks.add(block)
            BlockFrame(path, self, block, shards, layout).attach(block, undo)

    def wrap(self, module: nn.Module, name: str, undo: ExitStack) -> None:
        """Make a method an entry point. Only the outermost checks inputs and gathers."""
        if self.cp.size == 1:
            return
        names = inputs.positional_names(module, name)
        hooks.override(module, name, _entry_point, self, names, undo=undo)
        if name == "forward":  # also around its hooks, which may fail, or take our forward away
            hooks.override(module, _torch.modules.MODULE_CALL, _entry_point, self, names, undo=undo)

    @_torch.compiler.never_compiled
    def begin(self, names: tuple[str, ...], args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The arguments to run with, and the random states to give back afterwards."""
        given = inputs.by_name(names, args, kwargs)
        if not self.broadcast_inputs:
            return args, kwargs, self.opening.begin(given, leaves(given))
        self.opening.begin({}, leaves(given))  # and the ranks keep the first one's states
        if not self.cp.check and not is_dynamo_compiling():
            generators.Generators(leaves(given)).adopt_first(self.cp._cp_group)
        args, kwargs = inputs.broadcast(self.cp, (args, kwargs))
        return args, kwargs, []

    @_torch.compiler.never_compiled
    def end(self, output: Any) -> Any:
        if not self.found_tokens:
            raise _no_place(self.model, "no block was called with a float [..., tokens, features]")
        channel = None if is_dynamo_compiling() else self.cp._cp_group.peers
        if channel and channel.mismatch and not _torch.autograd.in_backward():
            raise RankMismatchError(f"the model caught this error, and went on: {channel.mismatch}")
        if self.sharded_outputs and is_dynamo_compiling():
            return output
        return replace(output, Tensor, self._finish_output, objects=True)

    def _finish_output(self, tensor: Tensor) -> Tensor:
        gathers = not is_dynamo_compiling() and type(tensor) is Sharded and not self.sharded_outputs
        if gathers and tensor.nbytes > _LARGE_OUTPUT:
            self._warn_once(
                "large output",
                f"seqweave gathers an output of {tensor.nbytes / 2**30:.1f} GiB on every rank; "
                "pass sharded_outputs=True to enable_parallelism, and each keeps only its share",
            )
        return entrances.leave(tensor, self.ranks_name, self.sharded_outputs)

    def report_gather(self, gathering: call.Gathering) -> None:
        """Warn once for each kind of module. Outside the blocks, only opaque code is unexpected."""
        callers = hooks.running_modules()
        key = gathering, type(callers[0]) if callers else None
        unexpected = gathering.declaration or not self.blocks.isdisjoint(callers)
        if unexpected:  # perhaps across samples, so later calls split tokens
            self._seen.add("gather")
        if self.gathers is None and (key in self._warned or not unexpected):
            return
        paths = {each: path for path, each in reversed(hooks.modules_of(self.model).items())}
        module = next((each for each in callers if each in paths), self.model)
        layer = f"{paths[module]} ({type(module).__name__})".lstrip()
        if self.gathers is not None:
            self.gathers.append((layer, gathering.operation))
        else:
            self._warn_once(key, gathering.warning(layer, type(module).__name__))

    @_torch.compiler.never_compiled
    def new_call(self) -> call.Call:
        if is_dynamo_compiling():
            return call.Call(self.report_gather, is_parallel=True)
        self._seen.clear()
        # A checkpoint's replay must make the same choice, and learns of it from our patch.
        may_split = not self.has_gathered and _torch.autograd.checkpoint_start()[0] is not None
        return call.Call(
            self.report_gather,
            by_running_ddp(self.cp),
            is_parallel=True,
            model=self.model,
            is_causal=self.is_causal,
            on_causal=self.note_causal,
            splits_samples=may_split and Ranks.of(self.cp).splits_samples,
        )

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=1)


@partial(_torch.compiler.never_compiled, callees=False)
def _entry_point(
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
    own_states: generators.States = []
    outer, inner = call.current.cell.value, route.new_call()
    with Step(route.cp):
        try:
            scope.assign(call.current.cell, "value", inner)
            scope.assign(route, "running", module)
            (args, kwargs), copies = devices.inputs_follow(module, (args, kwargs))
            args, kwargs, own_states = route.begin(names, args, kwargs)
            first = args[0] if args else kwargs.get(names[0]) if names else None
            scope.assign(route, "first_input", first)
            if route.save_memory and not is_dynamo_compiling():
                with offloading.offloaded():
                    output = method(*args, **kwargs)
            else:
                output = method(*args, **kwargs)
            output = route.end(output)
            devices.write_back(copies)
        finally:
            scope.assign(route, "running", None)
            scope.assign(route, "first_input", None)
            scope.assign(call.current.cell, "value", outer)
            generators.give_back(own_states)
            route.opening.end()
    route.learn()
    return output


@partial(_torch.compiler.never_compiled, callees=False)
def _embed(
    module: nn.Module,
    forward: Callable[..., Any],
    route: ShardedRoute,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if args and args[0] is route.first_input and isinstance(ids := args[0], Tensor) and ids.ndim:
        dims = block_hints.token_dims((*ids.shape, 1))
        args = route.shard_tokens(ids, *dims), *args[1:]
    return forward(*args, **kwargs)


def is_parallel(model: nn.Module) -> bool:
    return any(UNDO in vars(module) for module in model.modules())


def contexts_in(models: Iterable[nn.Module]) -> list[ContextParallel]:
    """Of the parallel modules among these. The first spans all the ranks of a request."""
    found = [vars(each)[UNDO].contexts for each in models if UNDO in vars(each)]
    return sorted({cp: None for each in found for cp in each.all}, key=lambda cp: -cp.size)


def route_of(model: nn.Module) -> ShardedRoute | None:
    return getattr(vars(hooks.unwrapped(model)).get(UNDO), "route", None)


def _no_place(model: nn.Module, why: str) -> ValueError:
    return ValueError(
        f"found no place to shard {type(model).__name__}, as {why}; name one with plan=, such as "
        'plan={"layer": {"x": sw.Split(1)}, "head": sw.Gather(1)}'
    )
