"""One rank's arguments to attention: whether they are valid, and what ranks must agree on."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.backends import registry
from seqweave.backends.protocol import Backend, Request
from seqweave.comm.cp_group import CPGroup
from seqweave.layouts import placements
from seqweave.layouts.placements import Placement, read_layout
from seqweave.masks.dynamic_blocks import DynamicBlocks, checksum
from seqweave.masks.expressions import FunctionPattern, leaves, read_mask, split_blocks
from seqweave.masks.patterns import Extent, Pattern, corner_grid, planes
from seqweave.ops.attention.mask_rows import check_rows

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_NAMES = ("query", "key", "value", "joint query", "joint key", "joint value")


class Arguments(NamedTuple):
    """In the order of the custom op's schema. A spec is empty where its value is absent."""

    query: Tensor
    key: Tensor
    value: Tensor
    joint_query: Tensor | None
    joint_key: Tensor | None
    joint_value: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    cp_group: Tensor | None
    layout_data: Sequence[Tensor]
    kv_layout_data: Sequence[Tensor]
    mask_data: Sequence[Tensor]
    layout_spec: str
    kv_layout_spec: str
    mask_spec: str
    joint_strategy: str
    backend: str
    layer: str
    deferred_error: str  # what the caller found wrong before it could make these arguments
    scale: float | None
    softcap: float | None
    dropout_p: float
    gradients: bool
    return_lse: bool
    may_keep: bool  # tensors whose shapes the compiler could not know may be saved for backward
    room: int  # or else the bytes of one buffer that may be saved in place of the shards

    @property
    def shards(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def joint(self) -> list[Tensor]:
        return [t for t in (self.joint_query, self.joint_key, self.joint_value) if t is not None]

    @property
    def joint_lengths(self) -> tuple[int, int]:
        joint = self.joint
        return (joint[0].size(1), joint[1].size(1)) if joint else (0, 0)

    def with_joint(self, layout: Placement, side: int) -> Placement:
        """The layout of all queries (side 0) or keys (side 1), the joint ones included."""
        if self.joint_query is None:
            return layout
        joint = placements.regular("replicated", self.joint_lengths[side], layout.ranks)
        front = self.joint_strategy == "front"
        return placements.concat(joint, layout) if front else placements.concat(layout, joint)


class Checked(NamedTuple):
    layout: Placement | None
    kv_layout: Placement | None
    pattern: Pattern
    scale: float
    backend: Backend
    request: Request


def check(arguments: Arguments, cp_group: CPGroup, fields: dict[str, object]) -> Checked:
    """Raises for a wrong argument. Fills `fields` as it goes, so an error can show them too."""
    if arguments.deferred_error:
        raise ValueError(arguments.deferred_error)
    query, key, value = arguments.shards
    _check_ranks(arguments)
    (batch, queries, heads, head_size), (_, keys, kv_heads, _) = query.shape, key.shape
    value_size, device = value.shape[3], query.device
    scale = 1 / math.sqrt(max(head_size, 1)) if arguments.scale is None else arguments.scale
    fields.update(
        {
            "layer": arguments.layer,
            "batch": batch,
            "heads": heads,
            "K/V heads": kv_heads,
            "head size": head_size,
            "V head size": value_size,
            "dtype": query.dtype,
            "device": device.type,
            "scale": scale,
            "softcap": arguments.softcap or "none",
            "dropout_p": arguments.dropout_p,
            "sinks": arguments.sinks is not None,
            "joint": (arguments.joint_strategy, *arguments.joint_lengths),
            "need for gradients (requires_grad)": arguments.gradients,
            "backend": arguments.backend,
        }
    )
    layout = kv_layout = None
    if arguments.layout_spec:
        layout = kv_layout = read_layout(arguments.layout_spec, arguments.layout_data)
    if arguments.kv_layout_spec:
        kv_layout = read_layout(arguments.kv_layout_spec, arguments.kv_layout_data)
    extent, (extra_queries, extra_keys) = None, arguments.joint_lengths
    if layout or cp_group.size == 1:
        queries = extra_queries + (layout.length if layout else queries)
        keys = extra_keys + (kv_layout.length if kv_layout else keys)
        extent = Extent(batch, heads, queries, keys)
    shared_queries = queries if layout and cp_group.size > 1 else None
    pattern = read_mask(arguments.mask_spec, arguments.mask_data, shared_queries)
    fields["layout"], fields["kv_layout"] = describe_layout(layout), describe_layout(kv_layout)
    fields["mask"] = _describe_mask(pattern) if arguments.mask_spec else "none"

    _check_tensors(arguments)
    _check_numbers(arguments, scale)
    _check_layouts(arguments, cp_group, layout, kv_layout)
    residual = pattern.residual
    if arguments.mask_spec and extent:
        planes(pattern, extent)
        if residual is not None:
            _check_residual(residual, extent, arguments, layout, cp_group, fields)
    blocks = residual is not None and split_blocks(residual) is not None
    request = Request(
        device,
        query.dtype,
        head_size,
        value_size,
        scale,
        arguments.gradients,
        bias=residual is not None and not blocks,
        softcap=arguments.softcap is not None,
        dropout=arguments.dropout_p > 0,
        plain=registry.shapes_recur(arguments.mask_spec, queries if extent else None, keys),
        blocks=blocks,
        grouped=kv_heads < heads,
        forms=registry.forms_of(arguments.mask_spec),
    )
    if (
        residual
        and "blocks" in arguments.mask_spec
        and not registry.accepts(arguments.backend, request)
    ):
        # A kernel with no mask argument can still run the blocks as tiles.
        pattern = read_mask(arguments.mask_spec, arguments.mask_data, shared_queries, True)
        fields["mask"] = _describe_mask(pattern)
        request = replace(request, bias=pattern.residual is not None, blocks=False)
        if extent:
            planes(pattern, extent)
    backend = registry.choose(arguments.backend, request)
    fields["backend"] = backend.name
    if cp_group.cluster_for(device).multiprocessors:  # its schedules send only what is needed
        fields["return_lse"] = arguments.return_lse
        fields["eager with gradients"] = arguments.may_keep
        fields["bytes saved for a compiled backward"] = arguments.room
    elif not backend.has_lse:  # or a rank that alone asks for it would raise alone
        fields["return_lse"] = arguments.return_lse
    return Checked(layout, kv_layout, pattern, scale, backend, request)


def describe_layout(layout: Placement | None) -> Described | str:
    return Described(layout.name, layout.digest) if layout else "none"


class Described(NamedTuple):
    """Ranks compare the digest, since equal values can have other names; errors show both."""

    name: str
    digest: str

    def __repr__(self) -> str:
        return self.digest

    def __str__(self) -> str:
        return f"{self.name} #{self.digest[:6]}"


@lru_cache(maxsize=32)
def _describe_mask(pattern: Pattern) -> Described:
    text = repr(pattern)
    return Described(text[:160], hashlib.blake2b(text.encode(), digest_size=12).hexdigest())


def _check_ranks(arguments: Arguments) -> None:
    for name, tensor in zip(_NAMES, (*arguments.shards, *arguments.joint), strict=False):
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} must be 4-D, [batch, length, heads, head size], got {list(tensor.shape)}"
            )


def _check_tensors(arguments: Arguments) -> None:
    tensors = *arguments.shards, *arguments.joint
    _check_fit(
        tuple(_Outline(t.shape, t.dtype, t.device) for t in tensors), arguments.joint_strategy
    )
    query = arguments.query
    sinks = arguments.sinks
    if sinks is not None and (
        sinks.shape != (query.size(2),)
        or sinks.device != query.device
        or sinks.dtype not in _DTYPES
    ):
        raise ValueError(
            f"sinks must hold one float for each of the {query.size(2)} query heads, on "
            f"{query.device}; got {sinks.dtype} of shape {list(sinks.shape)} on {sinks.device}"
        )


class _Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@lru_cache(maxsize=64)
def _check_fit(tensors: tuple[_Outline, ...], joint_strategy: str) -> None:
    def refuse(rule: str, attribute: str = "shape") -> None:
        named = zip(_NAMES, tensors, strict=False)
        found = ", ".join(f"{name} {getattr(tensor, attribute)}" for name, tensor in named)
        raise ValueError(f"{rule}; got {found}")

    shapes, dtypes, devices = zip(*tensors, strict=True)
    query, key, value, *joint = shapes
    if dtypes[0] not in _DTYPES or len(set(dtypes)) > 1:
        refuse("tensors must share one dtype: float64, float32, bfloat16 or float16", "dtype")
    if len(set(devices)) > 1:
        refuse("tensors must be on one device", "device")
    if len({shape[0] for shape in shapes}) > 1:
        refuse("tensors must have one batch size")
    if key[1:3] != value[1:3]:
        refuse("key and value must have the same length and heads")
    if query[3] != key[3] or 0 in (key[3], value[3]):
        refuse("query and key must have one head size, and no head size may be 0")
    if 0 in (query[2], key[2]) or query[2] % key[2]:
        refuse("the K/V heads must divide the query's heads, and neither may be 0")
    if joint:
        if any(a[2:] != b[2:] for a, b in zip(joint, (query, key, value), strict=True)):
            refuse("joint tensors must have the heads and head sizes of the sharded ones")
        queries, keys, values = (shape[1] for shape in joint)
        if keys != values or keys < queries:
            refuse("joint key and value must have one length, at least the joint query's")
        if keys > queries and joint_strategy == "rear":
            refuse('joint K/V may be longer than the joint query only with strategy="front"')


def _check_numbers(arguments: Arguments, scale: float) -> None:
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    if not 0 <= arguments.dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {arguments.dropout_p}")
    if arguments.softcap is not None and not 0 < arguments.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None; got {arguments.softcap}")


def check_shard(name: str, length: int, layout: Placement, cp_group: CPGroup) -> None:
    if layout.ranks != cp_group.size:
        raise ValueError(f"{layout} is for {layout.ranks} ranks, but the call has {cp_group.size}")
    if length != layout.size(cp_group.rank):
        raise ValueError(
            f"{name} has {length} tokens, but {layout} gives rank {cp_group.rank} "
            f"{layout.size(cp_group.rank)}; pass this rank's shard, as from "
            "cp.shard(tensor, layout)"
        )


def _check_layouts(
    arguments: Arguments, cp_group: CPGroup, layout: Placement | None, kv_layout: Placement | None
) -> None:
    if layout:
        check_shard("query", arguments.query.size(1), layout, cp_group)
    elif cp_group.size > 1 and arguments.mask_spec:
        raise ValueError(
            "a masked or causal call on several ranks needs layout=, to know which positions "
            "each rank holds; for shards in rank order, pass Layout.contiguous or Layout.from_sizes"
        )
    elif cp_group.size > 1 and not cp_group.check:
        raise ValueError("with check=False the ranks do not exchange lengths, so pass layout=")
    if kv_layout:
        check_shard("key", arguments.key.size(1), kv_layout, cp_group)


def _check_residual(
    residual: Pattern,
    extent: Extent,
    arguments: Arguments,
    layout: Placement | None,
    cp_group: CPGroup,
    fields: dict[str, object],
) -> None:
    data = arguments.mask_data
    for leaf in leaves(residual):
        if isinstance(leaf, FunctionPattern) and 0 not in extent:
            # Try it on the outermost indices now, while all ranks can still raise together.
            shape = leaf.evaluate(corner_grid(extent, data, arguments.query.device)).shape
            if len(shape) > 4 or max(shape, default=1) > 2:
                raise ValueError(
                    f"a MaskFunction must return the shape of its indices, got {list(shape)}"
                )
        elif isinstance(leaf, DynamicBlocks) and layout and cp_group.size > 1:
            if leaf.own_rows:
                check_rows(leaf, data[leaf.slot], arguments.with_joint(layout, 0), cp_group.rank)
            elif data[leaf.slot].is_cpu and cp_group.check:
                fields[f"checksum of the mask's tensor {leaf.slot}"] = checksum(data[leaf.slot])
