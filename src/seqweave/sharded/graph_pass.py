"""Compile a parallel model: turn the tracer's graph of whole tensors into this rank's graph.

The backend gets a graph of one node, which takes plain shards, wraps them, and runs the tracer's
graph under the eager rules. As the backend traces that, it records only operations on shards.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn

from seqweave import _torch, call, markers, patches, scope
from seqweave.context import ContextParallel
from seqweave.nested import find
from seqweave.sharded import aliases, flat, gradients, graph_edges, runs, traced
from seqweave.sharded.averaging import always, by_running_ddp
from seqweave.sharded.deferred import Deferred
from seqweave.sharded.dispatch import state
from seqweave.sharded.flat import Flat
from seqweave.sharded.lazy import Lazy
from seqweave.sharded.sharding import Owners, Ranks
from seqweave.sharded.tensor import Sharded, Wrapper

_NAME = "seqweave ranks "
_named: weakref.WeakValueDictionary[str, Ranks] = weakref.WeakValueDictionary()
_running = threading.local()


def name_for_markers(ranks: Ranks) -> str:
    """What a marker takes in place of the ranks."""
    _named[name := f"{_NAME}{id(ranks)}"] = ranks
    return name


def ranks_named(name: str) -> Ranks:
    """In the graph pass, the graph's own."""
    return _running.ranks[_named[name]] if state.in_pass else _named[name]


def install() -> None:
    if (found := _torch.compiler.call_of_backend()) is None:
        return
    original = getattr(*found)

    def call_user_compiler(self: Any, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        backend = self.compiler_fn
        self.compiler_fn = functools.wraps(backend, updated=())(
            functools.partial(_compile, backend)
        )
        try:
            return original(self, graph, inputs)
        finally:
            self.compiler_fn = backend

    patches.patch(*found, call_user_compiler)
    for name, member in traced.PROTOCOL.items():
        patches.patch(Wrapper, name, member)


def admit_markers() -> None:
    """For each model, since an integration's exist only once it is imported."""
    allowed = _torch.compiler.allowed_in_graph()
    for each in markers.MARKERS if _torch.compiler.call_of_backend() else ():
        if allowed is None or id(each) not in allowed:
            torch.compiler.allow_in_graph(each)
            if allowed is not None:
                patches.on_release(allowed.remove, id(each))


def _compile(backend: Callable[..., Any], graph: fx.GraphModule, inputs: list[Any]) -> Any:
    graphs = [each.graph for each in graph.modules() if isinstance(each, fx.GraphModule)]
    marked = [node for each in graphs for node in each.nodes if node.target in markers.MARKERS]
    scopes = [node for node in marked if node.target is scope.switch_in_graph]
    if len(marked) > len(scopes) or any(isinstance(each, Wrapper) for each in inputs):
        names = find([node.args for node in marked], str)
        return _Partition(graph, inputs, [_named[n] for n in names if n in _named]).compile(backend)
    for node in scopes:
        node.graph.erase_node(node)
        node.graph.owning_module.recompile()
    return backend(graph, inputs)


class _Slot(NamedTuple):
    """Where a wrapper's parts lie among a graph's inputs or outputs."""

    flat: Flat  # with a `_Place` for each tensor and symbolic number
    owners: int | None  # among all those of the graph's inputs and outputs


class _Place(NamedTuple):
    index: int  # type: ignore[assignment]


class _Boundary:
    """How values, wrappers among them, are passed as plain tensors and symbolic numbers."""

    def __init__(
        self,
        values: Sequence[Any],
        known: list[Owners],
        examples: Sequence[Any],
        earlier: _Boundary | None = None,
    ) -> None:
        """`known` gains the owners that are new. `examples` have the numbers as symbols.

        A symbol that was a leaf in an `earlier` trace stays one, even if its value is now fixed.
        """
        self.kept = set(earlier.reads if earlier else ())
        self.leaves: list[Any] = []
        self.reads: list[tuple[int, bool, int, int]] = []  # value, of its owners?, field, position
        self.slots: list[_Slot | _Place] = []
        self.new_owners: list[tuple[Flat, Ranks]] = []
        for index, (value, example) in enumerate(zip(values, examples, strict=True)):
            if not isinstance(value, Wrapper):
                self.slots.append(self._add(value, (index, False, 0, 0)))
                continue
            own, owners = flat.flatten(value), flat.owners_of(value)
            own = self._placed(
                own._replace(numbers=(*example.shape, *example.stride())), index, False
            )
            if owners is not None and owners not in known:
                known.append(owners)
                shared = flat.flatten_owners(owners)
                if isinstance(example, traced.Traced):
                    shared = shared._replace(numbers=example.numbers(len(shared.numbers)))
                self.new_owners.append((self._placed(shared, index, True), owners.ranks))
            self.slots.append(_Slot(own, None if owners is None else known.index(owners)))

    def _add(self, leaf: Any, read: tuple[int, bool, int, int]) -> _Place:
        self.leaves.append(leaf)
        self.reads.append(read)
        return _Place(len(self.leaves) - 1)

    def _placed(self, parts: Flat, index: int, of_owners: bool) -> Flat:
        def place(field: int) -> tuple[Any, ...]:
            return tuple(
                int(each)
                if field == 1
                and runs.is_static(each)
                and (index, of_owners, 1, at) not in self.kept
                else self._add(each, (index, of_owners, field, at))
                for at, each in enumerate(parts[field])
            )

        return Flat(parts.form, place(1), place(2))

    def flatten(self, values: Sequence[Any]) -> list[Any]:
        """The leaves of other values of the same form."""
        leaves = []
        for index, of_owners, field, at in self.reads:
            value = values[index]
            if field == 0:
                leaves.append(value)
            elif of_owners:
                leaves.append(flat.flatten_owners(flat.owners_of(value))[field][at])  # type: ignore[arg-type]
            else:
                leaves.append(flat.flatten(value)[field][at])
        return leaves

    def unflatten(
        self, leaves: Sequence[Any], known: list[Owners], ranks: dict[Ranks, Ranks]
    ) -> list[Any]:
        def filled(parts: Any) -> Flat:
            numbers = [leaves[n.index] if type(n) is _Place else n for n in parts.numbers]
            return Flat(parts.form, tuple(numbers), tuple([leaves[n.index] for n in parts.tensors]))

        known += [flat.unflatten_owners(filled(each), ranks[own]) for each, own in self.new_owners]
        return [
            leaves[slot.index]
            if isinstance(slot, _Place)
            else flat.unflatten(
                filled(slot.flat), None if slot.owners is None else known[slot.owners]
            )
            for slot in self.slots
        ]


class _Counted(BaseException):
    """Ends a trace that has shown the number of outputs. It is no error, to be caught or logged."""


class _Partition:
    """One graph of the tracer's, as a function of this rank's tensors."""

    def __init__(self, graph: fx.GraphModule, inputs: list[Any], named: list[Ranks]) -> None:
        self.graph, self.placeholders = graph, graph.graph.find_nodes(op="placeholder")
        self.examples = [_torch.compiler.fake(node) for node in self.placeholders]
        known: list[Owners] = []
        self.inputs = _Boundary(inputs, known, self.examples)
        self.ranks = list(dict.fromkeys([*named, *[each.ranks for each in known]]))
        owners = [flat.owners_of(each) if isinstance(each, Wrapper) else None for each in inputs]
        self.with_new_owners = [owners.index(each) for each in known]
        self.wrappers = [n for n, each in enumerate(inputs) if isinstance(each, Wrapper)]
        # With one context, the sum of their gradients is made outside the graph, or left to DDP.
        trained = [isinstance(each, nn.Parameter) and each.requires_grad for each in inputs]
        self.parameters = [n for n, each in enumerate(trained) if each and len(self.ranks) == 1]
        self.drawn = [
            n for n, node in enumerate(self.placeholders) if _torch.compiler.is_drawn(node)
        ]
        self.scope = scope.state.scope._replace(
            layer=scope.without_indices(scope.state.scope.layer)
        )
        self.warned: set[str] = set()
        self.counted: _Boundary | None = None  # the outputs of the first trace
        graphs = [each.graph for each in graph.modules() if isinstance(each, fx.GraphModule)]
        self.is_causal = any(_attends_causally(node) for each in graphs for node in each.nodes)
        self.splits_samples = all(each.splits_samples for each in self.ranks)

    def compile(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        leaves, self.inputs.leaves = [*self.inputs.leaves, *self._handles()], []
        for index, (_, of_owners, field, _) in enumerate(self.inputs.reads):
            if of_owners and field == 2:  # or only some traces would see that two are one tensor
                leaves[index] = leaves[index].detach()
        count = self._count_outputs(leaves)

        def on_shards(*leaves: Any) -> tuple[Any, ...]:
            outputs = self._on_shards(leaves)
            # Real sizes may give other shardings than symbols did, so those travel as one.
            return outputs if _torch.compiler.detect_fake_mode() else (outputs,) * count

        return functools.partial(self._run, backend(self._module(on_shards, leaves, count), leaves))

    def _count_outputs(self, leaves: list[Any]) -> int:
        """A graph lists its outputs, but only a trace shows which results are sharded, and how."""

        def count(*leaves: Any) -> NoReturn:
            self._on_shards(leaves)
            raise _Counted

        try:
            _torch.compiler.trace(self._module(count, leaves, 0), leaves)
        except _Counted:
            self.counted = self.outputs
            return len(self.counted.reads)
        raise AssertionError("the trace left out the graph's only node")

    def _module(
        self, function: Callable[..., Any], leaves: list[Any], count: int
    ) -> fx.GraphModule:
        """The graph that calls `function`, and returns its `count` results."""
        graph, nodes = fx.Graph(), []
        for index, leaf in enumerate(leaves):
            is_own = index < len(self.inputs.reads) and self.inputs.reads[index][2] == 0
            original = self.placeholders[self.inputs.reads[index][0]] if is_own else None
            nodes.append(graph.placeholder(f"input_{index}"))
            example = leaf if original is None else _torch.compiler.fake(original)
            _torch.compiler.describe_input(nodes[-1], example, original)
        results = graph.call_function(_torch.compiler.never_compiled(function), tuple(nodes))
        graph.output(tuple(graph.call_function(getitem, (results, n)) for n in range(count)))
        module = fx.GraphModule(nn.Module(), graph)
        _torch.compiler.inherit_sources(module, self.graph)
        return module

    def _handles(self) -> list[Tensor]:
        return [each.cp._handle for each in self.ranks]

    def _on_shards(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """The backend calls this to trace it, or if it is "eager" at every run."""
        handles = leaves[len(leaves) - len(self.ranks) :]
        own = {
            each: Ranks(ContextParallel._stand_in(handle, each.cp), in_graph=True)
            for each, handle in zip(self.ranks, handles, strict=True)
        }
        with self._passing(own):
            known: list[Owners] = []
            values = self.inputs.unflatten(leaves, known, own)
            for each in values:
                _tie_sizes(each)
            edges = graph_edges.Edges(values)
            averaged = {id(values[n]): always for n in self.parameters}
            inner = call.Call(self._warn, averaged, True, held=[], is_causal=self.is_causal)
            with call.entered(inner._replace(splits_samples=self.splits_samples)):
                results = [_built(each) for each in self.graph(*values)]
                self.effects = edges.effects(results)
            self.outputs = _Boundary(results, known, results, self.counted)
            self.real = {new: old for old, new in own.items()}
            leaves, self.outputs.leaves = self.outputs.leaves, []
            return tuple(leaves)

    @contextlib.contextmanager
    def _passing(self, ranks: dict[Ranks, Ranks]) -> Iterator[None]:
        outer, _running.ranks = getattr(_running, "ranks", {}), ranks
        try:
            with state.passing(), _torch.compiler.as_compiling(), scope.entered(self.scope):
                yield
        finally:
            _running.ranks = outer

    def _warn(self, gathering: call.Gathering) -> None:
        layer = scope.state.scope.layer
        text = gathering.warning(f"compiled {layer or 'code'}", "its module")
        if (layer or gathering.declaration) and text not in self.warned:
            self.warned.add(text)
            warnings.warn(text, stacklevel=1)

    def _run(self, compiled: Callable[..., Any], *given: Any) -> list[Any]:
        values = list(given)
        if self.is_causal:
            call.note_causal()
        for index in self.wrappers if aliases.links else ():
            aliases.pull(values[index].like())
        for index in self.drawn if self.ranks else ():
            values[index] = self.ranks[0].cp._all_gather(values[index])[0]
        if self.parameters and torch.is_grad_enabled():
            cp, around = self.ranks[0].cp, call.current.cell.value
            with call.entered(around._replace(averaged=around.averaged or by_running_ddp(cp))):
                reduced = gradients.together(
                    gradients.mean, [values[n] for n in self.parameters], cp
                )
            for index, each in zip(self.parameters, reduced, strict=True):
                values[index] = each
        leaves = compiled(*self.inputs.flatten(values), *self._handles())
        if leaves and type(leaves[0]) is tuple:
            leaves = leaves[0]
        known: list[Any] = [flat.owners_of(values[n]) for n in self.with_new_owners]
        return self.effects.apply(given, self.outputs.unflatten(leaves, known, self.real))


def _attends_causally(node: fx.Node) -> bool:
    if node.target is _torch.kernels.BUILTIN_SDPA:
        return (node.args[5] if len(node.args) > 5 else node.kwargs.get("is_causal")) is True
    return "seqweave" in str(node.target) and any("causal" in n for n in find(node.args, str))


def _tie_sizes(value: Any) -> None:
    """The tracer has a symbol of its own for each of these sizes."""
    if isinstance(value, Sharded):
        dim = value.sharding.dim
        _torch.dispatch.check(value.sharding.length == value.shape[dim])
        for axis, size in enumerate(value.local.shape):
            _torch.dispatch.check(
                size == (value.sharding.owned if axis == dim else value.shape[axis])
            )


def _built(value: Any) -> Any:
    if isinstance(value, Deferred) and value.origin.is_head and value.is_pending:
        return value
    origin = value.origin if isinstance(value, Deferred) and value.origin.is_head else None
    while isinstance(value, (Lazy, aliases.Gathered, Deferred)):
        value = value.unwrapped()
    if origin and isinstance(value, Sharded) and value.sharding.dim < value.ndim - 1:
        return Deferred.of(value, origin)  # so that it still leaves the model sharded
    if isinstance(value, Tensor):
        aliases.pull(value)
    return value
