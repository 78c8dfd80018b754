"""What one rank of 8 asks of an H100, held to the most that is allowed."""

import math

import pytest

from benchmarks.counts import WORK, Counted, count

ANY = math.inf
MOST = {
    "image, Ulysses": Counted(1, 5, 4.1, 2, 3.55, 600),
    "image, automatic": Counted(1, 5, 4.1, 2, 3.55, 600),
    "image, 4,603 tokens and 20 heads": Counted(1, 5, 4.1, 2, 3.65, 650),
    "video, Ulysses": Counted(5, 20, 4.1, 10, 3.55, 2000),
    "200 causal documents, Ulysses, with backward": Counted(8, 32, 7, 16, 4.45, 3000),
    "causal, zigzag ring, with backward": Counted(26, ANY, ANY, 35, 7.75, ANY),
    "decode": Counted(1, 12, ANY, 1, ANY, 600),
}


@pytest.mark.parametrize("name", WORK)
def test_counts(name):
    counted = count(WORK[name])
    assert all(0 < got <= most for got, most in zip(counted, MOST[name], strict=True)), counted
