"""Score a text with a language model in one process, then across ranks, and compare."""

import argparse
import math
import sys
import time

import pretrained
import torch
import torch.distributed as dist
from text_file import read_text

import seqweave as sw
from seqweave.cli import launch

TOLERANCE = 1e-4  # of the largest logit: float32 rounding through a few dozen layers
REPEATS = 2


def prepare(arguments: argparse.Namespace) -> int:
    arguments.content = read_text(arguments.text)
    arguments.model = pretrained.fetch(arguments.model)
    return launch.on_ranks(compare, arguments, arguments.ranks)


@torch.no_grad()
def compare(arguments: argparse.Namespace) -> int:
    cp = sw.ContextParallel()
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
        print(
            f"{name}: {ids.numel():,} tokens on {model.device.type}, {threads} thread(s) a process"
        )
        alone, alone_seconds, _ = score(model, ids, cp)
        print(row("1 process", alone, alone_seconds), flush=True)
    if cp.size > 1:
        dist.barrier()

    sw.enable_parallelism(model, cp)
    shared, seconds, record = score(model, ids, cp)
    sent = cp.unshard(torch.tensor([record.bytes_sent], device=ids.device), dim=0).sum()
    if cp.rank > 0:
        return 0
    difference = (shared.logits - alone.logits).abs_().max()
    allowed = TOLERANCE * alone.logits.abs().max()
    kernels = ", ".join(sorted({call.backend for call in record.kernel_calls}))
    print(
        row(f"{cp.size} ranks", shared, seconds), f"  {alone_seconds / seconds:.2f}x, on {kernels}"
    )
    print(f"Largest logit difference: {difference:.1e} (allowed: {allowed:.1e})")
    print(f"Sent by all ranks, logits included: {int(sent):,} bytes")
    same = difference <= allowed and abs(shared.loss - alone.loss) <= allowed
    print("The results match." if same else "The results DIFFER.")
    return 0 if same else 1


def score(model, ids: torch.Tensor, cp: sw.ContextParallel):
    """The output, the best time, and one run's record."""
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        with cp.record() as record:
            output = model(ids, labels=ids, use_cache=False)
        output.loss.item()  # wait for the device
        times.append(time.perf_counter() - start)
    return output, min(times), record


def row(label: str, output, seconds: float) -> str:
    return f"  {label:<10} perplexity {math.exp(output.loss):.4f}   {seconds:6.2f} s"


def main(argv: list[str] | None = None) -> int:
    parser = launch.Parser(description=__doc__)
    pretrained.add_arguments(parser)
    parser.add_argument(
        "--tokens", type=launch.positive, default=2000, help="at most (%(default)s)"
    )
    launch.add_ranks(parser)
    return launch.plainly(prepare, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
