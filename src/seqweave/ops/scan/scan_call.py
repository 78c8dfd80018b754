"""The arguments of the scan's custom op, and their checks."""

from __future__ import annotations

import hashlib
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave import host_copies
from seqweave.encoding import target_of
from seqweave.layouts.placements import read_layout
from seqweave.ops.attention.arguments import check_shard, describe_layout
from seqweave.ops.scan.recurrence import recurrence_of
from seqweave.ops.scan.segments import Segment, cut
from seqweave.ops.scan.states import StateSpec

SCHEMA = (
    "Tensor[] tokens, Tensor[] parameters, Tensor? initial_state, Tensor? log_decay, "
    "Tensor? cu_seqlens, Tensor cp_group, Tensor[] layout_data, str layout_spec, int recurrence, "
    "int slots, bool output_final_state, bool grad_enabled, bool gradients, str deferred_error"
)


class ScanCall(NamedTuple):
    tokens: list[Tensor]  # query, key, value and the gates: each [batch, local length, ...]
    parameters: list[Tensor]  # whole
    initial_state: Tensor | None  # [batch or documents, heads, key size, value size]
    log_decay: Tensor | None  # [batch, local length, heads]
    cu_seqlens: Tensor | None  # [documents + 1], in global positions
    cp_group: Tensor
    layout_data: list[Tensor]
    layout_spec: str
    recurrence: int
    slots: int  # at least as many as this rank has runs
    output_final_state: bool
    grad_enabled: bool
    gradients: bool
    deferred_error: str

    @property
    def spec(self) -> StateSpec:
        _, key, value, *_ = self.tokens
        batch, _, heads, value_size = value.shape
        side = key.size(3) if self.log_decay is None else 1
        return StateSpec(
            (batch, heads, key.size(3), value_size),
            (batch, heads, side, side),
            torch.promote_types(value.dtype, torch.float32),
            value.device,
        )

    @property
    def final_shape(self) -> tuple[int, ...]:
        batch, *state = self.spec.state
        return (batch if self.cu_seqlens is None else self.cu_seqlens.numel() - 1, *state)

    @property
    def differentiable(self) -> list[Tensor]:
        """The tensors that backward gives gradients for, in order."""
        initial = [] if self.initial_state is None else [self.initial_state]
        return [t for t in (*self.tokens, *self.parameters, *initial) if t.is_floating_point()]

    def segments(self) -> tuple[Segment, ...]:
        layout = read_layout(self.layout_spec, self.layout_data)
        whole = (0, layout.length)
        return cut(layout, whole if self.cu_seqlens is None else _boundaries(self.cu_seqlens))

    def validate(self, fields: dict[str, object]) -> None:
        """Raise for a bad argument, and add to `fields` what the ranks must agree on."""
        if self.deferred_error:
            raise ValueError(self.deferred_error)
        layout = read_layout(self.layout_spec, self.layout_data)
        recurrence = recurrence_of(self.recurrence)
        query, key, value, *_ = self.tokens
        per_token = self.tokens if self.log_decay is None else [*self.tokens, self.log_decay]
        parameters = zip(recurrence.parameter_names, self.parameters, strict=True)
        fields.update(
            recurrence.describe(),
            layout=describe_layout(layout),
            tensors=[(t.size(0), "tokens", *t.shape[2:], t.dtype) for t in per_token],
            parameters=[(name, *t.shape, t.dtype) for name, t in parameters],
            initial_state=self.initial_state is not None,
            log_decay=self.log_decay is not None,
            output_final_state=self.output_final_state,
            device=value.device.type,
        )
        fields["need for gradients (requires_grad)"] = self.gradients
        if any(tensor.shape[:2] != value.shape[:2] for tensor in per_token):
            raise ValueError(
                "query, key, value, the gates and log_decay must all begin with [batch, local "
                f"length], got {', '.join(str(list(tensor.shape)) for tensor in per_token)}"
            )
        check_shard("value", value.size(1), layout, target_of(self.cp_group))
        if self.log_decay is not None and (
            self.log_decay.shape != value.shape[:3]
            or query.size(3) != key.size(3)
            or value.size(2) % query.size(2)
        ):
            raise ValueError(
                f"with value {list(value.shape)}, log_decay must be {list(value.shape[:3])} and "
                "the query must have the key's size and heads that divide the value's; got "
                f"log_decay {list(self.log_decay.shape)} and query {list(query.shape)}"
            )
        if self.cu_seqlens is not None:
            boundaries = _checked_boundaries(self.cu_seqlens, value.size(0), layout.length)
            digest = hashlib.blake2b(repr(boundaries).encode(), digest_size=8).hexdigest()
            fields["cu_seqlens"] = f"{len(boundaries) - 1} documents #{digest}"
        if self.initial_state is not None and self.initial_state.shape != self.final_shape:
            raise ValueError(
                f"initial_state must be {list(self.final_shape)}: [batch or documents, heads, "
                f"key size, value size]; got {list(self.initial_state.shape)}"
            )


def _checked_boundaries(cu_seqlens: Tensor, batch: int, length: int) -> tuple[int, ...]:
    if cu_seqlens.dim() != 1 or cu_seqlens.dtype not in (torch.int32, torch.int64) or batch != 1:
        raise ValueError(
            "cu_seqlens must be a vector of int32 or int64, for a batch of one; got "
            f"{cu_seqlens.dtype} {list(cu_seqlens.shape)} and a batch of {batch}"
        )
    found = _boundaries(cu_seqlens)
    if found[:1] + found[-1:] != (0, length) or any(a > b for a, b in pairwise(found)):
        raise ValueError(
            f"cu_seqlens must rise from 0 to the whole length, {length}; got {cu_seqlens.cpu()}"
        )
    return found


def _boundaries(cu_seqlens: Tensor) -> tuple[int, ...]:
    return tuple(host_copies.on_host(cu_seqlens, across_calls=True).tolist())
