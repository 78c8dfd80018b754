"""Keep what a model's call saves for backward in pinned memory on the CPU.

Under checkpointing that is each block's input. A copy out runs on a second stream while the next
block is computed, and backward fetches each tensor while it works with the one after it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seqweave import _torch
from seqweave.sharded.tensor import is_dense, memory_order

_SMALL = 4096  # elements, below which a tensor stays where it is


@functools.cache
def _stream_of(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class _Kept:
    """Under a hook, autograd no longer checks that a saved tensor has stayed the same."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor.detach()
        self.version, self.has_changed = _torch.dispatch.version(tensor), False

    def note_changes(self) -> None:
        self.has_changed |= _torch.dispatch.version(self.tensor) != self.version

    def unpack(self) -> Tensor:
        if self.tensor is not None:
            self.note_changes()
        if self.has_changed:
            raise RuntimeError("a tensor that backward needs was modified by an inplace operation")
        return self.tensor


class _Offloaded(_Kept):
    def __init__(self, tensor: Tensor, earlier: _Offloaded | None) -> None:
        super().__init__(tensor)
        self.device, self.earlier = tensor.device, earlier and weakref.ref(earlier)
        self.on_cpu = torch.empty_like(self.tensor, device="cpu", pin_memory=True)
        self.event = self._copy(self.on_cpu, self.tensor)

    def _copy(self, target: Tensor, source: Tensor) -> Any:
        stream = _stream_of(self.device)
        stream.wait_stream(torch.accelerator.current_stream(self.device))
        with stream:
            target.copy_(source, non_blocking=True)
        return stream.record_event()

    def release(self) -> None:
        """The stream waits for the copy. With `record_stream`, a CPU that runs ahead of the device
        would find no freed memory to reuse.
        """
        if self.tensor is not None:
            self.note_changes()
            torch.accelerator.current_stream(self.device).wait_event(self.event)
            self.tensor = None

    __del__ = release

    def fetch(self) -> None:
        if self.tensor is None:
            self.tensor = torch.empty_like(self.on_cpu, device=self.device)
            self.event = self._copy(self.tensor, self.on_cpu)
            self.version = _torch.dispatch.version(self.tensor)

    def unpack(self) -> Tensor:
        with _torch.dispatch.without_dispatch_modes():
            self.fetch()
            tensor = super().unpack()
            self.release()
            if earlier := self.earlier and self.earlier():
                earlier.fetch()
        return tensor


def _is_activation(tensor: Tensor) -> bool:
    """Weights, their casts, and constants such as a rotary table, stay alive in any case."""
    if type(tensor) is not Tensor or tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    node: Any = tensor.grad_fn
    while node is not None and (node.name() in _torch.autograd.VIEW_NODES or node.name() == _OURS):
        node = node.next_functions[0][0]
    is_computed = node is not None and not hasattr(node, "variable")
    return is_computed and tensor.numel() >= _SMALL and is_dense(tensor, memory_order(tensor))


_OURS = "_LinearBackward"  # through which a weight meets shards


@contextlib.contextmanager
@_torch.compiler.never_compiled
def offloaded() -> Iterator[None]:
    """Hooks of the caller's own are left to decide."""
    if not torch.is_grad_enabled() or _torch.autograd.saved_tensors_pack_hook():
        yield
        return
    known = WeakIdKeyDictionary()  # a tensor that is saved twice travels once
    latest: _Offloaded | None = None

    @_torch.compiler.never_compiled
    def pack(tensor: Tensor) -> _Kept:
        nonlocal latest
        with _torch.dispatch.without_dispatch_modes():
            if not _is_activation(tensor):
                return _Kept(tensor)
            saved = known[tensor]() if tensor in known else None
            if saved is None or saved.version != _torch.dispatch.version(tensor):
                if latest:
                    latest.release()
                saved = latest = _Offloaded(tensor, latest)
                known[tensor] = weakref.ref(saved)
            return saved

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.unpack()):
            yield
    finally:
        latest = None  # it stays on the device, as backward needs it first
