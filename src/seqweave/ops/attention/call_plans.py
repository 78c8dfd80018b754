"""What an attention call decides before it runs: once for a signature, and then recalled."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqweave.backends import registry
from seqweave.backends.kernel import Kernel
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.terms import Terms
from seqweave.encoding import freeze
from seqweave.layouts import placements
from seqweave.layouts.placements import Placement
from seqweave.ops.attention import room
from seqweave.ops.attention.arguments import Arguments, Checked, check
from seqweave.ops.attention.replay import Replay
from seqweave.ops.attention.single_pass import single_pass_strategy
from seqweave.schedule import cost
from seqweave.schedule.stages import AttentionSpec, Strategy

_KEPT = 32  # signatures
_SETTINGS = Arguments._fields.index("scale")  # it and all after it are plain values
_read: dict[int, tuple[Sequence[Tensor], Hashable]] = {}


@dataclass
class Plan:
    checked: Checked
    terms: Terms
    backend: str  # as the caller named it
    chosen: tuple[AttentionSpec, Strategy] | None = None  # kept only if the layouts are given
    kernel: Kernel | None = None  # kept only if it also holds no tensor of one call
    replay: Replay | None = None  # of its forward, where that is simple enough
    has_run: bool = False

    def is_current(self) -> bool:
        """Whether its backend is still the one that the name gives."""
        return registry.choose(self.backend, self.checked.request) is self.checked.backend


def plan_of(arguments: Arguments, cp_group: CPGroup, fields: dict[str, object]) -> Plan:
    """Raises for a wrong argument, having filled `fields` with what it could."""
    signature, known = _signature(arguments), cp_group.plans
    plan = known.get(signature)
    if plan and plan.is_current():
        return plan
    checked = check(arguments, cp_group, fields)
    plan = Plan(checked, cp_group.terms(fields, _traffic(checked, fields)), arguments.backend)
    if signature is not None:
        if len(known) >= _KEPT:
            known.clear()
            cp_group.repeats.clear()
        known[signature] = plan
    return plan


def choose(
    plan: Plan, arguments: Arguments, cp_group: CPGroup, lengths: Sequence[Sequence[int]]
) -> tuple[AttentionSpec, Strategy]:
    """`lengths` has each rank's queries and keys, where the call has no layout."""
    checked, cluster = plan.checked, cp_group.cluster_for(arguments.query.device)
    spec = _spec(arguments, checked, lengths, cluster.multiprocessors > 0)

    def best(spec: AttentionSpec) -> Strategy:
        if checked.backend.has_lse:
            saves = cp_group.saving_memory and not (arguments.may_keep or arguments.room)
            pick = cost.smallest if saves else cost.cheapest
            return pick(spec, cp_group.config, cluster, cp_group.hosts)
        return single_pass_strategy(spec, cp_group, checked.backend, arguments)

    strategy = best(spec)
    if arguments.room and not room.fits(spec, strategy, arguments.room):
        strategy = best(spec := spec._replace(may_keep=False))
    if checked.layout or cp_group.size == 1:
        plan.chosen = spec, strategy
    return spec, strategy


def are_structured(*specs: str) -> bool:
    """Whether the values of these layouts and masks lie on the host, and say all about them."""
    joined = " ".join(specs)
    return not (
        "dense" in joined or "blocks" in joined or "function" in joined or "traced" in joined
    )


def _signature(arguments: Arguments) -> Hashable:
    """All that `check` and `choose` read, or None for a call that must be looked at anew."""
    specs = arguments.layout_spec, arguments.kv_layout_spec, arguments.mask_spec
    if arguments.deferred_error or not are_structured(*specs):
        return None
    return (
        *[t if t is None else (t.shape, t.dtype, t.device) for t in arguments[:8]],
        _values(arguments.layout_data),
        _values(arguments.kv_layout_data),
        *map(freeze, arguments.mask_data),
        specs,
        arguments.joint_strategy,
        arguments.backend,
        arguments[_SETTINGS:],
        global_settings(),
    )


def global_settings() -> Hashable:
    """Those of torch's that the choice of a backend reads."""
    return torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.cudnn_sdp_enabled()


def _values(data: Sequence[Tensor]) -> Hashable:
    """A `Layout`'s own tuple never changes, so it is read once. A graph reuses its buffers."""
    if known := _read.get(id(data)):
        return known[1]
    values = tuple(map(freeze, data))
    if isinstance(data, tuple):
        if len(_read) >= _KEPT:
            _read.clear()
        _read[id(data)] = data, values
    return values


def _traffic(checked: Checked, fields: dict[str, object]) -> object:
    """The fields that decide the sizes of the call's messages."""
    ignored = ["operation", "layer", *(name for name in fields if name.startswith("checksum"))]
    queries, keys = checked.layout, checked.kv_layout
    if queries and not any(queries.sharded_sizes):  # in decoding, only results travel
        ignored += ["kv_layout", "mask"]
    decisive = [each for name, each in fields.items() if name not in ignored]
    return decisive, keys and any(keys.sharded_sizes)


def _spec(
    arguments: Arguments, checked: Checked, lengths: Sequence[Sequence[int]], on_accelerator: bool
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
        may_keep=(arguments.may_keep or arguments.room > 0) and on_accelerator,
        sinks=arguments.sinks is not None,
        return_lse=arguments.return_lse and on_accelerator,
    )
