"""Private names of the compiler. Importing this does not import it, which takes seconds."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx

from seqweave._torch.names import place, private

_Function = TypeVar("_Function")

FunctionalTensorMode = private("torch._subclasses.functional_tensor:FunctionalTensorMode")
detect_fake_mode = private("torch._guards:detect_fake_mode")
mark_static_address = private("torch._dynamo:mark_static_address", lambda tensor: None)  # a hint
_thread = private("torch._guards:_TLS", None)
_actions = private("torch:_C._dynamo.eval_frame._FrameAction")
_strategy = private("torch:_C._dynamo.eval_frame._FrameExecStrategy")
_set_strategy = private("torch:_C._dynamo.eval_frame.set_code_exec_strategy")


def assume_constant_result(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unchecked_side_effect(effect: Callable[..., Any], *arguments: Any) -> None:
    """While tracing, run a side effect that a compiled checkpoint would refuse."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(effect, *arguments)


def never_compiled(function: _Function, callees: bool = True) -> _Function:
    """Run eagerly when called from eager code, even under `torch.compile`; it can still be inlined.

    Unlike `torch.compiler.disable`, it costs nothing per call and breaks no graph. Without
    `callees`, the functions that it calls are compiled as usual.
    """
    if _actions and _strategy and _set_strategy:
        strategy = _strategy(_actions.SKIP, _actions.SKIP if callees else _actions.DEFAULT)
        _set_strategy(function.__code__, strategy)  # type: ignore[attr-defined]
    return function


def is_inspecting() -> bool:
    """Whether the compiler is at work on this thread."""
    return getattr(_thread, "compile_context", None) is not None


def is_finding_shapes() -> bool:
    """Whether the tracer is running a node on fake tensors."""
    return is_inspecting() and private("torch._dynamo.utils:get_current_node")() is not None


def break_graph(reason: str) -> NoReturn:
    """From a node that the tracer is running."""
    raise private("torch._dynamo.exc:unimplemented")(
        gb_type="seqweave", context="", explanation=reason, hints=[], skip_frame=False
    )


def allowed_in_graph() -> Any:
    """The ids of the functions that `allow_in_graph` has been given."""
    return private("torch._dynamo.trace_rules:_allowed_callable_ids", None)


def fake(node: fx.Node) -> Any:
    """The fake tensor, or other value, that stands for a traced node's result."""
    return node.meta["example_value"]


def call_of_backend() -> tuple[Any, str] | None:
    """The place of the method that hands each traced graph to its object's `compiler_fn`."""
    return place("torch._dynamo.output_graph:OutputGraph.call_user_compiler")


def describe_input(node: fx.Node, example: Any, original: fx.Node | None) -> None:
    """Give a new graph's input what the tracer notes of its own, such as a fixed address."""
    node.meta.update({} if original is None else original.meta, example_value=example)
    node._dynamo_source = getattr(original, "_dynamo_source", None)


def is_drawn(node: fx.Node) -> bool:
    """Whether an input comes from Python's generator, which is called before the graph begins."""
    source = getattr(node, "_dynamo_source", None)
    return isinstance(source, private("torch._dynamo.source:RandomValueSource"))


def inherit_sources(new: fx.GraphModule, old: fx.GraphModule) -> None:
    new.meta.update(old.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(old, name):
            setattr(new, name, getattr(old, name))


def trace(module: fx.GraphModule, inputs: list[Any]) -> None:
    """Run a graph on fake tensors, just as a backend that is built on AOTAutograd does."""
    private("torch._dynamo:lookup_backend")("aot_eager")(module, inputs)


def as_compiling() -> contextlib.AbstractContextManager[Any]:
    """Make `is_compiling()` true, as it is not when the "eager" backend runs a graph."""
    return private("torch.compiler:_compile_session_context", _with_compiling_flag)()


@contextlib.contextmanager
def _with_compiling_flag() -> Iterator[None]:
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def is_traced_function(cls: type) -> bool:
    """Whether it is the `autograd.Function` by which a graph runs one that the tracer has read."""
    return cls.__module__ == "torch._functorch.autograd_function"


def keep_out_of_cuda_graphs(name: str) -> None:
    """Make Inductor end a CUDA graph before this op. The setting is per thread in torch 2.13, and
    backward is compiled on autograd's, so the default changes too.
    """
    config: Any = importlib.import_module("torch._inductor.config")
    default = config._config["custom_should_partition_ops"].default
    default += [name] * (name not in default)
    if name not in config.custom_should_partition_ops:
        config.custom_should_partition_ops = [*config.custom_should_partition_ops, name]


def keep_order_in_inductor(op: Any) -> None:
    """Up to torch 2.13 at least, Inductor files the order of effects where its scheduler does not
    look, and so moves them to save memory: on each rank in another way.
    """
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph = lowering.V.graph
        start = len(graph.operations)
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        for each in graph.operations[start:]:
            if getattr(each, "op_overload", None) is op:
                earlier = [buffer.get_name() for buffer in graph.effectful_ops.values()]
                graph.additional_buffer_deps[each.get_operation_name()].update(earlier)
        return result

    lowering.lowerings[op] = lower


def tags_checkpoints_beforehand() -> bool:
    """Whether a compiled checkpoint marks its nodes with no policy to ask, as before torch 2.13."""
    return bool(private("torch._higher_order_ops.wrap:TagActivationCheckpoint.tag_nodes"))


@functools.cache
def donate_only_tensors() -> None:
    """Before torch 2.13, the search for buffers that backward may reuse trips on a saved size."""
    stage: Any = importlib.import_module("torch._functorch._aot_autograd.graph_compile")
    search = stage.collect_fw_donated_buffer_idxs

    def among_tensors(*lists: Any) -> list[int]:
        return search(*lists[:-1], [x if isinstance(x, Tensor) else None for x in lists[-1]])

    stage.collect_fw_donated_buffer_idxs = among_tensors


def recompile_limit(limit: int) -> contextlib.AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)


def guard_identity(value: object) -> None:
    """While tracing, tie the graph to this very object, and not just to its code."""
    from torch._dynamo.comptime import comptime

    comptime(_guard_identity_of_local)


def _guard_identity_of_local(tracer: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    variable = tracer.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))


_callback = private("torch:_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)
_set_callback = private("torch:_C._dynamo.eval_frame.set_eval_frame", lambda _: None)


@functools.partial(never_compiled, callees=False)
def is_watching() -> bool:
    """Whether this code runs under `torch.compile`, which will trace the next function it meets."""
    return bool(_callback())


@never_compiled
def has_compiled_part(model: Any) -> bool:
    return any(each._compiled_call_impl or hasattr(each, "_orig_mod") for each in model.modules())


@functools.partial(never_compiled, callees=False)
def eagerly(function: Callable[..., Any], inner: Callable[..., Any], *args: Any) -> Any:
    """Call `function(inner, *args)` past the compiler, which still meets what `inner` calls."""
    callback = _set_callback(None)

    def resumed(*args: Any, **kwargs: Any) -> Any:
        _set_callback(callback)
        try:
            return inner(*args, **kwargs)
        finally:
            _set_callback(None)

    try:
        return function(resumed, *args)
    finally:
        _set_callback(callback)
