import itertools
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqweave as sw
from seqweave.masks.patterns import Pattern
from seqweave.schedule import cost, planner
from seqweave.schedule.counts import counts_of
from seqweave.schedule.stages import AttentionSpec, Strategy
from seqweave.schedule.survey import Survey
from tests.generators import random_config, random_layout, random_mask


def spec_of(layout, mask=None, kv_layout=None, batch=1, heads=8, kv_heads=8):
    placements = layout.placement(), (kv_layout or layout).placement()
    pattern = Pattern() if mask is None else mask.pattern()
    return AttentionSpec(*placements, pattern, batch, heads, kv_heads, 64, 64, 4, 4, gradients=True)


def hosts_of(ranks, each):
    return tuple(rank // each for rank in range(ranks))


def schedules_of(spec, config, *choices):
    strategy = Strategy(config, *choices)
    return [planner.make_schedule.__wrapped__(spec, strategy, rank) for rank in range(config.size)]


def random_case(seed, ranks):
    rng = random.Random(seed)
    batch, kv_heads = rng.randint(1, 3), rng.randint(1, 4)
    heads, keys = kv_heads * rng.randint(1, 3), rng.randint(0, 40 + 2 * ranks)
    queries = rng.choice([keys, keys, rng.randint(0, 60)])
    mask, twin = random_mask(rng, batch, heads, queries, keys)
    layout, kv_layout = random_layout(rng, queries, ranks), random_layout(rng, keys, ranks)
    kv_layout = layout if queries == keys and rng.random() < 0.7 else kv_layout
    spec = spec_of(layout, mask, kv_layout, batch, heads, kv_heads)
    config = random_config(rng, ranks)
    choices = rng.random() < 0.5, rng.randint(1, 3), hosts_of(ranks, rng.choice([2, 3, 4, ranks]))
    with mock.patch("seqweave.schedule.heads._WORTH_HIDING", rng.choice([0, 2**20])):
        return spec, config, schedules_of(spec, config, *choices), twin


def visits(spec, schedule, stages):
    """How often this rank computes each pair."""
    counts = torch.zeros(spec.extent, dtype=torch.int32)
    ratio = spec.heads // spec.kv_heads
    for job in (job for stage in stages for job in stage.jobs):
        rows, columns = job.query.tokens.positions(), job.key.tokens.positions()
        for samples, heads, kv_heads, band in job.tiles:
            i, j = torch.arange(band.top, band.bottom), torch.arange(band.left, band.right)
            inside = (j - i[:, None] >= band.low) & (j - i[:, None] <= band.high)
            assert inside.any(0).all() and inside.any(1).all() and inside.sum() == band.pairs
            own = [job.query.heads[head] for head in heads]
            served = [
                job.key.heads[kv] for kv in kv_heads for _ in range(len(heads) // len(kv_heads))
            ]
            assert [head // ratio for head in own] == served
            part = counts[samples.start : samples.stop, own[0] : own[-1] + 1]
            part[:, :, rows[i][:, None], columns[j]] += inside
    return counts


def named(buffer, piece):
    positions = buffer.tokens.positions().tolist()
    return [positions[row] for rows in piece.rows for row in rows], [
        buffer.heads.start + h for h in piece.heads
    ]


@settings(max_examples=250)
@given(st.integers(0, 2**32), st.sampled_from([1, 2, 3, 3, 4, 4, 6, 6, 8, 12]))
def test_schedules_cover_each_visible_pair_once_and_sends_match_receives(seed, ranks):
    check_case(seed, ranks)


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from([64, 48, 17]))
def test_schedules_hold_for_many_ranks(seed, ranks):
    check_case(seed, ranks)


def check_case(seed, ranks):
    spec, config, schedules, twin = random_case(seed, ranks)
    expected = twin.int()
    if not any(spec.keys.sharded_sizes):  # nothing to share, so each copy of a query is computed
        expected[:, :, [position for run in spec.queries.replicated for position in run]] *= ranks
    for direction in ("forward", "backward"):
        passes = [getattr(schedule, direction) for schedule in schedules]
        assert torch.equal(sum(map(visits, [spec] * ranks, schedules, passes)), expected)
        for stages in zip(*passes, strict=True):
            for rounds in zip(*(stage.fetch + stage.reduce for stage in stages), strict=True):
                assert len({each.method for each in rounds}) == 1
                for routes in zip(*(each.routes for each in rounds), strict=True):
                    recv, send = {}, {}
                    for rank, route in enumerate(routes):
                        recv |= {(p.peer, rank): named(route.buffer, p) for p in route.recv}
                        send |= {(rank, p.peer): named(route.source, p) for p in route.send}
                    assert recv == send

    if config.rotate_method != "allgather":  # every key that travels is used, or passed on
        for stages in (schedule.forward for schedule in schedules):
            routes = [route for stage in stages for each in stage.fetch for route in each.routes]
            jobs = [job for stage in stages for job in stage.jobs]
            for buffer in (r.buffer for r in routes if r.buffer.side == "key" and r.recv):
                bands = [tile.band for job in jobs if job.key is buffer for tile in job.tiles]
                runs = [run for r in routes if r.source is buffer for p in r.send for run in p.rows]
                runs += [range(band.left, band.right) for band in bands]
                assert set(itertools.chain(*runs)) == set(range(buffer.tokens.count))


def total_cost(spec, config, each=2**16, *choices):
    hosts = hosts_of(config.size, each)
    schedules = schedules_of(spec, config, *choices or (True, 1), hosts)
    return [counts_of(spec, schedule, hosts) for schedule in schedules]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("local_first", [False, True])
@pytest.mark.parametrize("hosts", [2, 4])
@pytest.mark.parametrize(
    "degrees", [(1, 16, 1), (1, 1, 16), (1, 4, 4), (2, 8, 1), (1, 16, 1, "allgather")]
)
def test_keys_cross_to_each_host_once(degrees, hosts, local_first, backward):
    spec = spec_of(sw.Layout.zigzag(16 * 8, 16))._replace(gradients=backward)
    config = sw.ContextParallelConfig(*degrees)
    counts = total_cost(spec, config, 16 // hosts, local_first, 1)
    block = 8 * 8 * 2 * 64 * 4
    passes = 3 if backward else 1  # K/V in both directions, and dK/dV
    assert sum(each.between_hosts for each in counts) == 16 * (hosts - 1) * block * passes


def test_twelve_heads_on_eight_ranks_compute_no_padded_head():
    spec = spec_of(sw.Layout.contiguous(64, 8), heads=12, kv_heads=12)
    pairs = [each.pairs for each in total_cost(spec, sw.ContextParallelConfig(8))]
    assert pairs == [2 * 64 * 64] * 4 + [64 * 64] * 4


@pytest.mark.parametrize("layout", [sw.Layout.zigzag(4096, 4), sw.Layout.striped(4096, 4)])
def test_a_causal_ring_stage_is_one_tile(layout):
    for schedule in schedules_of(
        spec_of(layout, sw.Causal()), sw.ContextParallelConfig(ring_degree=4)
    ):
        assert [len(job.tiles) for stage in schedule.forward for job in stage.jobs] == [1] * 4


@pytest.mark.parametrize(("itemsize", "shares"), [(4, [6, 6, 6, 6]), (2, [4, 6, 6, 8])])
def test_local_work_is_shared_by_the_first_and_last_transfers_bytes(itemsize, shares):
    spec = spec_of(sw.Layout.contiguous(4096, 2), heads=12, kv_heads=12)
    spec = spec._replace(itemsize=itemsize)  # gradients return in 4 bytes either way
    for schedule in schedules_of(spec, sw.ContextParallelConfig(ring_degree=2)):
        tiles = [tile for stage in schedule.backward for job in stage.jobs for tile in job.tiles]
        assert [len(tile.heads) for tile in tiles] == shares


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_keys_that_come_in_one_step_hide_behind_more_than_the_local_tile(ranks):
    spec = spec_of(sw.Layout.contiguous(4096 * ranks, ranks), heads=16, kv_heads=16)
    for schedule in schedules_of(spec, sw.ContextParallelConfig(allgather_degree=ranks)):
        # Bytes on the wire for each pair that is computed meanwhile; in one round it would be 1.
        work = [sum(t.pairs for j in stage.jobs for t in j.tiles) for stage in schedule.forward]
        pieces = [[p for r in s.fetch for p in r.routes[0].recv] for s in schedule.forward[1:3]]
        whole = (ranks - 1) * 4096 * 16 / (16 * 4096**2)
        for fetched, cover in zip(pieces, work, strict=False):
            assert sum(piece.size for piece in fetched) / cover < 0.7 * whole


@pytest.mark.parametrize("mask", [sw.SlidingWindow(512), sw.Documents([3000] * 4) & sw.Causal()])
def test_the_few_keys_of_a_sparse_mask_travel_in_one_round(mask):
    spec = spec_of(sw.Layout.from_sizes([7000, 5000]), mask)
    for schedule in schedules_of(spec, sw.ContextParallelConfig(ring_degree=2)):
        for stages in (schedule.forward, schedule.backward):
            assert sum(len(stage.fetch) for stage in stages) == 1


def test_a_striped_layout_of_a_billion_tokens_is_planned_by_arithmetic():
    spec = spec_of(sw.Layout.striped(10**9, 4), sw.SlidingWindow(1000), heads=1, kv_heads=1)
    pairs = sum(each.pairs for each in total_cost(spec, sw.ContextParallelConfig(ring_degree=4)))
    assert pairs == 10**9 * 1001 - 1000 * 1001 // 2


def test_in_training_what_a_rank_holds_does_not_grow_with_the_ranks():
    spec = spec_of(sw.Layout.zigzag(64 * 256, 64), sw.Causal(), heads=4, kv_heads=1)
    strategy = cost.cheapest(spec, None, sw.Cluster(), hosts_of(64, 8))
    own_inputs = 256 * (4 + 2) * 64 * 4
    schedule = planner.make_schedule(spec, strategy, 0)
    assert counts_of(spec, schedule, strategy.hosts).memory <= 8 * own_inputs  # all K/V is 21


def test_the_choice_follows_heads_layout_and_hosts():
    def choice(layout, mask=None, hosts=(0,) * 8, **heads):
        return cost.cheapest(spec_of(layout, mask, **heads), None, sw.Cluster(), hosts).config

    contiguous, zigzag = sw.Layout.contiguous(2**17, 8), sw.Layout.zigzag(2**17, 8)
    assert choice(contiguous, sw.Causal(), heads=32, kv_heads=32).ulysses_degree == 8
    assert choice(zigzag, sw.Causal(), heads=7, kv_heads=1).ulysses_degree == 1
    assert choice(contiguous, sw.SlidingWindow(512), heads=32, kv_heads=8).ulysses_degree == 1
    image, video = sw.Layout.contiguous(4608, 8), sw.Layout.contiguous(32760, 16)
    assert choice(image, heads=24, kv_heads=24).ulysses_degree == 8
    assert choice(video, hosts=hosts_of(16, 8), heads=40, kv_heads=40).mesh_shape == (2, 8)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "striped"])
def test_the_survey_is_near_the_dense_masks_counts(layout):
    lengths, layout = [300, 41, 500, 183], getattr(sw.Layout, layout)(1024, 4)
    number = torch.repeat_interleave(torch.tensor(lengths))
    dense = (number[:, None] == number).tril()
    held = [layout.placement().shard(rank).positions() for rank in range(4)]
    survey = Survey(spec_of(layout, sw.Documents(lengths) & sw.Causal()), edge=0)
    for rank in range(4):
        view, seen = survey.view(rank, 1), [dense[held[rank]][:, keys] for keys in held]
        assert view.pairs == pytest.approx([int(each.sum()) for each in seen], rel=0.05, abs=500)
        assert view.keys == pytest.approx([int(each.any(0).sum()) for each in seen], abs=8)
