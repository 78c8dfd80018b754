"""A step's handshakes, and ranks that fall out of step: after an error, or with two threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqweave as sw
from tests.reference import inputs, reference
from tests.zoo import steps


def batch(cp, seed):
    """This rank's shards of a batch, and its rows of the right output."""
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randn(3, 1, 4 * cp.size, 2, 8, dtype=torch.float64, generator=generator)
    return [cp.shard(tensor) for tensor in whole], cp.shard(reference(*whole)[0])


@contextlib.contextmanager
def forward_pass(cp):
    cp._open_forward()
    try:
        yield
        cp._close_forward()
    except BaseException as error:
        cp._fail_forward(error)
        raise


@pytest.mark.ranks(3)
@pytest.mark.parametrize("layer", [0, 1, 2])
@pytest.mark.parametrize("failing", [{1}, {0, 2}, {0, 1, 2}])
def test_an_error_in_a_forward_reaches_every_rank_and_the_next_is_right(ranks, layer, failing):
    cp = sw.ContextParallel(timeout=100_000)
    for step in range(2):
        with pytest.raises((MemoryError, sw.RankMismatchError)) as caught, forward_pass(cp):
            for index in range(3):
                if index == layer and cp.rank in failing:
                    raise MemoryError("no room")
                if index < 2:
                    sw.attention(*batch(cp, step)[0], cp=cp)
        if cp.rank not in failing:
            assert f"rank {min(failing)} raised MemoryError('no room')" in str(caught.value)
    assert cp._all_gather(torch.tensor(cp.rank)).tolist() == [0, 1, 2]  # as a handler might
    with forward_pass(cp):
        shards, expected = batch(cp, 2)
        assert_close(sw.attention(*shards, cp=cp), expected)


@pytest.mark.ranks(3)
def test_a_rank_that_skips_its_backward_does_not_mix_batches(ranks):
    cp = sw.ContextParallel(timeout=100_000)
    for step in range(3):
        shards, expected = batch(cp, step)
        with forward_pass(cp):
            out = sw.attention(*(shard.requires_grad_() for shard in shards), cp=cp)
        assert_close(out, expected)
        if step > 0:
            out.sum().backward()
        elif cp.rank != 1:
            with pytest.raises(sw.RankMismatchError, match="rank 1 has left this step"):
                out.sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["flux", "training", "decoding", "autoencoder"])
def test_a_repeated_step_of_a_model_has_few_collectives_on_the_host(ranks, name):
    short = {"frames": 9} if name == "autoencoder" else {}
    assert 0 < steps.host_collectives(getattr(steps, name)(sw.enable_parallelism, **short)) <= 4


@pytest.mark.ranks(3)
def test_a_call_outside_a_model_keeps_its_own_handshake(ranks):
    cp = sw.ContextParallel()
    shards, _ = batch(cp, 0)
    for _ in range(2):
        with forward_pass(cp):
            sw.attention(*shards, cp=cp), sw.attention(*shards, cp=cp)
    assert steps.host_collectives(lambda: [sw.attention(*shards, cp=cp) for _ in range(5)]) == 5


@pytest.mark.ranks(3)
def test_a_difference_that_leaves_the_sizes_alone_is_named_by_the_end_of_the_step(ranks):
    cp = sw.ContextParallel(timeout=100_000)
    shards, _ = batch(cp, 0)
    one, keys = sw.Layout.replicated(1, 3), sw.Layout.contiguous(12, 3)

    def decode(window):
        with forward_pass(cp):
            for mask in sw.SlidingWindow(9), sw.SlidingWindow(window):
                query, key, value = shards
                sw.attention(query[:, :1], key, value, cp=cp, layout=one, kv_layout=keys, mask=mask)

    assert steps.host_collectives(lambda: decode(5)) == 2
    with pytest.raises(sw.RankMismatchError, match=r"mask: .* on ranks 0, 2; .* on rank 1"):
        decode(5 + cp.rank % 2)


@pytest.mark.ranks(3)
def test_a_rank_that_waits_for_its_device_learns_that_a_peer_is_lost(ranks):
    cp, aborted = sw.ContextParallel(group=dist.new_group()), threading.Event()
    shards, layout = batch(cp, 0)[0], sw.Layout.contiguous(12, 3)
    channel = cp._cp_group.transport.channel
    channel.device_channels["a stand-in"] = SimpleNamespace(close=lambda failed: aborted.set())

    def step(lost):
        with forward_pass(cp):
            for _ in range(2):
                sw.attention(*shards, cp=cp, layout=layout)
            dist.barrier()
            if cp.rank == lost:
                channel.abandon("it is lost")
            assert lost is None or aborted.wait(60)  # as a device waits for its transfers

    step(None)
    with pytest.raises(sw.CommunicationError, match="lost"):
        step(1)
    dist.barrier()


def two_streams(contexts, calls=40):
    """Each thread's right results and errors. A wrong result fails the test."""

    def stream(number):
        right, errors = 0, []
        for call in range(calls):
            shards, expected = batch(contexts[number], 1000 * number + call)
            try:
                assert_close(sw.attention(*shards, cp=contexts[number]), expected)
                right += 1
            except sw.CommunicationError as error:
                errors.append(str(error))
        return right, errors

    start = threading.Barrier(2)
    with ThreadPoolExecutor(2, thread_name_prefix="stream", initializer=start.wait) as threads:
        return list(threads.map(stream, range(2)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shared", [False, True])
def test_two_threads_on_one_group_are_refused(ranks, shared):
    first = sw.ContextParallel(timeout=100_000)
    results = two_streams([first, first if shared else sw.ContextParallel(timeout=100_000)])
    assert any("two threads" in error for _, errors in results for error in errors)
    dist.barrier()


@pytest.mark.ranks(3)
def test_a_second_thread_cannot_open_a_call_while_the_first_is_comparing(ranks):
    """Its handshake would meet the peers' follow-up to the first, and gloo would abort."""
    cp = sw.ContextParallel(timeout=100_000)
    group = cp._cp_group
    first = group.propose({"operation": "first", "differs": cp.rank}, None, (0, 0))
    with pytest.raises(sw.CommunicationError, match="two threads"):
        if cp.rank == 0:
            with ThreadPoolExecutor(1) as second:
                second.submit(sw.attention, *inputs(4), cp=cp).result()
        first.wait()
    dist.barrier()


@pytest.mark.ranks(3)
def test_threads_that_take_turns_in_another_order_on_each_rank_are_refused(ranks):
    cp = sw.ContextParallel(timeout=100_000)
    with ThreadPoolExecutor(1, "a") as a, ThreadPoolExecutor(1, "b") as b:
        for threads in (a, b):
            threads.submit(int).result()
        with pytest.raises(sw.CommunicationError, match="two threads"):
            (a if cp.rank else b).submit(sw.attention, *inputs(4), cp=cp).result()
    dist.barrier()


@pytest.mark.ranks(3)
def test_two_threads_with_a_group_each_are_right(ranks):
    contexts = [sw.ContextParallel(group=dist.new_group()) for _ in range(2)]
    assert two_streams(contexts, calls=10) == [(10, [])] * 2


@pytest.mark.ranks(3)
def test_the_first_rank_may_call_from_a_new_thread_for_each_request(ranks):
    cp = sw.ContextParallel()
    for request in range(3):
        shards, expected = batch(cp, request)
        with ThreadPoolExecutor(1) as server:
            call = server.submit(sw.attention, *shards, cp=cp) if cp.rank == 0 else None
            assert_close(call.result() if call else sw.attention(*shards, cp=cp), expected)
