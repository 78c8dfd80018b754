"""Score a text with a language model in one process, then across ranks, and compare."""

import argparse
import math
import sys
import time
from typing import NamedTuple

import pretrained
import torch
import torch.distributed as dist
from text_file import read_text

import seqweave as sw
from seqweave.cli import launch
from seqweave.comm.device_channel import backends_of
from seqweave.models.costs import StepCost, peak_memory
from seqweave.schedule.clusters import CLUSTERS

TOLERANCE = 1e-4  # of the largest logit: float32 rounding through a few dozen layers


def prepare(arguments: argparse.Namespace) -> int:
    arguments.content = read_text(arguments.text)
    arguments.model = pretrained.fetch(arguments.model)
    return launch.on_ranks(compare, arguments, arguments.ranks)


@torch.no_grad()
def compare(arguments: argparse.Namespace) -> int:
    cp = sw.ContextParallel(cluster=arguments.cluster)
    model, tokenizer = pretrained.load(arguments.model)
    model.to(launch.local_device())
    ids = tokenizer(arguments.content, truncation=True, max_length=arguments.tokens).input_ids
    if len(ids) < 2:
        raise ValueError("scoring takes at least 2 tokens; pass a longer text")
    pretrained.check_length(model, len(ids))
    ids = torch.tensor([ids], device=model.device)

    if cp.rank == 0:
        threads = torch.get_num_threads()
        name = arguments.model or "Random weights"
        device = name_of(model.device)
        print(f"{name}: {ids.numel():,} tokens on {device}, {threads} thread(s) a process")
        alone = score(model, ids, cp)
        print(row("1 process", alone, [alone.peak]), flush=True)
    if cp.size > 1:
        dist.barrier()

    sw.enable_parallelism(model, cp, sharded_outputs=True)  # each rank keeps its own logits
    shared = score(model, ids, cp)
    logits = shared.logits.contiguous().cpu().numpy()  # all ranks gather them, to compare
    figures = torch.tensor([[shared.peak, shared.record.bytes_sent]], dtype=torch.float64)
    peaks, sent = cp.unshard(figures, dim=0).T.tolist()
    if cp.rank > 0:
        return 0
    difference = (torch.from_numpy(logits) - alone.logits.cpu()).abs_().max()
    allowed = TOLERANCE * alone.logits.abs().max().cpu()
    calls, rounds = shared.record.kernel_calls, shared.record.transfers
    print(row(f"{cp.size} ranks", shared, peaks))
    print(f"Speed-up: {alone.seconds / shared.seconds:.2f}x")
    backend = backends_of(dist.group.WORLD)[model.device.type]
    print(f"Sent by all ranks: {int(sum(sent)):,} bytes, over {backend}")
    kernels = ", ".join(sorted({call.backend for call in calls}))
    planned = f", planned for {arguments.cluster}" if arguments.cluster else ""
    print(f"Rank 0: {len(calls)} calls of {kernels} and {len(rounds)} rounds{planned}")
    print(f"Largest logit difference: {difference:.1e} (allowed: {allowed:.1e})")
    same = difference <= allowed and abs(shared.loss - alone.loss) <= allowed
    print("The results match." if same else "The results DIFFER.")
    return 0 if same else 1


class Score(NamedTuple):
    loss: float
    logits: torch.Tensor
    seconds: float
    peak: int  # bytes, beyond the weights
    record: object


def score(model, ids: torch.Tensor, cp: sw.ContextParallel) -> Score:
    """One run shows the memory, and another is timed."""
    model(ids[:, :16], use_cache=False)  # a kernel checks itself at its first use
    with peak_memory(cost := StepCost(), ids.device):
        model(ids, labels=ids, use_cache=False)
    start = time.perf_counter()
    with cp.record() as record:
        output = model(ids, labels=ids, use_cache=False)
        loss = output.loss.item()  # which waits for the device
    return Score(loss, output.logits, time.perf_counter() - start, cost.memory, record)


def name_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else torch.get_device_module(device).get_device_name()


def row(label: str, result: Score, peaks: list[float]) -> str:
    memory = ", ".join(f"{peak / 2**20:.2f} MiB" for peak in peaks)
    figures = f"perplexity {math.exp(result.loss):.4f}   {result.seconds:6.2f} s"
    return f"  {label:<10} {figures}   peak memory beyond the weights: {memory}"


def main(argv: list[str] | None = None) -> int:
    parser = launch.Parser(description=__doc__)
    pretrained.add_arguments(parser)
    parser.add_argument(
        "--tokens", type=launch.positive, default=2000, help="at most (%(default)s)"
    )
    parser.add_argument("--cluster", choices=CLUSTERS, help="run the schedules that it would get")
    launch.add_ranks(parser)
    return launch.plainly(prepare, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
