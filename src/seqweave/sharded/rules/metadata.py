"""Answers to questions about a tensor, for which no rank needs another."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from seqweave import _torch
from seqweave.sharded.aliases import Gathered
from seqweave.sharded.redistribute import name_of
from seqweave.sharded.rulebook import Function, decomposition, question
from seqweave.sharded.tensor import Sharded, Wrapper


@question("shape size dim ndim ndimension __len__ nelement numel stride is_contiguous nbytes")
@question(f"__hash__ {_torch.dispatch.TENSOR_FORM}")
def of_wrapper(function: Function, tensor: Wrapper, *args: Any, **kwargs: Any) -> Any:
    is_own = function is Tensor.__hash__ or _torch.compiler.is_inspecting()
    if type(tensor) is Gathered and not is_own:
        return function(tensor.value, *args, **kwargs)  # whose shape may have changed in place
    with _torch.dispatch.DisableTorchFunctionSubclass():
        return function(tensor, *args, **kwargs)


@question("device dtype element_size itemsize get_device layout is_complex is_floating_point")
@question("is_cpu is_cuda is_xpu is_mps is_meta is_nested is_sparse is_quantized is_mkldnn")
@question("is_inference is_conj is_neg is_signed is_pinned")
@question("grad_fn is_leaf output_nr requires_grad retains_grad", _torch.dispatch.TENSOR_HISTORY)
def of_data(function: Function, tensor: Wrapper) -> Any:
    return function(tensor.like())


@question("storage_offset")
def storage_offset(function: Function, tensor: Wrapper) -> Any:
    if _torch.compiler.is_inspecting():
        return 0
    return tensor.spec.offset if isinstance(tensor, Sharded) else tensor.like().storage_offset()


@decomposition("new_empty new_full new_ones new_tensor new_zeros", priority=-1)
def new_whole(function: Function, like: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(like, Sharded) or Sharded in map(type, (*args, *kwargs.values())):
        return NotImplemented
    return function(like.local, *args, **kwargs)


@decomposition("__eq__ __ne__ ne")
def unlike(function: Function, tensor: Tensor, other: Any) -> Any:
    """Libraries compare tensors with markers, such as None or a string."""
    is_marker = other is None or isinstance(other, str)
    return name_of(function) != "__eq__" if is_marker else NotImplemented


@decomposition("__format__ __repr__")
def describe(function: Function, tensor: Sharded, *args: Any, **kwargs: Any) -> str:
    """Without a gather, since often only one rank prints."""
    sharding = tensor.sharding
    return f"Sharded({list(tensor.shape)}, {tensor.dtype}, dim={sharding.dim}, {sharding.layout})"


@decomposition("__deepcopy__")
def deep_copy(function: Function, tensor: Sharded, memo: dict[int, Any]) -> Any:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def repeats_last(tensor: Tensor) -> bool:
    """Whether it was expanded along its last dimension."""
    return tensor.stride(-1) == 0
