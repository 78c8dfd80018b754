"""Refuse a graph in which a gathered view and its source would disagree.

Eager mode carries writes between the two (see `guards`). A graph cannot, since the tracer does not
know whether a view is still in use. Once the graph is complete, that can be read from it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from seqweave import _torch


class _Pairs:
    """Fake tensors that one process would keep in one storage."""

    def __init__(self, output: Any) -> None:
        self.output = output
        self.unwritten: list[tuple[Tensor, int, Tensor]] = []  # one, its version, and its twin
        self.stale: list[tuple[Tensor, set[fx.Node]]] = []  # with the nodes from before that
        output.add_graph_finalizer(self.check)

    def note_writes(self) -> None:
        pairs, self.unwritten = self.unwritten, []
        for tensor, version, twin in pairs:
            if _torch.dispatch.version(tensor) == version:
                self.unwritten.append((tensor, version, twin))
            else:
                nodes = {node for tracer in self.output.tracers for node in tracer.graph.nodes}
                self.stale.append((twin, nodes))

    def check(self, module: fx.GraphModule) -> None:
        self.note_writes()
        graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
        # The caller may go on to read the inputs and the outputs.
        ends = [node for node in module.graph.nodes if node.op == "placeholder"]
        ends += module.graph.output_node().all_input_nodes
        for tensor, earlier in self.stale:
            later = [node for graph in graphs for node in graph.nodes if node not in earlier]
            read = [*ends, *(each for node in later for each in node.all_input_nodes)]
            if any(tensor.untyped_storage() in _torch.compiler.storages(node) for node in read):
                raise ValueError(
                    "a view of a sharded tensor had to be gathered, so it is a copy, and compiled "
                    "code changes one of the two in place and then reads the other; clone() the "
                    "view, or assign to the tensor itself"
                )


def watch(shard: Tensor, rows: Tensor) -> None:
    """`rows` are a copy made from `shard`, and the model may hold views of them."""
    _torch.compiler.on_nodes(_watch, shard, rows)


def _watch(*nodes: fx.Node) -> None:
    shard, rows = map(_torch.compiler.fake, nodes)
    output = _torch.compiler.traced_output()
    if not hasattr(output, "seqweave_pairs"):
        output.seqweave_pairs = _Pairs(output)
    if shard.untyped_storage() is not rows.untyped_storage():
        for one, twin in (shard, rows), (rows, shard):
            output.seqweave_pairs.unwritten.append((one, _torch.dispatch.version(one), twin))


@_torch.compiler.assume_constant_result
def note_writes() -> None:
    """Called before and after each operation on shards."""
    if pairs := getattr(_torch.compiler.traced_output(), "seqweave_pairs", None):
        pairs.note_writes()
