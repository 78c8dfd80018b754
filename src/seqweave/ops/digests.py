"""Short digests of tensors, which read each once, and only a sample if it has not changed."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from seqweave import _torch, optimizer_steps
from seqweave.encoding import freeze

DIGEST_SIZE = 8  # bytes
_SMALL = 2**14  # bytes; such a tensor goes to the host as it is, and at every call
_WIDTH = 1024  # elements of a row, which is reduced to a few numbers
_BUCKETS = 128  # a sketch has this many parts, so that a local change stands out
_PROJECTIONS = 20, 40  # the bits of the noise that give their signs
_MULTIPLIER = 0x2545F4914F6CDD1D
_HUGE = 1e15  # its square still fits float32
_MULTIPLIED = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_SAMPLE = 256  # about so many elements
_VIEWS = 1024  # of one storage, whose results are kept

_results = WeakIdKeyDictionary()  # storage -> view -> (its version, its results by name)


def rounds(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def digests(tensors: Sequence[Tensor]) -> list[bytes]:
    """Equal integers have equal digests. Equal floats do if they lie alike, on a like device."""
    kept = [each for each in tensors if _counts_changes(each)]
    samples = [_sample(each).to("cpu", non_blocking=True) for each in kept]
    found = _remembered(tensors, _digests, kept)
    written = list(map(_was_written, kept, samples))
    return _remembered(tensors, _digests) if any(written) else found


def sketches(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each bucket's norm and random projections, which differ by about as much as the buckets."""
    return _remembered(tensors, _sketches)


def forget(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        _known_of(tensor).clear()


def _was_written(tensor: Tensor, sample: Tensor) -> bool:
    """A version misses writes through `.data`, by a collective and by a custom kernel."""
    known, content = _known_of(tensor), freeze(sample).content
    if known.setdefault(_sample, content) == content:
        return False
    known.clear()
    known[_sample] = content
    return True


def _sample(tensor: Tensor) -> Tensor:
    """A grid over all dimensions, with the last element in it."""
    steps, left = [1] * tensor.dim(), float(_SAMPLE)
    for done, dim in enumerate(sorted(range(tensor.dim()), key=tensor.size)):
        count = min(tensor.size(dim), max(round(left ** (1 / (tensor.dim() - done))), 1))
        steps[dim], left = -(-tensor.size(dim) // count), left / count
    grid = (
        slice((size - 1) % step, None, step) for size, step in zip(tensor.shape, steps, strict=True)
    )
    return _real(tensor[tuple(grid)])


def _remembered(tensors: Sequence[Tensor], find: Callable[..., list[Any]], *rest: Any) -> list[Any]:
    known = [_known_of(each) for each in tensors]
    new = [(each, own) for each, own in zip(tensors, known, strict=True) if find not in own]
    for (_, own), result in zip(new, find([each for each, _ in new], *rest), strict=True):
        own[find] = result
    return [own[find] for own in known]


def _counts_changes(tensor: Tensor) -> bool:
    """Inference tensors do not, nor does memory that is shared with NumPy or the like."""
    is_large = tensor.nbytes > _SMALL
    return is_large and not tensor.is_inference() and tensor.untyped_storage().resizable()


def _known_of(tensor: Tensor) -> dict[Hashable, Any]:
    if not _counts_changes(tensor):
        return {}
    storage = tensor.untyped_storage()
    version = _torch.dispatch.version(tensor), optimizer_steps.count
    views = _results.setdefault(storage, {})
    view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    if len(views) >= _VIEWS:
        views.clear()
    if view not in views or views[view][0] != version:
        views[view] = version, {}
    return views[view][1]


def _digests(tensors: list[Tensor], in_flight: Sequence[Tensor] = ()) -> list[bytes]:
    orders = [_memory_order(each) for each in tensors]
    values = [_real(each.permute(order)) for each, order in zip(tensors, orders, strict=True)]
    summaries = _on_host([_summary(each, each.dtype in _MULTIPLIED) for each in values], in_flight)
    # An infinity or a NaN hides the rest of its row.
    hidden = [
        at for at, (_, *rows) in enumerate(summaries) if rows and not rows[0].isfinite().all()
    ]
    for at, exact in zip(hidden, _on_host([_summary(values[at]) for at in hidden]), strict=True):
        summaries[at] = exact
    contents = (
        bytes(order) + b"".join(freeze(part).content for part in parts)
        for order, parts in zip(orders, summaries, strict=True)
    )
    return [hashlib.blake2b(each, digest_size=DIGEST_SIZE).digest() for each in contents]


def _memory_order(tensor: Tensor) -> list[int]:
    """The dimensions in an order in which large floats flatten without a copy, if there is one."""
    dims = list(range(tensor.dim()))
    if tensor.nbytes <= _SMALL or not rounds(tensor) or tensor.is_contiguous():
        return dims
    return sorted(dims, key=tensor.stride, reverse=True)


def _summary(values: Tensor, multiply: bool = False) -> list[Tensor]:
    """What does not fill a row, and then each row's projections, or else its checksum."""
    if values.nbytes <= _SMALL:
        return [values]
    flat = values.contiguous().view(-1)
    if not multiply and flat.itemsize < 8:  # as words, which leave the noise 32 bits to spread in
        flat = (flat.clone() if flat.storage_offset() * flat.itemsize % 4 else flat).view(
            torch.uint8
        )
    width = _WIDTH * (4 if flat.itemsize == 1 else 1)
    rows, rest = flat.split([len(flat) - len(flat) % width, len(flat) % width])
    rows = rows.view(-1, width)
    if multiply:
        with torch.autocast(rows.device.type, enabled=False):
            return [rest, rows @ _weights(rows.dtype, rows.device)]
    words = rows.view(torch.int32 if rows.itemsize == 1 else torch.int64)
    return [rest, (words * _weights(torch.int64, rows.device)).sum(1)]  # which wraps around


@lru_cache(maxsize=16)
def _weights(dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = noise(_WIDTH, device)
    if dtype == torch.int64:
        return bits | 1
    # Odd multiples of 1/256 between -1 and 1: none is zero, and all are exact in 16 bits.
    return (
        torch.stack([(bits >> bit & 255) * 2 - 255 for bit in (8, 20, 32, 44)], 1).to(dtype) / 256
    )


def _sketches(tensors: list[Tensor]) -> list[Tensor]:
    return [sketch for (sketch,) in _on_host([[_sketch(each)] for each in tensors])]


def _sketch(tensor: Tensor) -> Tensor:
    values = _real(tensor).flatten().float().nan_to_num(-_HUGE / 2).clamp_(-_HUGE, _HUGE)
    width = -(-len(values) // _BUCKETS)
    buckets = functional.pad(values, (0, width * _BUCKETS - len(values))).view(_BUCKETS, width)
    bits = noise(width, values.device)
    projections = [(buckets * ((bits >> bit & 1) * 2 - 1)).sum(1) for bit in _PROJECTIONS]
    return torch.stack([buckets.norm(dim=1), *projections], 1)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _on_host(summaries: list[list[Tensor]], in_flight: Sequence[Tensor] = ()) -> list[list[Tensor]]:
    """With one wait for each device, which also ends the copies that began from `in_flight`."""
    copies = [[part.to("cpu", non_blocking=True) for part in parts] for parts in summaries]
    sources = *in_flight, *(parts[0] for parts in summaries)
    for device in {each.device for each in sources if not each.is_cpu}:
        torch.accelerator.current_stream(device).synchronize()
    return copies


def noise(count: int, device: torch.device) -> Tensor:
    """Random bits that are the same on any device, as those of torch's generator are not."""
    bits = torch.arange(1, count + 1, device=device)
    for _ in range(2):
        bits *= _MULTIPLIER
        bits ^= bits >> 29
    return bits
