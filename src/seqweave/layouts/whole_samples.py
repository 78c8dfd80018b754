"""Whether to give each rank whole samples, so that attention sends nothing."""

from __future__ import annotations

from seqweave.layouts.balance import TOLERANCE
from seqweave.layouts.tokens import split_evenly
from seqweave.masks.mask import Mask
from seqweave.masks.patterns import Extent, Pattern, planes

_PAIRS_PER_FEATURE = 6  # a token's linear layers cost as much as so many pairs, times the width


def samples_balance(batch: int, length: int, ranks: int, mask: Mask | None, width: int) -> bool:
    """Whether an even split of the batch evens the work, and no sample outweighs a rank's share."""
    if batch < ranks:
        return False
    pattern, pairs = Pattern() if mask is None else mask.structure().pattern(), [0] * batch
    for plane in planes(pattern, Extent(batch, 1, length, length)):
        for sample in plane.samples:
            pairs[sample] += sum(each.pairs for each in plane.bands)
    linear = _PAIRS_PER_FEATURE * width * length
    work = [sum(pairs[n] + linear for n in own) for own in split_evenly(range(batch), ranks)]
    most = (1 + TOLERANCE) / ranks
    return max(work) <= most * sum(work) and max(pairs) <= most * sum(pairs)
