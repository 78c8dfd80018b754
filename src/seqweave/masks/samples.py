"""A mask for some of a batch's samples."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from seqweave.encoding import freeze, handle_of, target_of
from seqweave.host_copies import upload
from seqweave.masks.expressions import ragged_rows, slots
from seqweave.masks.mask import Mask, MaskMod


def of_samples(mask: Mask, samples: Tensor) -> Mask | None:
    """`samples` are int64 on the CPU. None for a function in a graph, which cannot be wrapped."""
    data = list(mask.data)
    for word, slot in slots(mask.spec):
        if word in ("documents", "spans"):
            data[slot] = _some_rows(data[slot], samples)
        elif word in ("function", "traced"):
            if torch.compiler.is_compiling():
                return None
            data[slot] = handle_of(partial(_shifted, target_of(data[slot]), samples))
        elif word in ("dense", "padding", "blocks") and data[slot].ndim == 4:
            whole = data[slot]
            if whole.size(0) != 1:
                data[slot] = whole.index_select(0, upload(samples, whole.device))
    return Mask(mask.spec, tuple(data))


def _shifted(function: MaskMod, samples: Tensor, sample: Tensor, *others: Tensor) -> Tensor:
    return function(upload(samples, sample.device)[sample], *others)


@torch.library.custom_op("seqweave::some_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _some_rows(ragged: Tensor, samples: Tensor) -> Tensor:
    """Padded to the old size, which a graph must know beforehand."""
    rows = list(ragged_rows(freeze(ragged)))
    rows = rows if len(rows) == 1 else [rows[each] for each in samples.tolist()]
    values = [len(rows), *map(len, rows), *[each for row in rows for each in row]]
    return ragged.new_tensor(values + [0] * (len(ragged) - len(values)))


_some_rows.register_fake(lambda ragged, samples: torch.empty_like(ragged))
