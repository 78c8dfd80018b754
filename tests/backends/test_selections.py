"""Picked rows are the same however their buffer lies in memory."""

import itertools

import pytest
import torch

from seqweave.backends.selections import Picked


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_picks_from_any_order_of_dimensions(batch, order):
    buffer = torch.empty_permuted((batch, 7, 4, 2), (*order, 3)).normal_()
    samples, tokens = [batch - 1, 0], [[6, 0, 3], [2, 2, 5]]
    picked = Picked(torch.tensor(samples)[:, None], torch.tensor(tokens), range(1, 3))
    values = buffer.tolist()
    expected = [[values[b][t][1:3] for t in row] for b, row in zip(samples, tokens, strict=True)]
    assert picked.take(buffer).tolist() == expected
