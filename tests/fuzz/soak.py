"""Make thousands of calls, each unlike the last, and check that nothing piles up."""

import gc
import random
import sys

import psutil
import torch

import seqweave as sw
from seqweave.cli import launch, output
from tests.generators import random_config, random_layout, random_mask
from tests.reference import compare, inputs

_SAMPLES = 10
_CHECKED_EVERY = 20  # calls; the reference costs more than the call
_ALLOWED_GROWTH = 8e6  # bytes, once the caches have filled


def soak(arguments):
    world, rng, process = sw.ContextParallel(), random.Random(0), psutil.Process()
    torch.manual_seed(0)
    samples = []
    for call in output.progress(range(1, arguments.calls + 1), "soaking", world.rank == 0):
        length = rng.randint(1, 100)
        cp = sw.ContextParallel(rng.choice([random_config(rng, world.size), None]))
        mask, twin = random_mask(rng, 2, 4, length, length, dense=True)
        layout = random_layout(rng, length, world.size)
        if call % _CHECKED_EVERY == 0:
            compare(cp, inputs(length), layout, mask=mask, dense=twin)
        else:
            shards = [cp.shard(tensor, layout).requires_grad_() for tensor in inputs(length)]
            sw.attention(*shards, cp=cp, layout=layout, mask=mask).sum().backward()
        if call % max(arguments.calls // _SAMPLES, 1) == 0:
            gc.collect()
            samples.append(
                (call, process.memory_info().rss, process.num_threads(), process.num_fds())
            )
    worst = world.unshard(torch.tensor([samples]), dim=0).amax(0)
    _, memory, threads, files = (worst[-1] - worst[len(worst) // 3]).tolist()
    flat = memory < _ALLOWED_GROWTH and threads <= 0 and files <= 0
    if world.rank == 0:
        rows = [(str(n), f"{rss / 1e6:.1f} MB", str(t), str(f)) for n, rss, t, f in worst.tolist()]
        output.print_table("The most on any rank", ("calls", "memory", "threads", "files"), rows)
        print("flat" if flat else "NOT FLAT")
    return int(not flat)


def run(arguments):
    return launch.on_ranks(soak, arguments, arguments.ranks)


if __name__ == "__main__":
    parser = launch.Parser(prog="make soak", description=__doc__)
    parser.add_argument("--calls", type=launch.positive, default=5000)
    parser.add_argument("--ranks", type=launch.positive, default=3)
    sys.exit(launch.plainly(run, parser.parse_args()))
