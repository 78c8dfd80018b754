"""Run a denoiser's two guidance branches side by side, each on a half of the ranks.

| The pipeline            | Here                                                                  |
|-------------------------|-----------------------------------------------------------------------|
| calls it on a batch     | the samples are sharded over the halves, and in each half their tokens |
| calls it twice          | one half makes each call; the first result is pending until it is used |

A half that skips a call misses what the call leaves in the model. So a call that changes any state
is repeated there, unless a step cache keeps that state under a name which stays with one half.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch, hooks
from seqweave.layouts.layout import Layout
from seqweave.models import generators, inputs, messages
from seqweave.models.contexts import Contexts
from seqweave.models.footprint import Footprint
from seqweave.models.model_steps import Step, request
from seqweave.models.opening import Opening
from seqweave.models.route import ShardedRoute
from seqweave.nested import find, leaves, map_leaves, replace
from seqweave.sharded import entrances, graph_pass
from seqweave.sharded.pending import Pending
from seqweave.sharded.sharding import Ranks
from seqweave.sharded.tensor import Wrapper

_PATIENCE = 2  # calls in a row that change state, after which both halves make every call


@dataclass
class _Turn:
    """One call, which one half makes."""

    half: int
    output: Any = None
    wrote: bool = False
    is_shared: bool = False  # both halves have the output
    outline: bytes = b""  # the output, pickled without its tensors' data
    tensors: list[Tensor] = field(default_factory=list)  # in it
    promised: list[Pending] = field(default_factory=list)


class Guidance:
    def __init__(self, route: ShardedRoute, contexts: Contexts) -> None:
        assert contexts.pair is not None
        self.model, self.contexts, self.pair = route.model, contexts, contexts.pair
        self.names = inputs.positional_names(route.model)
        self.opening = Opening(self.model, self.pair, draws_alike=True)
        Ranks.of(self.pair).is_outer = True
        self.ranks_name = graph_pass.name_for_markers(Ranks.of(self.pair))
        self.splits = False  # the running call's batch
        route.guidance = self
        self.begin_request()

    def begin_request(self) -> None:
        self.waiting: _Turn | None = None
        self.outlines: dict[str, bytes] = {}  # of the calls that changed no state, by their inputs
        self.halves: dict[str, int] = {}  # by a step cache's context
        self.writes = 0
        self.footprint: Footprint | None = None

    def split_batches(self, undo: ExitStack) -> None:
        """Inside the route, which must see whole inputs to compare them."""
        hooks.override(self.model, "forward", _split, self, undo=undo)

    def pair_calls(self, undo: ExitStack) -> None:
        hooks.override(self.model, _torch.modules.MODULE_CALL, _call, self, undo=undo)

    @partial(_torch.compiler.never_compiled, callees=False)
    def call(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_compiled = _torch.compiler.is_watching() or _torch.compiler.has_compiled_part(self.model)
        # Our own steps stay eager. The model's call is compiled if it would have been.
        return _torch.compiler.eagerly(self._request, method, args, kwargs, is_compiled)

    def _request(self, method: Callable[..., Any], *call: Any) -> Any:
        with request(self.contexts.all):
            try:
                return self._call(method, *call)
            except BaseException:
                self.begin_request()
                raise

    def _call(self, method: Callable[..., Any], args: Any, kwargs: Any, is_compiled: bool) -> Any:
        args, kwargs = replace((args, kwargs), Pending, Pending.unwrapped)
        run, given = partial(method, *args, **kwargs), inputs.by_name(self.names, args, kwargs)
        first = _first_tensor(given, self.names)
        is_batch = first is not None and len(first) > 1
        if torch.is_grad_enabled() or is_batch or not self._can_take_turns():
            self._fetch()
            splits = is_batch and not torch.is_grad_enabled()
            if splits and is_compiled and self.contexts.branch.size > 1:
                splits = self._without_gain("a compiled graph cannot split both samples and tokens")
            return self._together(run, given, splits)
        if self.footprint is None or self.footprint.has_changed():
            self.footprint = Footprint(self.model)
        context, earlier = self.footprint.context(), self.waiting
        half = 0 if earlier is None else 1 - earlier.half
        half = half if context is None else self.halves.setdefault(context, half)
        if earlier is not None and earlier.half != half:
            return self._second(self._run(half, run, given), run, given)
        self._fetch()
        return self._first(half, run, given)

    def _can_take_turns(self) -> bool:
        if self.writes >= _PATIENCE:
            return self._without_gain("each call changes the model's state, as some step caches do")
        ranks = set(self.contexts.branch._global_ranks)
        meshes = {getattr(each, "device_mesh", None) for each in self.model.parameters()} - {None}
        if not all(ranks.issuperset(_torch.distributed.ranks_of_mesh(each)) for each in meshes):
            return self._without_gain("its weights are sharded over both halves")
        return True

    def _without_gain(self, why: str) -> bool:
        name = type(self.model).__name__
        warnings.warn(
            f"under cfg_degree=2 both halves make every call of {name}: {why}", stacklevel=1
        )
        return False

    def _together(self, run: Callable[[], Any], given: Any, splits: bool) -> Any:
        with Step(self.pair):
            own, self.splits = self.opening.begin(given, leaves(given)), splits
            try:
                return run()
            finally:
                self.splits = False
                generators.give_back(own)
                self.opening.end()

    def _run(self, half: int, run: Callable[[], Any], given: Any) -> _Turn:
        turn = _Turn(half)
        if half == self.pair.rank:
            assert self.footprint is not None
            arguments = Footprint(given)
            self.footprint.mark()
            turn.output = run()
            self.opening.end()
            turn.wrote = self.footprint.has_changed() or arguments.has_changed()
            turn.wrote |= bool(find(turn.output, Wrapper, objects=True))  # which cannot be sent
        return turn

    def _first(self, half: int, run: Callable[[], Any], given: Any) -> Any:
        """Until a call like it is known to change nothing, the other half waits for it."""
        generators.give_back(self.opening.begin(given))
        turn, signature = self._run(half, run, given), _signature(given)
        if signature not in self.outlines:
            if self._exchange(turn):
                return turn.output if half == self.pair.rank else run()
            self.outlines[signature] = turn.outline
        turn.outline, self.waiting = self.outlines[signature], turn

        def promised(name: Any) -> Pending:
            turn.promised.append(Pending(*_outline_of(*name), self._fetch))
            return turn.promised[-1]

        return messages.loads(turn.outline, promised)

    def _second(self, turn: _Turn, run: Callable[[], Any], given: Any) -> Any:
        self._fetch()
        inputs.check_same_inputs(self.pair, given, True)
        return run() if self._exchange(turn) and turn.half != self.pair.rank else turn.output

    def _fetch(self) -> None:
        if (turn := self.waiting) is None:
            return
        expected, self.waiting = turn.outline, None
        with request(self.contexts.all):
            if not turn.is_shared and (self._exchange(turn) or turn.outline != expected):
                raise ValueError(
                    f"a call of {type(self.model).__name__} changed its state, or the shapes of "
                    "its outputs, where the same call before did not; leave cfg_degree at 1"
                )
        for each, value in zip(turn.promised, turn.tensors, strict=True):
            each.arrive(value)

    def _exchange(self, turn: _Turn) -> bool:
        """Give both halves the output, unless the call has changed state. Says whether it has."""
        terms = {"operation": "the end of a guidance branch", "half": turn.half}
        if any(
            wrote for (wrote,) in self.contexts.whole._cp_group.agree(terms, None, [turn.wrote])
        ):
            self.writes += 1
            return True
        self.writes, owns, own = 0, turn.half == self.pair.rank, list[Tensor]()

        def name_of(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None
            own.append(value)
            return tuple(value.shape), value.dtype, value.device.type

        def received(name: Any) -> Tensor:
            like, device = _outline_of(*name)
            part = own.pop(0)[None] if owns else like.new_empty(0, *like.shape, device=device)
            turn.tensors.append(self.pair.unshard(part, layout, dim=0)[0])
            return turn.tensors[-1]

        channel, layout = self.pair._cp_group.peers, Layout.from_sizes([1 - turn.half, turn.half])
        assert channel is not None
        text = messages.dumps(turn.output, name_of).hex() if owns else ""
        self.pair._cp_group.agree(terms, None, [0])
        turn.outline = bytes.fromhex(channel.all_gather_text(terms["operation"], text)[turn.half])  # type: ignore[arg-type]
        turn.output, turn.is_shared = messages.loads(turn.outline, received), True
        return False


def _outline_of(shape: Any, dtype: torch.dtype, device: str) -> tuple[Tensor, torch.device]:
    return torch.empty(shape, dtype=dtype, device="meta"), torch.device(device)


def _first_tensor(given: dict[str, Any], names: tuple[str, ...]) -> Tensor | None:
    """The latents."""
    first = given.get(names[0]) if names else next(iter(given.values()), None)
    return first if isinstance(first, Tensor) and first.ndim > 2 else None


def _signature(given: dict[str, Any]) -> str:
    def form(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.dtype
        return value if isinstance(value, (bool, str, type(None))) else type(value).__name__

    return repr(map_leaves(given, form))


@partial(_torch.compiler.never_compiled, callees=False)
def _call(
    model: nn.Module, method: Callable[..., Any], guidance: Guidance, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        raise ValueError("under cfg_degree=2, compile the denoiser itself, and not code around it")
    return guidance.call(method, args, kwargs)


@partial(_torch.compiler.never_compiled, callees=False)
def _split(
    model: nn.Module, forward: Callable[..., Any], guidance: Guidance, /, *args: Any, **kwargs: Any
) -> Any:
    if not guidance.splits:
        return forward(*args, **kwargs)
    batch = len(_first_tensor(inputs.by_name(guidance.names, args, kwargs), guidance.names))  # type: ignore[arg-type]

    def own(value: Any) -> Any:
        is_states = type(value) is Tensor and value.ndim > 2 and value.is_floating_point()
        has_samples = is_states and len(value) == batch
        return entrances.enter(value, guidance.ranks_name, batch, 0) if has_samples else value

    # Not inside a list or a dict, to which the model may write.
    args, kwargs = tuple(map(own, args)), {name: own(each) for name, each in kwargs.items()}
    leave = partial(entrances.leave, ranks=guidance.ranks_name)
    return replace(forward(*args, **kwargs), Tensor, leave, objects=True)
