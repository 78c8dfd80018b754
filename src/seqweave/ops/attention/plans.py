"""What an attention call decides before it runs: once for a signature, and then recalled."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from seqweave.backends import registry
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.terms import Terms
from seqweave.layouts import placements
from seqweave.layouts.placements import Placement, read_layout
from seqweave.masks.expressions import read_mask
from seqweave.ops.attention.arguments import Arguments, Checked, check
from seqweave.ops.attention.single_pass import single_pass_strategy
from seqweave.schedule import cost
from seqweave.schedule.stages import AttentionSpec, Strategy

_KEPT = 32  # signatures
_READ_AT_EVERY_CALL = frozenset(("dense", "blocks", "function", "traced"))  # kinds of mask


@dataclass
class Plan:
    checked: Checked
    terms: Terms
    chosen: tuple[AttentionSpec, Strategy] | None = None  # kept only if the layouts are given


def plan_of(arguments: Arguments, cp_group: CPGroup, fields: dict[str, object]) -> Plan:
    """Raises for a wrong argument, having filled `fields` with what it could."""
    signature, known = _signature(arguments), cp_group.plans
    plan = known.pop(signature, None)
    if not plan or registry.choose(arguments.backend, plan.checked.request) is not (
        plan.checked.backend
    ):
        checked = check(arguments, cp_group, fields)
        plan = Plan(checked, cp_group.terms(fields, _traffic(checked, fields)))
    if signature is not None:
        known[signature] = plan
        if len(known) > _KEPT:
            known.pop(next(iter(known)), None)
    return plan


def choose(
    plan: Plan, arguments: Arguments, cp_group: CPGroup, lengths: Sequence[Sequence[int]]
) -> tuple[AttentionSpec, Strategy]:
    """`lengths` has each rank's queries and keys, where the call has no layout."""
    checked, cluster = plan.checked, cp_group.cluster_for(arguments.query.device)
    spec = _spec(arguments, checked, lengths, cluster.multiprocessors > 0)
    if checked.backend.has_lse:
        strategy = cost.cheapest(spec, cp_group.config, cluster, cp_group.hosts)
    else:
        strategy = single_pass_strategy(spec, cp_group, checked.backend, arguments)
    if checked.layout or cp_group.size == 1:
        plan.chosen = spec, strategy
    return spec, strategy


def _signature(arguments: Arguments) -> Hashable:
    """All that `check` and `choose` read, or None for a call that must be looked at anew."""
    layout_spec, kv_spec, mask_spec = arguments[12:15]
    if arguments.deferred_error or not _READ_AT_EVERY_CALL.isdisjoint(mask_spec.split()):
        return None
    try:
        values = (
            layout_spec and read_layout(layout_spec, arguments.layout_data).digest,
            kv_spec and read_layout(kv_spec, arguments.kv_layout_data).digest,
            mask_spec and read_mask(mask_spec, arguments.mask_data),
        )
    except ValueError:  # `check` says so, with the fields that an error shows
        return None
    return (
        *[t if t is None else (t.shape, t.dtype, t.device) for t in arguments[:8]],
        values,
        arguments[14:17],  # all other settings but the layer
        arguments[19:],
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
    )


def _traffic(checked: Checked, fields: dict[str, object]) -> object:
    """The fields that decide the sizes of the call's messages."""
    ignored = ["operation", "layer", *(name for name in fields if name.startswith("checksum"))]
    queries, keys = checked.layout, checked.kv_layout
    if queries and not any(queries.sharded_sizes):  # in decoding, only results travel
        ignored += ["kv_layout", "mask"]
    decisive = [each for name, each in fields.items() if name not in ignored]
    return decisive, keys and any(keys.sharded_sizes)


def _spec(
    arguments: Arguments, checked: Checked, lengths: Sequence[Sequence[int]], lean: bool
) -> AttentionSpec:
    def placed(layout: Placement | None, side: int) -> Placement:
        layout = layout or placements.from_sizes(tuple(each[side] for each in lengths))
        return arguments.with_joint(layout, side)

    query, key, value = arguments.shards
    return AttentionSpec(
        placed(checked.layout, 0),
        placed(checked.kv_layout, 1),
        checked.pattern,
        batch=query.size(0),
        heads=query.size(2),
        kv_heads=key.size(2),
        head_size=query.size(3),
        value_size=value.size(3),
        itemsize=query.dtype.itemsize,
        partial_itemsize=checked.backend.working_dtype(query.dtype).itemsize,
        dropout=arguments.seed is not None,
        gradients=arguments.gradients,
        may_keep=arguments.may_keep and lean,
        sinks=arguments.sinks is not None,
        return_lse=arguments.return_lse and lean,
    )
