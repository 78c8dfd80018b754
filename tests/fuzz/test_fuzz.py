from unittest import mock

import pytest

from seqweave.layouts.tokens import Tokens, split_evenly
from seqweave.schedule.planner import make_schedule
from tests.fuzz.blocks import blocks
from tests.fuzz.check import check, sw
from tests.fuzz.departures import departures
from tests.fuzz.run import error_of, first_failure, on_real_ranks


def test_random_calls_in_one_process():
    report = first_failure(range(400))
    assert report is None, report


@pytest.mark.parametrize("size", [3, 4])
def test_random_calls_on_real_ranks(pool, size):
    pool.run(size, on_real_ranks, {"seeds": range(1000 * size, 1000 * size + 60), "ranks": size})


def test_ranks_that_depart_at_a_random_call(pool):
    pool.run(3, departures, {"seeds": range(15), "ranks": 3})


@pytest.mark.parametrize("degree", ["ulysses_degree", "ring_degree", "allgather_degree"])
def test_several_replicated_runs_with_nothing_between_them_on_some_ranks(degree):
    context = {"config": sw.ContextParallelConfig(**{degree: 3})}
    shared, own = sw.Layout.replicated(2, 3), sw.Layout.contiguous(1, 3)
    check(sw.Layout.concat(shared, own, shared), backward=True, context=context)
    check(sw.Layout.concat(shared, own), joint=("rear", 2, 2), backward=True, context=context)


def test_a_planted_fault_is_found_and_shrunk_to_a_short_program():
    def by_own_runs(tokens, numbers):
        rank = split_evenly(range(tokens.count), 3).index(numbers)
        return tokens.select([split_evenly(rows, 3)[rank] for rows in tokens.rows])

    make_schedule.cache_clear()
    with mock.patch.object(Tokens, "numbered", by_own_runs):
        report = first_failure(range(3000), ranks=3)
        source = report.partition("Traceback")[0]
        assert "rank" in str(error_of(source)) and len(source) < 600
    make_schedule.cache_clear()
    assert error_of(source) is None


@pytest.mark.ranks(3)
def test_programs_in_a_block():
    blocks(range(100))
