"""`make fuzz`: random attention calls, steps from which ranks depart, and programs in a block."""

import argparse
import gc
import multiprocessing
import os
import sys
import traceback

import torch

from tests.fuzz.blocks import blocks
from tests.fuzz.departures import STEPS, departures
from tests.fuzz.programs import Draws, program, shrunk
from tests.pool import Pool

_BATCH = 250  # calls that a worker takes at a time


def error_of(source):
    try:
        exec(source, {})
    except Exception as error:
        return error
    return None


def start_worker():
    torch.set_num_threads(1)
    gc.freeze()  # or the collector would walk through all of torch again and again
    gc.set_threshold(50_000)


def first_failure(seeds, **options):
    """The shrunk program and its error, for the first of these seeds whose call fails."""
    for seed in seeds:
        if error := error_of(program(draws := Draws(seed=seed), **options)):
            source = minimal(draws.made, type(error), options)
            report = traceback.format_exception(error_of(source) or error, limit=-3)
            return f"# seed {seed}\n{source}\n{''.join(report)}"
    return None


def minimal(numbers, kind, options):
    passing = set()

    def fails(numbers):
        source = program(Draws(numbers), **options)
        if source not in passing and type(error_of(source)) is not kind:
            passing.add(source)
        return source not in passing

    return program(Draws(shrunk(numbers, fails)), **options)


def on_real_ranks(seeds, ranks):
    for seed in seeds:
        source = program(Draws(seed=seed), ranks)
        if error := error_of(source):
            raise AssertionError(f"seed {seed} on real ranks:\n{source}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="with all ranks in one process")
    parser.add_argument("--real", type=int, default=1000, help="further calls, on gloo ranks")
    parser.add_argument("--departures", type=int, default=300, help="runs of steps, on gloo ranks")
    parser.add_argument("--blocks", type=int, default=2000, help="a tenth as many are compiled")
    parser.add_argument("--seed", type=int, default=0, help="the first call's")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.calls)
    batches = [seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH)]
    with multiprocessing.get_context("forkserver").Pool(arguments.workers, start_worker) as workers:
        reports = workers.imap(first_failure, batches)
        for batch, report in zip(batches, reports, strict=True):
            if report:
                return report
            if batch is batches[-1] or (batch.stop - seeds.start) % (20 * _BATCH) == 0:
                print(f"{batch.stop - seeds.start:,} calls passed", flush=True)
    pool, more = Pool(), range(seeds.stop, seeds.stop + arguments.real)
    for ranks, share in ((3, more[::2]), (4, more[1::2])):
        keywords = {"seeds": share, "ranks": ranks}
        pool.run(ranks, on_real_ranks, keywords)
    print(f"{len(more):,} calls on real ranks passed", flush=True)
    runs = range(arguments.seed, arguments.seed + arguments.departures)
    for ranks, share in ((3, runs[::2]), (4, runs[1::2])):
        pool.run(ranks, departures, {"seeds": share, "ranks": ranks})
    print(f"{len(runs) * STEPS:,} steps with ranks that depart passed", flush=True)
    programs = range(arguments.seed, arguments.seed + arguments.blocks)
    pool.run(3, blocks, {"seeds": programs})
    pool.run(2, blocks, {"seeds": programs[: len(programs) // 10], "compiled": True})
    pool.stop()
    print(f"{len(programs):,} programs in a block passed, and {len(programs) // 10:,} compiled")
    return 0


if __name__ == "__main__":
    from tests.fuzz import run  # so that workers find the functions by name

    sys.exit(run.main())
