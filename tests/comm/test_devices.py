"""What only GPUs would show, with stand-ins for them."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqweave as sw
from seqweave.comm import process_groups
from seqweave.comm.buffers import BufferPool
from tests.reference import inputs


def test_a_buffer_is_not_reused_on_another_stream():
    pool, device, addresses = BufferPool(), torch.device("cpu"), []
    for stream in (1, 1, 2):
        with mock.patch("seqweave.comm.buffers._stream_id", return_value=stream):
            addresses.append(buffer := pool.take(64, device))
            pool.give_back(buffer)
    first, again, other = (each.data_ptr() for each in addresses)
    assert first == again != other


@pytest.mark.parametrize("ranks", [4, 16])
def test_a_ring_takes_turns_with_a_few_buffers_over_all_its_calls(ranks):
    take, buffers = BufferPool.take, []

    def watched(*arguments):
        buffers.append(take(*arguments))  # kept alive, as `recordStream` would
        return buffers[-1]

    with process_groups.pretending(1, ranks), mock.patch.object(BufferPool, "take", watched):
        config = sw.ContextParallelConfig(ring_degree=ranks)
        cp = sw.ContextParallel(config, check=False, cluster=sw.Cluster(ranks))
        for mode in (torch.inference_mode, torch.enable_grad, torch.enable_grad):
            with mode():
                shards = [each.requires_grad_() for each in inputs(4)]
                out = sw.attention(*shards, cp=cp, layout=sw.Layout.contiguous(4 * ranks, ranks))
                if out.requires_grad:
                    out.sum().backward()
    assert len(buffers) == 14 * (ranks - 1)
    assert len({each.data_ptr() for each in buffers}) <= 5


def test_a_fake_group_needs_the_check_off():
    with process_groups.pretending(0, 2), pytest.raises(ValueError, match="pass check=False"):
        sw.ContextParallel()


@pytest.mark.parametrize("cluster", ["8xB200", 8, {"flops": 1}])
def test_an_unknown_cluster_is_refused(cluster):
    with pytest.raises(ValueError, match="a Cluster or one of 8xH100"):
        sw.ContextParallel(cluster=cluster)
    with pytest.raises(ValueError, match="flops must be"):
        sw.Cluster(flops=float("nan"))


@pytest.mark.ranks(2)
def test_ranks_that_plan_for_other_clusters_are_told():
    cp = sw.ContextParallel(cluster=["8xH100", None][dist.get_rank()])
    with pytest.raises(sw.RankMismatchError, match="cluster: "):
        sw.attention(*inputs(4), cp=cp)


def test_inductor_keeps_communication_out_of_cuda_graphs_on_any_thread():
    from torch._inductor import config, scheduler

    reasons, generate = {}, scheduler.Scheduler.codegen

    def watched(self):
        for node in self.nodes:
            if op := getattr(node.node, "op_overload", None):
                reasons[op.name()] = self.should_partition(node)
        return generate(self)

    with (
        mock.patch.object(scheduler.Scheduler, "codegen", watched),
        config.patch(force_disable_caches=True),
        ThreadPoolExecutor(1) as autograd,
    ):
        out = torch.compile(sw.attention, fullgraph=True)(*(t.requires_grad_() for t in inputs(4)))
        autograd.submit(out.backward, out.detach()).result()
    for name in ("seqweave::attention", "seqweave::attention_backward"):
        assert reasons[name].startswith("custom partition op")
