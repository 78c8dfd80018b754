"""One of the benchmark's two ranks: check that all contenders agree, then time them in turns."""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import seqweave as sw
from benchmarks import contenders
from benchmarks.workloads import FORWARD, GAUGE, HEAD_SIZE, WORKLOADS, local_backward, local_forward

FIXED = {
    "ring": sw.ContextParallelConfig(ring_degree=2),
    "Ulysses": sw.ContextParallelConfig(ulysses_degree=2),
}


def check(work, tensors, entries):
    """Against the local kernel on the whole sequence. This also warms every contender up."""
    *inputs, upstream = (tensor.float().transpose(1, 2) for tensor in tensors)
    calls = work.calls(torch.float32)
    out, lse = local_forward(calls, *inputs)
    truths = [out, *local_backward(calls, upstream, *inputs, out, lse)] if work.backward else [out]
    for name, (layout, run) in entries.items():
        for got, truth in zip(run(), truths, strict=True):
            if layout is not None:
                truth = sw.ContextParallel().shard(truth.transpose(1, 2), layout)
                error = (got - truth).norm() / truth.norm()
                if not error < (3e-2 if work.dtype == torch.bfloat16 else 1e-5):
                    raise SystemExit(f"{name} gives another answer: relative error {error:.2g}")


def seconds(run, repeats):
    """Of the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    elapsed = torch.tensor((time.perf_counter() - start) / repeats)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def measure(work, rounds, with_peers):
    torch.manual_seed(0)
    heads = work.heads, work.kv_heads, work.kv_heads, work.heads
    tensors = [torch.randn(1, work.length, each, HEAD_SIZE).to(work.dtype) for each in heads]
    entries = {
        "floor": contenders.floor(work, tensors),
        "seqweave": contenders.seqweave(work, tensors, FIXED["Ulysses"] if work.ulysses else None),
    }
    for name, config in () if work.ulysses else FIXED.items():
        entries[f"seqweave {name}"] = contenders.seqweave(work, tensors, config)
    if with_peers:
        entries |= contenders.peers(work, tensors)
    check(work, tensors, entries)
    runs = {"gauge": (partial(FORWARD, *torch.randn(3, *GAUGE)), 1)}
    runs |= {name: (run, work.repeats) for name, (_, run) in entries.items()}
    times = {name: [] for name in runs}
    for turn in range(rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(*runs[name]))
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("rank", type=int)
    parser.add_argument("rounds", type=int)
    parser.add_argument("peers", type=int)
    parser.add_argument("rows", nargs="+")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    store = dist.FileStore(str(arguments.folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=arguments.rank, world_size=2)
    results = {
        row: measure(WORKLOADS[row], arguments.rounds, arguments.peers) for row in arguments.rows
    }
    (arguments.folder / f"{arguments.rank}.json").write_text(json.dumps(results))
    os._exit(0)  # a peer's mesh keeps gloo's workers alive, and they can abort a normal exit
