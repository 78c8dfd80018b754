"""A custom op that raises on all ranks unless they hold the same whole tensors."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.backends import hardware
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.host_channel import HostChannel
from seqweave.comm.terms import digest
from seqweave.encoding import freeze, target_of
from seqweave.errors import RankMismatchError
from seqweave.ops.digests import DIGEST_SIZE, digests, forget, rounds, sketches
from seqweave.ops.effects import mark_communicating

_SHOWN = 8  # integers that an error lists
_DOING = "comparing a model's inputs"


@torch.library.custom_op("seqweave::same", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def same_op(
    handle: Tensor,
    tensors: list[Tensor],
    names: str,
    notes: str,
    extras: Tensor,
    messages: str,
    ranks: int,
    sampler: Tensor | None,
) -> Tensor:
    """Every rank's `extras`, which travel in the same handshake. Only the compiler reads `ranks`.

    `names` has a line for each tensor, `notes` a line `name=text` for each other value, and
    `messages` a line for each of the leading extras, which must be equal on all ranks.

    `sampler` is the handle of an object whose `sample`, unless it is None, is read with the same
    wait for the device as the tensors. Its checksum is added to the last of the extras.
    """
    cp_group: CPGroup = target_of(handle)
    described = defaultdict(list)
    for note in notes.splitlines():
        name, _, text = note.partition("=")
        described[name].append(text)
    named = sorted(zip(names.splitlines(), tensors, strict=True), key=lambda each: each[0])
    for name, tensor in named:
        described[name].append(f"{tensor.dtype} {list(tensor.shape)}")
    fields = {f"argument {name}": ", ".join(described[name]) for name in sorted(described)}
    fields = {"operation": "a model's forward", "arguments": str(sorted(described)), **fields}
    # While a CUDA graph is being captured, the device has no values to give.
    named = [(name, each) for name, each in named if not hardware.is_capturing(each.device)]
    sample = None if sampler is None else target_of(sampler).sample
    sampled = [] if sample is None or hardware.is_capturing(sample.device) else [sample]
    found = digests([*(each for _, each in named), *sampled])
    own = digest(repr(found[: len(named)]), 8)
    terms = cp_group.terms(fields, traffic=[each.shape for _, each in named])  # to find the script
    numbers = [int.from_bytes(own, "little", signed=True), *extras.tolist()]
    if sampled:
        numbers[-1] += zlib.crc32(found[-1])
    theirs = cp_group.agree(terms, None, numbers)
    values, *columns = zip(*theirs, strict=True)
    if _others(values) and (channel := cp_group.peers) and _difference(channel, named):
        forget(tensors)  # a collective writes to a tensor without counting the change
        if difference := _difference(channel, named):
            raise RankMismatchError(
                f"{difference}. Every rank needs the same whole input: seed the ranks alike, or "
                "broadcast it"
            )
    for message, column in zip(messages.splitlines(), columns, strict=False):
        if others := _others(column):
            raise RankMismatchError(f"{message} ({_named(others)} against rank 0)")
    return torch.tensor([each[1:] for each in theirs], dtype=torch.int64, device="cpu")


def _difference(channel: HostChannel, named: list[tuple[str, Tensor]]) -> str | None:
    """The first that is more than rounding. All ranks find the same."""
    gathered = channel.all_gather(_DOING, b"".join(digests([each for _, each in named])))
    floats = []
    for at, (name, tensor) in enumerate(named):
        others = _others([each[at * DIGEST_SIZE :][:DIGEST_SIZE] for each in gathered])
        if others and rounds(tensor):
            floats.append((name, tensor))
        elif others and tensor.numel() > _SHOWN:
            return f"argument {name} has other values on {_named(others)} than on rank 0"
        elif others:
            values = channel.all_gather_text(_DOING, str(tensor.tolist()))
            return (
                f"argument {name}: {values[0]} on rank 0; {values[others[0]]} on rank {others[0]}"
            )
    if not floats:
        return None
    own = torch.stack(sketches([each for _, each in floats]))
    gathered = channel.all_gather(_DOING, freeze(own).content)
    theirs = torch.frombuffer(bytearray().join(gathered), dtype=own.dtype).view(-1, *own.shape)
    for (name, tensor), sketch in zip(floats, theirs.unbind(1), strict=True):
        # Last bits that differ everywhere move a projection by about 1.3 eps of the norm.
        allowed = max(6 * torch.finfo(tensor.dtype).eps, 1e-4) * sketch[:1, :, :1]
        if others := _others(((sketch - sketch[0]).abs() > allowed).flatten(1).any(1).tolist()):
            return f"argument {name} has other values on {_named(others)} than on rank 0"
    return None


def _others(values: Sequence[object]) -> list[int]:
    """The ranks whose value is not the first rank's."""
    return [rank for rank, each in enumerate(values) if each != values[0]]


def _named(ranks: Iterable[int]) -> str:
    text = ", ".join(map(str, ranks))
    return f"rank{'s' * (',' in text)} {text}"


@same_op.register_fake
def _(handle: Tensor, tensors: list[Tensor], *rest: Any) -> Tensor:
    _, _, extras, _, ranks, _ = rest
    return extras.new_empty(ranks, len(extras))


mark_communicating(same_op)
