"""Propagate in-place writes between tensors that share memory on one device, but not here.

`x[:, 0]` has rows from other ranks, so it is a view of a gathered copy. A block's sharded input is
a copy of the whole one. Each such copy has a `Link` to its source. Before an operation reads the
copy, it `pull`s what was written to the source. After it has written, it `push`es.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch
from seqweave.call import current, report_gather
from seqweave.nested import replace
from seqweave.sharded.redistribute import full_tensor, local_part, take
from seqweave.sharded.tensor import Sharded, Wrapper, data_of, empty_whole, to_local, wrap

Stamp = tuple[int | None, int]  # a tensor's version, and the writes that were noted for its storage

# The functions that hand out a tensor's memory.
EXPOSING = frozenset(
    getattr(Tensor, name)
    for name in ("data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__")
)

# By the id of the copy's storage, which leaves this table when it is freed.
links: dict[int, list[Link]] = {}


class Gathered(Wrapper):
    """A whole tensor that views a linked copy. The wrapper is how its uses are noticed."""

    value: Tensor

    def __new__(cls, value: Tensor) -> Gathered:
        shape, strides = value.shape, value.stride()
        self: Any = _torch.dispatch.make_wrapper(
            cls, shape, strides, dtype=value.dtype, device="meta"
        )
        self.value = value
        return self

    def unwrapped(self) -> Tensor:
        pull(self.value)
        return self.value

    def like(self) -> Tensor:
        return self.value

    def first_look(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for each in links_of(self.value) if function in EXPOSING else ():
            source, rows = each.source(), each.copy()
            if isinstance(source, Sharded) and rows is not None:
                each.pull()
                link(Exposure(source, rows), source)
        return NotImplemented


class Link:
    """With `weak`, it ends when the source's memory is freed, and does not delay that."""

    def __init__(self, source: Tensor, copy: Tensor, weak: bool = False) -> None:
        self.source: Callable[[], Tensor | None] = _WeakView(source) if weak else lambda: source
        self.copy = _WeakView(copy)
        self.source_stamp, self.copy_stamp = stamp(source), stamp(copy)
        self.with_history = torch.is_grad_enabled()

    def pull(self) -> None:
        if (source := self.source()) is None or (copy := self.copy()) is None:
            return
        pull(source)
        if has_changed(self.source_stamp, source):
            _assign(copy, source, self.source_stamp, self.with_history)
            self.source_stamp, self.copy_stamp = stamp(source), stamp(copy)

    def push(self) -> None:
        if (source := self.source()) is None or (copy := self.copy()) is None:
            return
        if has_changed(self.copy_stamp, copy):
            version = stamp(copy)[
                0
            ]  # the same after the write-back of opaque code, which has warned
            if type(source) is not Sharded and (version is None or version != self.copy_stamp[0]):
                report_gather("a change in place to its input")
            _assign(source, copy, self.copy_stamp, torch.is_grad_enabled())
            self.source_stamp, self.copy_stamp = stamp(source), stamp(copy)
            push(source)


def _assign(target: Tensor, value: Tensor, earlier: Stamp, history: bool) -> None:
    write(target, value, raw=earlier[0] == stamp(value)[0], history=history)


class Exposure(Link):
    """Code has the address of `buffer`, which holds all of a sharded tensor.

    Nothing tells when it writes there, so each read of the shard looks for changes.
    """

    def __init__(self, tensor: Sharded, buffer: Tensor) -> None:
        super().__init__(buffer, tensor)
        self.buffer, self.spec = buffer.data, tensor.spec
        self.seen = take(self.buffer, tensor.sharding).clone()

    def pull(self) -> None:
        if (tensor := self.copy()) is not None:
            rows = take(self.buffer, self.spec.sharding)
            same = torch.isclose(rows, self.seen, 0, 0, equal_nan=True)
            write(to_local(tensor), torch.where(same, to_local(tensor).data, rows), raw=True)
            self.seen = rows.clone()

    def push(self) -> None:
        if (tensor := self.copy()) is not None:
            write(self.buffer, tensor, raw=True)
            self.seen = take(self.buffer, self.spec.sharding).clone()


def exposed(tensor: Sharded) -> Tensor:
    """A whole tensor with one device's strides, whose memory stands for this one's."""
    for each in links_of(tensor):
        if isinstance(each, Exposure) and each.spec is tensor.spec:
            break
    else:
        link(each := Exposure(tensor, empty_whole(tensor, tensor.device)), tensor)
    each.push()
    return each.buffer


def link(new: Link, copy: Tensor) -> None:
    storage = data_of(copy).untyped_storage()
    if id(storage) not in links:
        links[id(storage)] = []
        weakref.finalize(storage, links.pop, id(storage), None)
    links[id(storage)].append(new)


def links_of(tensor: Tensor) -> list[Link]:
    data = data_of(tensor)
    if not links or isinstance(data, Wrapper) or data.layout is not torch.strided:
        return []
    return links.get(id(data.untyped_storage()), [])


def pull(tensor: Tensor) -> None:
    for each in links_of(tensor):
        each.pull()


def push(tensor: Tensor) -> None:
    for each in links_of(tensor):
        each.push()


def watched(result: Any, known: dict[int, Gathered] | None = None) -> Any:
    """`result`, with a wrapper on each whole view of a linked copy. `known` are by their values."""

    def watch(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Wrapper) or not links_of(tensor):
            return tensor
        return known[id(tensor)] if known and id(tensor) in known else Gathered(tensor)

    return replace(result, Tensor, watch) if links else result


def note_write(tensor: Tensor) -> None:
    """A rule calls this as it changes a shard. Versions miss `.data` and inference tensors."""
    storage: Any = data_of(tensor).untyped_storage()
    storage.writes = getattr(storage, "writes", 0) + 1


def stamp(tensor: Tensor) -> Stamp:
    data = data_of(tensor)
    version = None if data.is_inference() else _torch.dispatch.version(data)
    return version, getattr(data.untyped_storage(), "writes", 0)


def has_changed(before: Stamp, tensor: Tensor) -> bool:
    now = stamp(tensor)
    return before[1] != now[1] or (before[0] != now[0] and None not in (before[0], now[0]))


def write(target: Tensor, value: Tensor, raw: bool = False, history: bool = True) -> None:
    """`target.copy_(value)`, however each is sharded. Autograd does not notice a `raw` write."""
    data = to_local(target)
    history = history and not raw and not data.is_inference()
    with torch.inference_mode(data.is_inference()), torch.set_grad_enabled(history):
        if isinstance(target, Sharded):
            value = local_part(value, target.sharding)
        elif isinstance(value, Sharded):
            value = full_tensor(value)
        # Of an expanded dimension, only one entry is memory.
        index = tuple([slice(1) if step == 0 else slice(None) for step in data.stride()])
        if 0 in data.stride():
            data, value = data[index], value[index]
        (data.data if raw and not torch.compiler.is_compiling() else data).copy_(value)
    note_write(target)


def counting_versions() -> contextlib.AbstractContextManager[Any]:
    """Tensors that are made inside have versions, also under inference mode."""
    if not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    return stack


class _WeakView:
    """Gives a tensor back for as long as anything else holds its memory."""

    def __init__(self, tensor: Tensor) -> None:
        data = to_local(tensor)
        base = _torch.dispatch.base_of(data)
        if (held := current.cell.value.held) is not None:
            held += data, base
        self.spec = tensor.spec if isinstance(tensor, Sharded) else None
        self.tensor, self.storage = weakref.ref(data), weakref.ref(data.untyped_storage())
        self.base = weakref.ref(base if base.dtype == data.dtype else data)
        self.dtype, self.place = data.dtype, (data.shape, data.stride(), data.storage_offset())
        self.is_inference = data.is_inference()

    def __call__(self) -> Tensor | None:
        if (data := self.tensor()) is None:
            if (base := self.base()) is not None:
                with torch.enable_grad():
                    data = base.as_strided(*self.place)
            elif (storage := self.storage()) is None or torch.compiler.is_compiling():
                return None
            else:
                with torch.inference_mode(), _torch.dispatch.without_dispatch_modes():
                    data = torch.empty(0, dtype=self.dtype, device=storage.device)
                    data.set_(storage, self.place[2], *self.place[:2])
        return data if self.spec is None else wrap(data, self.spec)
