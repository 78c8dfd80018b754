"""A repeated call skips the checks and the executor's loop, but only while nothing has changed."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from seqweave.ops.all_reduce import all_reduce_op
from seqweave.ops.attention import executor, op
from tests.reference import causal, inputs, reference

pytestmark = pytest.mark.ranks(3)
LENGTH = 12


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def context(degree="ulysses_degree"):
    config = sw.ContextParallelConfig(**{degree: 3}, rotate_method="allgather")
    return sw.ContextParallel(config, cluster="8xH100")


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", ["ulysses", "zigzag", "allgather", "decode"])
def test_a_repeat_is_replayed_on_its_own_values(ranks, kind, batch):
    cp = context("allgather_degree" if kind == "allgather" else "ulysses_degree")
    keys = (sw.Layout.zigzag if kind == "zigzag" else sw.Layout.contiguous)(LENGTH, ranks)
    rows = sw.Layout.replicated(1, ranks) if kind == "decode" else keys
    with spy(executor.Forward, "run") as loop, spy(op, "run") as checked:
        for seed in range(3):
            generator = torch.Generator().manual_seed(seed)
            query, key, value = torch.randn(3, batch, LENGTH, 12, 4, generator=generator).double()
            query, is_causal = query[:, : rows.length], kind == "zigzag"
            shards = cp.shard(query, rows), cp.shard(key, keys), cp.shard(value, keys)
            out = sw.attention(*shards, cp=cp, layout=rows, kv_layout=keys, is_causal=is_causal)
            expected, _ = reference(query, key, value, causal(LENGTH) if is_causal else None)
            assert_close(out, cp.shard(expected, rows))
    assert loop.call_count == checked.call_count == 1


def test_whatever_changes_after_a_replay_is_noticed(ranks):
    cp, layout = context(), sw.Layout.contiguous(LENGTH, ranks)
    whole = inputs(LENGTH, heads=12, kv_heads=12)
    own = partial(cp.shard, layout=layout)
    shards, expected = [own(each) for each in whole], own(reference(*whole)[0])
    attend = partial(sw.attention, cp=cp, layout=layout)
    attend(*shards), attend(*shards)

    assert_close(attend(*shards, scale=2.0), own(reference(*whole, scale=2.0)[0]))
    assert_close(attend(*shards, is_causal=True), own(reference(*whole, causal(LENGTH))[0]))
    for left in 1, 1, 4:
        band = causal(LENGTH).triu(-left)
        assert_close(attend(*shards, mask=sw.SlidingWindow(left)), own(reference(*whole, band)[0]))
    assert attend(shards[0].clone().requires_grad_(), *shards[1:]).requires_grad
    singles = [each.float() for each in shards]
    assert_close(attend(*singles), expected.float())
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(*singles).dtype == torch.bfloat16
    with cp.record() as record:
        attend(*shards)
    assert len(record.transfers) == 2 and len(record.kernel_calls) == 1
    with pytest.raises(ValueError, match="scale"):
        attend(*shards, scale="2")
    with pytest.raises(sw.RankMismatchError, match="scale"):
        attend(*shards, scale=None if cp.rank else 2.0)  # both are known
    assert_close(attend(*shards), expected)


@pytest.mark.parametrize("count", [0, 5, 3 * 400, 3 * 400 + 1])
def test_a_sum_over_the_ranks_of_any_size_and_strides(ranks, count):
    cp, values = sw.ContextParallel(), torch.arange(2.0 * count)[::2]
    for tensor in values, torch.ones(()).expand(count):
        assert_close(all_reduce_op(tensor, cp._handle), ranks * tensor)
    assert_close(all_reduce_op(values * cp.rank, cp._handle), 3 * values)
