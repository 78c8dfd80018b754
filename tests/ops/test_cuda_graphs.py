"""When a compiled graph's partition is replayed. A stand-in takes the place of CUDA's graphs."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from seqweave import _torch
from seqweave.models.model_steps import Step
from seqweave.ops import cuda_graphs
from tests.reference import inputs, reference

LENGTH = 12


class Model:
    """Its one partition has three calls, and takes the mask's lengths as a tensor on the host."""

    def __init__(self):
        self.cp, self.replays = sw.ContextParallel(timeout=100_000), 0
        self.layout, self.whole = sw.Layout.contiguous(LENGTH, self.cp.size), inputs(LENGTH)
        self.shards = [self.cp.shard(each) for each in self.whole]
        self.partition = cuda_graphs.Partition(self.layers, self.capture)

    def layers(self, given):
        mask = sw.Documents(given.pop())
        with mock.patch.object(_torch.dispatch, "is_observed", lambda: True):  # as when compiled
            settings = {"cp": self.cp, "layout": self.layout, "mask": mask}
            return [sw.attention(*self.shards, **settings) for _ in range(3)]

    def capture(self, function, hidden):
        def replay(given):
            assert not any(isinstance(each, torch.Tensor) for each in given)
            self.replays += 1
            return function(given)

        return replay

    def step(self, first, skips=False):
        with Step(self.cp):
            self.cp._all_gather(torch.ones(1))
            results = [] if skips else self.partition([torch.tensor([first, LENGTH - first])])
        number = torch.arange(LENGTH) < first
        expected = self.cp.shard(reference(*self.whole, number[:, None] == number)[0])
        assert_close(results, [expected] * len(results))


@contextlib.contextmanager
def stand_in(failure=None):
    """Gives what notes the return to a cut at each call."""
    with (
        mock.patch.object(cuda_graphs, "_try_capture", side_effect=failure),
        mock.patch.object(_torch.cuda_graphs, "cut_at") as cut,
    ):
        yield cut


@pytest.mark.ranks(3)
def test_a_graph_serves_only_its_own_mask_and_adds_no_handshake(ranks):
    model = Model()
    channel = model.cp._cp_group.transport.channel
    with stand_in() as cut:
        for first, replays in (5, 0), (5, 1), (7, 0), (7, 1), (7, 1):
            before = model.replays, channel.calls
            model.step(first)
            assert model.replays == before[0] + replays
            assert not replays or channel.calls == before[1] + 2
    assert not cut.called


@pytest.mark.ranks(3)
def test_a_rank_that_skips_a_replay_leaves_no_peer_waiting(ranks):
    model = Model()
    with stand_in():
        model.step(5), model.step(5)
        with pytest.raises(sw.RankMismatchError):
            model.step(5, skips=model.cp.rank == 1)
        assert model.replays == (1 if model.cp.rank == 1 else 2)
        model.step(5)


@pytest.mark.ranks(3)
def test_a_capture_that_fails_on_one_rank_falls_back_there(ranks):
    model = Model()
    fails = model.cp.rank == 1
    with stand_in(RuntimeError("no capture") if fails else None) as cut:
        model.step(5)
        with pytest.warns(match="no capture") if fails else contextlib.nullcontext():
            model.step(5)
        model.step(5)
    assert (cut.call_count, model.replays) == ((1, 0) if fails else (0, 2))


@pytest.mark.ranks(3)
def test_calls_outside_a_model_are_never_replayed(ranks):
    model = Model()
    with stand_in() as cut:
        for _ in range(20):
            model.partition([torch.tensor([5, 7])])
    assert (cut.call_count, model.replays) == (1, 0)


def test_inductor_puts_attention_in_a_partition_until_it_is_told_to_cut():
    from torch._inductor import config, scheduler

    reasons, generate = [], scheduler.Scheduler.codegen

    def watched(self):
        ours = [each for each in self.nodes if getattr(each.node, "op_overload", None)]
        reasons.extend(self.should_partition(each).startswith("custom") for each in ours)
        return generate(self)

    attend, tensors = torch.compile(sw.attention, fullgraph=True), inputs(4)
    with (
        mock.patch.object(scheduler.Scheduler, "codegen", watched),
        mock.patch.object(config._config["custom_should_partition_ops"], "default", []),
        config.patch(force_disable_caches=True, custom_should_partition_ops=[]),
    ):
        attend(*tensors)
        _torch.cuda_graphs.cut_at(cuda_graphs.OP)
        assert_close(attend(*tensors), reference(*tensors)[0])
    assert reasons == [False, True]
