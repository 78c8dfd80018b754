"""A simulated device's memory is the host's, so a CUDA tensor can be read as a CPU tensor."""

import contextlib

import torch
from torch.utils._python_dispatch import _disable_current_modes

HOST = torch.device("cpu")


@contextlib.contextmanager
def as_a_kernel():
    """No mode, subclass, autograd or autocast sees what happens inside."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield


def host_view(value):
    """A CUDA tensor as a CPU tensor on the same bytes. Anything else stays as it is."""
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=HOST)
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), HOST, storage.nbytes()
    )
    view = torch.empty(0, dtype=value.dtype, device=HOST)
    view.set_(alias, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(view, value.is_conj())
    torch._C._set_neg(view, value.is_neg())
    return view


def device_copy(tensor, device):
    """From torch's own CUDA allocator, in the same order of dimensions."""
    copy = torch.empty_like(tensor, device=device)
    host_view(copy).copy_(tensor)
    return copy


def each_tensor(function, value):
    """Map over the tensors among an operator's arguments or results."""
    if isinstance(value, (list, tuple)):
        return type(value)([each_tensor(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value
