import contextlib
import json
import os
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

import seqweave as sw
from seqweave.backends.kernels.cpu_flash import CpuFlash
from tests import network
from tests.ops.faulty_rank import TIMEOUT
from tests.reference import compare, inputs

PATIENCE = 240  # seconds; only a hang takes so long


@contextlib.contextmanager
def started(command, **environment):
    with subprocess.Popen(command, env=os.environ | environment) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()


@contextlib.contextmanager
def job(size, *words):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    command = [sys.executable, "-m", *words]
    world = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    world["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # as under torchrun, no rank holds the store
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(started(command, RANK=str(n), **world)) for n in range(size)]


def check_report(folder, rank):
    report = json.loads((folder / f"{rank}.json").read_text())
    (error, seconds), (refusal, _) = report["error"], report["refusal"]
    assert error.startswith(("forward", "backward")) and f"rank {rank} lost rank" in error
    assert seconds < TIMEOUT + 10  # the contract's bound, with room for a busy machine
    assert "takes no more calls" in refusal
    return report


@pytest.mark.parametrize("direction", ["forward", pytest.param("backward", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_the_others_raise_and_exit_normally_when_a_rank_is_lost(tmp_path, fault, direction):
    with job(3, "tests.ops.faulty_rank", fault, direction, tmp_path) as ranks:
        assert [ranks[n].wait(PATIENCE) for n in (0, 2)] == [0, 0]
    errors = [check_report(tmp_path, rank)["error"][0] for rank in (0, 2)]
    assert any("lost rank 1" in error for error in errors)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.parametrize("starter", ["caller", "seqweave"])
def test_no_gloo_worker_is_left_to_abort_the_interpreters_shutdown(tmp_path, starter):
    with job(2, "tests.ops.leaving_rank", starter, tmp_path) as ranks:
        assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["workers"] == 0
        assert "the process is exiting" in report["refusal"]


def run_on_two_hosts(folder, script):
    """Two ranks on each, until all four have written their report."""
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(network.two_hosts())
        except network.Unavailable as reason:
            pytest.skip(str(reason))
        for number, host in enumerate(hosts):
            torchrun = (
                f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --node-rank {number}"
            )
            words = f"{torchrun} --master-addr {hosts[0].address} -m {script}".split()
            command = host.command(sys.executable, *words, folder)
            stack.enter_context(started(command))
        # The launchers themselves wait for each other across the cut, so watch the ranks.
        deadline = time.monotonic() + PATIENCE
        while len([file for file in folder.glob("*.json") if file.stat().st_size]) < 4:
            assert time.monotonic() < deadline
            time.sleep(0.2)


@pytest.mark.slow
def test_two_hosts_get_each_block_once_and_run_a_hybrid_until_their_link_is_cut(tmp_path):
    run_on_two_hosts(tmp_path, "tests.ops.faulty_rank cut backward")
    for rank in range(4):
        report = check_report(tmp_path, rank)
        assert report["hosts"] == [0, 0, 2, 2]
        # Four blocks of K/V in forward; in backward those again, and their gradients.
        assert report["blocks across"] == pytest.approx([4, 12, 4, 12], rel=0.1)


@pytest.mark.ranks(3)
def test_a_skipped_call_ends_at_the_timeout_and_a_new_context_works(ranks):
    dist.barrier()
    cp = sw.ContextParallel(timeout=3)
    if cp.rank == 1:
        dist.barrier()
    with pytest.raises(sw.CommunicationError, match="forward, comparing the ranks' arguments"):
        sw.attention(*inputs(4), cp=cp)
    if cp.rank != 1:
        dist.barrier()
    dist.barrier()
    compare(sw.ContextParallel(timeout=3), inputs(9), sw.Layout.zigzag(9, ranks))


@pytest.mark.ranks(3)
def test_an_error_inside_one_ranks_kernel_reaches_the_others_before_the_timeout(ranks):
    cp = sw.ContextParallel(sw.ContextParallelConfig(ring_degree=ranks), timeout=100_000)
    sw.attention(*inputs(4), cp=cp)
    with contextlib.ExitStack() as stack:
        if cp.rank == 1:
            stack.enter_context(mock.patch.object(CpuFlash, "forward", side_effect=MemoryError))
        told = pytest.raises(sw.CommunicationError, match=r"rank 1, which gave up: .*MemoryError")
        with pytest.raises(MemoryError) if cp.rank == 1 else told:
            for _ in range(2):
                sw.attention(*inputs(4), cp=cp)
    dist.barrier()
