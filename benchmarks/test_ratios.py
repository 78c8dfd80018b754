"""The arithmetic by which the benchmark states its intervals."""

import pytest

from benchmarks.ratios import Ratio


@pytest.mark.parametrize(
    ("count", "low", "high"),  # the sign test's published ranks
    [(1, None, None), (5, None, None), (6, 1, 6), (9, 2, 8), (25, 8, 18), (100, 40, 61)],
)
def test_a_medians_interval_has_the_sign_tests_ranks(count, low, high):
    assert Ratio.of(range(count, 0, -1)) == ((count + 1) / 2, low, high)
