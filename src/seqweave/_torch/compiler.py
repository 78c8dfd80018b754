"""Private names of the compiler. Importing this does not import it, which takes seconds."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from seqweave._torch.dispatch import DisableTorchFunctionSubclass, tree_leaves

_Function = TypeVar("_Function")

FunctionalTensorMode = torch._subclasses.functional_tensor.FunctionalTensorMode

detect_fake_mode = torch._guards.detect_fake_mode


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
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)  # type: ignore[attr-defined]
    return function


# Its `compile_context`, if it has one, is set while the compiler works on this thread.
compiler_state = torch._guards._TLS


@assume_constant_result
def set_traced_dispatch(enabled: bool) -> bool:
    """The tracer's form of `EnableTorchFunction`. Returns the earlier setting."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    state = tracer.symbolic_torch_function_state
    earlier = state.torch_function_subclass_enabled
    state.torch_function_subclass_enabled = state.torch_function_mode_enabled = enabled
    return earlier


def on_nodes(callback: Callable[..., Any], *tensors: Tensor) -> Any:
    """While tracing, call it now on the graph's nodes for these tensors, to give a constant."""
    torch._dynamo.comptime.comptime(_call_on_nodes)
    return _last_result()


_results: list[Any] = []


def _call_on_nodes(context: Any) -> None:
    callback = context.get_local("callback").as_python_constant()
    _results.append(callback(*(each.node for each in context.get_local("tensors").as_proxy())))


@assume_constant_result
def _last_result() -> Any:
    return _results.pop()


def fake(node: Any) -> Any:
    """The fake tensor, or other value, that stands for a traced node's result."""
    return node.meta.get("example_value")


def storages(node: Any) -> set[Any]:
    return {x.untyped_storage() for x in tree_leaves(fake(node)) if isinstance(x, Tensor)}


def traced_output() -> Any:
    """The `OutputGraph` that is being traced."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


# `is_dynamo_compiling` for code that runs at every operation: a built-in that gives False with no
# Python frame. `trace_subclass` tells the tracer to read it as True.
is_traced = "seqweave".isdigit


def trace_subclass(subclass: type) -> None:
    """Make the tracer hand `subclass` every operation that eager mode does, and admit it."""
    from torch._dynamo.variables import TorchInGraphFunctionVariable, torch_function
    from torch._functorch._aot_autograd import runtime_wrappers

    # The tracer's own list leaves out random, private and deprecated functions.
    homes = torch._C._VariableFunctions, torch._C._nn, torch.nn.functional
    members = (getattr(home, name) for home in homes for name in dir(home) if "_is_" not in name)
    operations = {each for each in members if "torch_function" not in repr(each) and callable(each)}
    listed = TorchInGraphFunctionVariable.torch_function_override_enabled

    def dispatches(self: Any, tracer: Any, args: Any, kwargs: Any) -> bool:
        if listed(self, tracer, args, kwargs):
            return True
        enabled = tracer.symbolic_torch_function_state.torch_function_subclass_enabled
        given = torch_function._get_all_args(args, kwargs) if self.value in operations else ()
        return enabled and any(getattr(each, "class_type", None) is subclass for each in given)

    TorchInGraphFunctionVariable.torch_function_override_enabled = dispatches  # type: ignore[method-assign, assignment]
    torch.compiler.substitute_in_graph(is_traced, skip_signature_check=True)(lambda: True)
    for name in ("call_size", "call_stride", "call_storage_offset"):
        setattr(torch._dynamo.utils, name, _of_data(getattr(torch._dynamo.utils, name), subclass))
    handled = getattr(runtime_wrappers, "HANDLED_TYPES", ())  # by a graph's first run
    runtime_wrappers.HANDLED_TYPES = (*handled, subclass)  # type: ignore[assignment]
    _trace_subclasses_in_tuples()
    _trace_subclasses_through_writes()
    if torch.__version__ < "2.13":
        _run_graphs_on_data(subclass)
        _trace_hasattr_of(subclass)


def _trace_hasattr_of(subclass: type) -> None:
    """`handle_torch_function` asks it of `type(x)`, for which the tracer has no source."""
    from torch._dynamo.variables import ConstantVariable, UserDefinedClassVariable

    original = UserDefinedClassVariable.call_obj_hasattr

    def call_obj_hasattr(self: Any, tracer: Any, name: str) -> Any:
        if self.value is subclass:
            return ConstantVariable.create(hasattr(subclass, name))
        return original(self, tracer, name)

    UserDefinedClassVariable.call_obj_hasattr = call_obj_hasattr  # type: ignore[method-assign, assignment]


def _run_graphs_on_data(subclass: type) -> None:
    """A graph has the subclass's dispatch inlined, and must not meet it again when it runs."""
    from torch._dynamo.output_graph import OutputGraph

    compile_graph = OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, module: Any, inputs: list[Tensor]) -> Any:
        graph = compile_graph(self, module, inputs)

        def run(*args: Any) -> Any:
            with DisableTorchFunctionSubclass():
                return graph(*args)

        return run if subclass in map(type, inputs) else graph

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign, assignment]


@functools.cache
def _trace_subclasses_through_writes() -> None:
    """After `x *= y` the tracer reads `x` anew from its fake tensor, which has no subclass."""
    from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable as Variable

    def synchronize_attributes(self: Any, *args: Any, **kwargs: Any) -> None:
        subclass = self.class_type
        super(Variable, self).synchronize_attributes(*args, **kwargs)
        self.class_type = subclass

    Variable.synchronize_attributes = synchronize_attributes  # type: ignore[method-assign]


def _of_data(ask: Callable[..., int], subclass: type) -> Callable[..., int]:
    """A graph reads its inputs' symbolic sizes through `ask`, and needs those of their data."""

    @never_compiled
    def call(tensor: Tensor, *arguments: int) -> int:
        with (
            DisableTorchFunctionSubclass() if type(tensor) is subclass else contextlib.nullcontext()
        ):
            return ask(tensor, *arguments)

    return call


def _trace_subclasses_in_tuples() -> None:
    """The tracer looks for subclasses in lists alone, so it would run `cat((x, y))` on shards."""
    from torch._dynamo.variables import TupleVariable, torch_function

    flatten = torch_function._flatten_vts

    def through_tuples(values: Any) -> list[Any]:
        found: list[Any] = []
        for each in flatten(values):
            nested = each.is_realized() and isinstance(each, TupleVariable)
            found += through_tuples(each.items) if nested else [each]  # type: ignore[attr-defined]
        return found

    torch_function._flatten_vts = through_tuples  # type: ignore[assignment]


def keep_out_of_cuda_graphs(name: str) -> None:
    """Make Inductor end a CUDA graph before this op. The setting is per thread in torch 2.13, and
    backward is compiled on autograd's, so the default changes too.
    """
    config: Any = importlib.import_module("torch._inductor.config")
    default = config._config["custom_should_partition_ops"].default
    default += [name] * (name not in default)
    if name not in config.custom_should_partition_ops:
        config.custom_should_partition_ops = [*config.custom_should_partition_ops, name]


@functools.cache
def donate_only_tensors() -> None:
    """Before torch 2.13, the search for buffers that backward may reuse trips on a saved size."""
    stage: Any = importlib.import_module("torch._functorch._aot_autograd.graph_compile")
    search = stage.collect_fw_donated_buffer_idxs

    def among_tensors(*lists: Any) -> list[int]:
        return search(*lists[:-1], [x if isinstance(x, Tensor) else None for x in lists[-1]])

    stage.collect_fw_donated_buffer_idxs = among_tensors


def checkpoint_op() -> Any:
    """The op by which the tracer runs an activation checkpoint."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint


def trace_apply_with(subclass: type, handler: Any, describe: Callable[[type], str | None]) -> None:
    """Trace `handler(cls, describe(cls), ...)` for each `Function.apply` of a `subclass`."""
    from torch._dynamo import variables

    original = variables.AutogradFunctionVariable.call_apply

    def call_apply(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        given = [getattr(each.realize(), "class_type", None) for each in (*args, *kwargs.values())]
        if subclass not in given:
            return original(self, tracer, args, kwargs)
        first = self, variables.ConstantVariable.create(describe(self.fn_cls))
        return variables.UserFunctionVariable(handler).call_function(
            tracer, [*first, *args], kwargs
        )

    variables.AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign, assignment]


def recompile_limit(limit: int) -> contextlib.AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)


def guard_identity(value: object) -> None:
    """While tracing, tie the graph to this very object, and not just to its code."""
    if torch.__version__ >= "2.13":
        id(value)  # which installs that guard
    else:
        from torch._dynamo.comptime import comptime

        comptime(_guard_identity_of_local)


def _guard_identity_of_local(tracer: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    variable = tracer.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
