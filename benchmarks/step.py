"""What a whole step of a model costs the host: its collectives, and its CPU time."""

import argparse
import statistics
import time
from unittest import mock

import diffusers
import torch

import seqweave as sw
from seqweave.cli import output
from seqweave.comm.process_groups import pretending
from tests.pool import Pool
from tests.zoo.steps import FRAMES, IMAGE, autoencoder, decoding, flux, host_collectives, training

RANKS, RANK, WARM_UP = 8, 3, 3
COUNTED = {
    "FLUX forward": flux,
    "Llama, a training step": training,
    "Llama, a decode step": decoding,
    f"Wan's autoencoder, {FRAMES} frames": autoencoder,
}


def print_counts():
    """On real ranks, since a fake group has none to compare with."""
    rows = [
        (name, str(host_collectives(make(sw.enable_parallelism))), "4")
        for name, make in COUNTED.items()
    ]
    if torch.distributed.get_rank() == 0:
        title = "Collectives on the host in a repeated step, with default settings"
        output.print_table(title, ("step", "collectives", "at most"), rows)


def ours(model):
    sw.enable_parallelism(model, sw.ContextParallel(check=False, cluster="8xH100"))


def theirs(model):
    with mock.patch.object(torch.accelerator, "device_count", lambda: 1):  # it divides by that
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=RANKS))


def plain(model):
    pass


# Our step, the one that it is held against, and the bound on their ratio.
TIMED = {
    "flux": ("FLUX over diffusers' Ulysses, eager", lambda: (flux(ours), flux(theirs)), "1.4"),
    "compiled": (
        "the same, blocks compiled with aot_eager",
        lambda: (flux(ours, True), flux(theirs, True)),
        "1.0",
    ),
    "decode": (
        "Llama over the plain model, a decode step",
        lambda: (decoding(ours), decoding(plain, IMAGE // RANKS)),
        "2.2",
    ),
    "training": (
        "the same, a training step",
        lambda: (training(ours), training(plain, IMAGE // RANKS)),
        "",
    ),
}


def seconds(step):
    start = time.thread_time()
    step()
    return time.thread_time() - start


def timed_row(name, rounds):
    title, make, bound = TIMED[name]
    steps = make()
    times = [[seconds(step) for step in steps] for _ in range(WARM_UP + rounds)][WARM_UP:]
    medians = (output.time_name(statistics.median(each)) for each in zip(*times, strict=True))
    return title, *medians, f"{statistics.median(a / b for a, b in times):.2f}", bound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["counts", *TIMED], default=["counts", *TIMED])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if "counts" in arguments.only:
        (pool := Pool()).run(2, print_counts, {})
        pool.stop()
    if names := [name for name in arguments.only if name in TIMED]:
        with pretending(RANK, RANKS):
            rows = [timed_row(name, arguments.rounds) for name in names]
        title = f"The thread's CPU time for rank {RANK} of {RANKS}, on a fake process group"
        output.print_table(title, ("step", "ours", "other", "ratio", "at most"), rows)


if __name__ == "__main__":
    from benchmarks import step  # so that workers find the functions by name

    step.main()
