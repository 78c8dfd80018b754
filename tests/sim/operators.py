"""Give aten's CUDA operators the values of their CPU kernels, and report those that would wait."""

import contextlib
import re
import warnings
from functools import partial

import torch

from tests.sim import events
from tests.sim.memory import HOST, as_a_kernel, device_copy, each_tensor, host_view

# These need no launch, or are attention.py's.
_REAL = re.compile(
    r"empty|resize_|set_|is_set_to|record_stream|is_pinned|_pin_memory|_resize_output"
    r"|_efficientzero|_fused_sdp|.*attention|_nested|_sparse"
)
# They have no CUDA kernel of their own, but reach the device past the dispatcher or through cuDNN.
_ALSO_SIMULATED = "copy_", "convolution", "convolution_backward"
_NORM_BACKWARD = torch.ops.aten._fused_rms_norm_backward.default
# What the CPU's kernels lack: one operator, and histograms of integers.
_CUDA_ONLY = {
    _NORM_BACKWARD: lambda *args: torch._decomp.decomposition_table[_NORM_BACKWARD](*args),
    torch.ops.aten.histc.default: lambda x, *args: x.double().histc(*args).to(x.dtype),
}
# The host needs their result, or its size.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_"}
_WRONG_DEVICE = re.compile("same device|on cpu|be on the")
_library = torch.library.Library("aten", "IMPL")


def install(_):
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overload_name = full_name.partition("::")
        name, _, overload = overload_name.partition(".")
        if namespace != "aten" or _REAL.match(name):
            continue
        on_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if on_cuda or overload_name in _ALSO_SIMULATED:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view:
                replace_kernel(op, _copy if name == "copy_" else _compute)


def replace_kernel(op, simulated):
    """`simulated` gets the operator, a call of its real kernel, and its arguments by name."""
    real = torch.library.get_kernel(op, "CUDA")

    def kernel(keys, *args, **kwargs):
        names = (each.name for each in op._schema.arguments)
        named = dict(zip(names, args, strict=False)) | kwargs
        with as_a_kernel():
            return simulated(op, partial(real.call_boxed, keys, *args, **kwargs), named)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        _library.impl(op, kernel, "CUDA", with_keyset=True)


def _copy(op, real, named):
    target, source = named["self"], named["src"]
    if isinstance(source, torch.Tensor) and target.is_cuda != source.is_cuda and target.numel():
        pinned = (source if target.is_cuda else target).is_pinned()
        if target.is_cuda:
            events.note(events.PINNED_COPY if pinned else events.PAGEABLE_COPY, "copy_")
        if not named.get("non_blocking") or not (pinned or target.is_cuda):
            events.wait("copy to the device" if target.is_cuda else "copy to the host")
    host_view(target).copy_(host_view(source))
    return target


def _compute(op, real, named):
    name, tensors = op._schema.name.removeprefix("aten::"), []
    each_tensor(tensors.append, list(named.values()))
    device = next((each.device for each in tensors if each.is_cuda), named.get("device"))
    _check_devices(name, real, named, tensors)
    if name in _WAITING or (name == "repeat_interleave" and named.get("output_size") is None):
        events.wait(name)

    on_host = {each.name: _on_host(each, named, tensors) for each in _given(op, named)}
    kernel = _CUDA_ONLY.get(op, op)
    positional = [on_host[each.name] for each in _given(op, named) if not each.kwarg_only]
    keywords = {each.name: on_host[each.name] for each in _given(op, named) if each.kwarg_only}
    random = torch.Tag.nondeterministic_seeded in op.tags
    with _drawing(device, named.get("generator")) if random else contextlib.nullcontext():
        results = kernel(*positional, **keywords)

    written = {}
    for argument in _given(op, named):
        if argument.alias_info and argument.alias_info.is_write:
            written |= _write_back(named[argument.name], on_host[argument.name])
    if name.startswith("_foreach"):  # their kernels count the writes, and not the dispatcher
        torch.autograd.graph.increment_version(written.values())
    return each_tensor(
        lambda each: written[id(each)] if id(each) in written else device_copy(each, device),
        results,
    )


def _given(op, named):
    return [each for each in op._schema.arguments if each.name in named]


def _check_devices(name, real, named, tensors):
    """Tensors from several devices are refused or taken as the real kernel would."""
    if name in _INDEXING and named["self"].is_cuda:
        indices = [each for each in named["indices"] if each is not None]
        for index in indices:
            if not index.is_cuda:
                events.note(events.PAGEABLE_COPY, "indices on the host")
                events.wait("indices on the host")
            elif index.dtype == torch.bool:
                events.wait("bool indices")
        tensors = [each for each in tensors if each.is_cuda]
    if len({each.device for each in tensors if each.is_cuda or each.dim()}) > 1:
        try:
            with events.unrecorded():
                real()
        except RuntimeError as error:
            if _WRONG_DEVICE.search(str(error)):
                raise


def _on_host(argument, named, tensors):
    value = named[argument.name]
    if isinstance(value, torch.device):
        return HOST
    if isinstance(value, torch.Generator):
        return None  # see `_drawing`
    if isinstance(value, (int, float, complex)) and isinstance(argument.type, torch.TensorType):
        return _wrapped_number(value, tensors)
    return each_tensor(host_view, value)


def _wrapped_number(number, tensors):
    """The dispatcher unwraps the 2 of `x * 2` for Python. It must not widen the result."""
    dtype = torch.result_type(tensors[0], number)
    if dtype in (torch.float16, torch.bfloat16) and tensors[0].dtype == dtype and tensors[0].dim():
        dtype = torch.float32  # kernels compute with it unrounded
    return torch.scalar_tensor(number, dtype=dtype, device=HOST)


@contextlib.contextmanager
def _drawing(device, generator):
    """Seed the CPU's generator from the device's, and advance only that one."""
    if generator is None:
        index = torch.cuda.current_device() if device.index is None else device.index
        generator = torch.cuda.default_generators[index]
    elif generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    state, offset = torch.get_rng_state(), generator.get_offset()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**63)
    generator.set_offset(offset + 4)
    try:
        yield
    finally:
        torch.set_rng_state(state)


def _write_back(given, views):
    """Each written tensor by the id of its view. One that the kernel resized gets new memory."""
    if not isinstance(given, (list, tuple)):
        given, views = [given], [views]
    for tensor, view in zip(given, views, strict=True):
        if tensor is not None and tensor.shape != view.shape:
            host_view(tensor.resize_(view.shape)).copy_(view)
    return {id(view): tensor for tensor, view in zip(given, views, strict=True)}
