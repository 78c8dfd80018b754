"""The arithmetic of owners, against a tensor that lists the owner of every element."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from seqweave.sharded import runs

owners = st.lists(st.integers(0, 2), min_size=1, max_size=8)


def runs_of(owners):
    return runs.join((owner, 1) for owner in owners)


def listed(owned):
    return [rank for rank, count in owned for _ in range(count)]


def spread(owners, dim, shape):
    return torch.tensor(owners).view([-1] + [1] * (len(shape) - dim - 1)).expand(shape)


@given(owners, st.integers(0, 8), st.integers(0, 8))
def test_a_cut_keeps_the_owners(owners, start, stop):
    assert listed(runs.cut(runs_of(owners), start, stop)) == owners[start:stop]


@given(owners)
def test_the_layout_places_each_token_with_its_owner(owners):
    placement = runs.layout(runs_of(owners), 3).placement()
    for rank in range(3):
        expected = [at for at, owner in enumerate(owners) if owner == rank]
        assert placement.shard(rank).positions().tolist() == expected


@given(owners, st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.data())
def test_a_reshape_is_followed_exactly_when_a_dimension_decides_the_owner(
    owners, repeats, outer, inner, data
):
    owners = owners * repeats
    before, after = (outer, len(owners), inner), []
    for _ in range(2):
        rest = math.prod(before) // math.prod(after)
        after.append(data.draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
    after = (*after, math.prod(before) // math.prod(after))
    truth = spread(owners, 1, before).reshape(after)
    if found := runs.reshape(runs_of(owners), 1, before, after):
        assert torch.equal(spread(listed(found[1]), found[0], after), truth)
    else:
        rows = [truth.movedim(dim, 0).flatten(1) for dim in range(3)]
        assert not any((each == each[:, :1]).all() for each in rows)
