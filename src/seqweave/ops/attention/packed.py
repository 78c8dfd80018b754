"""The arguments of a call without gradients, in few values. A graph pays for each at every call."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from torch import Tensor

from seqweave.ops.attention.arguments import Arguments

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor[] others, str form, float? scale, "
    "float? softcap, float dropout_p"
)
_OPTIONAL = slice(Arguments._fields.index("joint_query"), Arguments._fields.index("layout_data"))
_TEXTS = slice(Arguments._fields.index("layout_spec"), Arguments._fields.index("deferred_error"))


def pack(given: Arguments) -> tuple[Any, ...]:
    """This can be traced."""
    values: tuple[Any, ...] = given
    groups = [[] if each is None else [each] for each in values[_OPTIONAL]]
    groups += [list(given.layout_data), list(given.kv_layout_data), list(given.mask_data)]
    counts = " ".join([str(len(each)) for each in groups])
    form = "\n".join([counts, "lse" if given.return_lse else "", *values[_TEXTS]])
    others = [each for group in groups for each in group]
    return *given.shards, others, form, given.scale, given.softcap, given.dropout_p


def unpack(
    query: Tensor, key: Tensor, value: Tensor, others: list[Tensor], form: str, *numbers: Any
) -> Arguments:
    places, spans, texts, return_lse = _read(form)
    optional = [None if at is None else others[at] for at in places]
    data = [others[span] for span in spans]
    flags = False, return_lse, False, 0
    return Arguments._make((query, key, value, *optional, *data, *texts, "", *numbers, *flags))


@lru_cache(maxsize=1024)
def _read(form: str) -> tuple[list[int | None], list[slice], list[str], bool]:
    counts, lse, *texts = form.split("\n", 1 + _TEXTS.stop - _TEXTS.start)
    spans, start = [], 0
    for count in map(int, counts.split()):
        spans.append(slice(start, start := start + count))
    places = [each.start if each.stop > each.start else None for each in spans[:-3]]
    return places, spans[-3:], texts, bool(lse)
