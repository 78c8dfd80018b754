"""The median of noisy ratios, and how far to trust it."""

import math
import statistics
from itertools import accumulate
from typing import NamedTuple


class Ratio(NamedTuple):
    """A median with its 95% confidence interval, which is unbounded below six samples."""

    median: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, samples):
        # Each sample falls below the true median as a coin does, whatever the noise looks like.
        ordered, count = sorted(samples), len(samples)
        tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
        place = sum(tail <= 0.025 for tail in tails)
        ends = (ordered[place - 1], ordered[-place]) if place else (None, None)
        return cls(statistics.median(ordered), *ends)

    def __str__(self):
        interval = "" if self.low is None else f" ({self.low:.2f} to {self.high:.2f})"
        return f"{self.median:.2f}{interval}"
