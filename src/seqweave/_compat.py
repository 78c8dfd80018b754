"""Every private name of torch that seqweave uses.

Each is in torch 2.11 to 2.14, unless its comment says otherwise. Importing this module does not
import the compiler, which takes seconds: the functions that need it reach it when they are called.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.overrides import _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves

__all__ = ["FunctionalTensorMode", "tree_leaves"]

_Function = TypeVar("_Function")

# Tensors and dispatch

HigherOrderOperator = torch._ops.HigherOrderOperator
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
DisableTorchFunction = torch._C.DisableTorchFunction
EnableTorchFunction = torch._C._EnableTorchFunction
subclass_dispatch_enabled = torch._C._is_torch_function_enabled
OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
any_autocast_enabled = torch._C._is_any_autocast_enabled
# True in a dispatch mode's handler, which works below autograd, on tensors' real data.
in_dispatch_mode_handler = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch.DispatchKey.PythonTLSSnapshot
)
function_modes = _get_current_function_mode_stack
assert_async = torch._assert_async
check = torch._check


def version(tensor: Tensor) -> int:
    """Counts the changes in place to a tensor and its views. Inference tensors have no count."""
    return tensor._version


MODULE_CALL = "_call_impl"  # the method of `nn.Module` that runs the hooks and `forward`
MODULE_PARAMETERS = "_parameters"  # the dict of a module's own
TENSOR_HISTORY = "_base _version"
# The children through which torch.compile, checkpoint_wrapper and FSDP hold what they wrap.
WRAPPED_CHILDREN = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
FSDP_PART_FLAGS = "_is_flat_param", "_fsdp_flattened"  # on a parameter that holds one rank's part


def child(module: Any, name: str) -> Any:
    return module._modules.get(name)


def module_hooks(module: Any) -> tuple[Any, Any, Any, Any]:
    """The pre-hooks, those of them with keywords, the hooks, and those that always run."""
    return (
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_always_called,
    )


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (each.name for each in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def has_views(tensor: Tensor) -> bool:
    """Whether another tensor shares its storage. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def set_mha_fast_path(enabled: bool) -> None:
    """`torch.backends.mha.set_fastpath_enabled`, which cannot be traced."""
    torch.backends.mha._is_fastpath_enabled = enabled


# Kernels


def cpu_flash_attention(*tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return torch._scaled_dot_product_flash_attention_for_cpu(*tensors, **options)


_aten = torch.ops.aten
cpu_flash_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cuda_flash_attention = _aten._flash_attention_forward.default
cuda_flash_attention_backward = _aten._flash_attention_backward.default
sdpa_flash = _aten._scaled_dot_product_flash_attention.default
sdpa_flash_backward = _aten._scaled_dot_product_flash_attention_backward.default
sdpa_efficient = _aten._scaled_dot_product_efficient_attention.default
sdpa_efficient_backward = _aten._scaled_dot_product_efficient_attention_backward.default
sdpa_cudnn = _aten._scaled_dot_product_cudnn_attention.default
sdpa_cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward.default

# torch's own, whatever has been assigned to `torch.nn.functional.scaled_dot_product_attention`.
BUILTIN_SDPA = torch._C._nn.scaled_dot_product_attention

# The functions of torch.nn.attention.flex_attention that walk a BlockMask's lists under vmap.
FLEX_LIST_FUNCTIONS = "_transpose_ordered", "_ordered_to_dense"
FLEX_FIRST_CHECK = "_validate_sdpa_input"  # the first function that flex_attention calls

# Autograd and torch.func

functorch_transforms_active = torch._C._are_functorch_transforms_active
current_functorch_transform = retrieve_current_functorch_interpreter
unwrap_for_grad = torch._C._functorch._unwrap_for_grad
forward_grad_enabled = torch._C._is_fwd_grad_enabled

# Where each transform of `torch.func` takes its function, then its tensors. The others use these.
FUNC_TRANSFORMS = {
    "vmap": (torch._functorch.apis, "vmap_impl"),
    "grad": (torch._functorch.eager_transforms, "grad_and_value_impl"),
    "vjp": (torch._functorch.eager_transforms, "_vjp_with_argnums"),
    "jvp": (torch._functorch.eager_transforms, "_jvp_with_argnums"),
}

# `Function.apply` ends in this class's `apply`, even where a caller has kept the bound method,
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
APPLY_IS_BUILT_IN = torch.__version__ >= "2.14"  # until it became that method's C++ itself


def change_checkpoints(change: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """A non-reentrant checkpoint will replay the body, and save the arguments, that this gives."""
    names = vars(torch.utils.checkpoint)
    name = "_checkpoint_without_reentrant_generator" + "_impl" * (torch.__version__ >= "2.14")
    start = names[name]

    def from_tuple(body: Any, args: Any, *rest: Any, **options: Any) -> Any:
        body, args = change(body, args)
        return start(body, tuple(args), *rest, **options)

    def from_arguments(body: Any, *args: Any, **kwargs: Any) -> Any:
        body, args = change(body, args)
        return start(body, *args, **kwargs)

    names[name] = from_tuple if name.endswith("_impl") else from_arguments


def forward_ad_level() -> int:
    return torch.autograd.forward_ad._current_level


def selective_checkpoint_mode() -> type | None:
    """The mode under which a selective checkpoint first runs."""
    return getattr(torch.utils.checkpoint, "_CachingTorchDispatchMode", None)


def checkpoint_determinism_checks() -> dict[str, Any]:
    """By name, what a non-reentrant checkpoint notes of each saved tensor."""
    return torch.utils.checkpoint._allowed_determinism_checks_to_fns


@contextlib.contextmanager
def vmap_allowed() -> Any:
    """Under a dispatch mode, such as a FLOP counter, an op's kernel starts with vmap turned off."""
    with contextlib.ExitStack() as guards:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = getattr(torch.DispatchKey, f"FuncTorch{name}")
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does a checkpoint's replay."""
    return torch._C._current_graph_task_id() != -1


def saved_tensors_pack_hook() -> Callable[..., Any] | None:
    """The pack hook of the innermost `saved_tensors_hooks`."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    return pack


# Process groups


def all_gather_into(group: Any, output: Tensor, tensor: Tensor) -> Any:
    """Start `all_gather_into_tensor` on a group or backend that torch has not registered."""
    return group._allgather_base(output, tensor)


def batch_p2p(
    group: Any, device: torch.device, operations: list[tuple[Callable[..., Any], Tensor, int]]
) -> list[Any]:
    """`batch_isend_irecv` of `(group.send or group.recv, tensor, rank)`, for such a group."""
    coalesces = group._get_backend(device).supports_coalescing
    if coalesces:
        group._start_coalescing(device)
    works = [start([tensor], rank, 0) for start, tensor, rank in operations]
    return [group._end_coalescing(device)] if coalesces else works


def new_nccl_group(store: Any, rank: int, size: int, device: torch.device, like: Any) -> Any:
    """A group with a communicator of its own, and the timeout of `like`.

    `new_group` would need the ranks outside the group to take part.
    """
    dist: Any = torch.distributed
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = like._get_backend(device).options._timeout
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(device, kind, dist.ProcessGroupNCCL(store, rank, size, options))
    return group


def register_fake_backend() -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")


def flattened_mesh(mesh: Any) -> Any:
    return mesh._flatten()


def profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


# The compiler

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
