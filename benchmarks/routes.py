"""Time Wan with no plan against Wan with its own plan, at 4,096 tokens and width 512."""

import statistics
import sys

import diffusers
import torch

import seqweave as sw
from benchmarks.rank import seconds
from seqweave.cli import launch
from seqweave.cli.output import print_table, time_name

RANKS = 2
WITHIN = 1.05


def wan(cp, planned):
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=8, attention_head_dim=64, ffn_dim=2048, text_dim=512, num_layers=2
    )
    if not planned:
        model._cp_plan = None
    sw.enable_parallelism(model, cp)
    return model


def step(model, inputs, backward):
    with torch.set_grad_enabled(backward):
        out = model(*inputs).sample
    if backward:
        out.square().mean().backward()
    return out


def measure(models, inputs, backward, rounds):
    """Each route's seconds in every round. The routes take turns to go first."""
    torch.testing.assert_close(*(step(each, inputs, backward) for each in models))
    times = [], []
    for turn in range(rounds):
        for route in (0, 1)[:: -1 if turn % 2 else 1]:
            times[route].append(seconds(lambda m=models[route]: step(m, inputs, backward), 1))
    return times


def run(arguments):
    torch.set_num_threads(1)
    cp = sw.ContextParallel()
    models = wan(cp, planned=True), wan(cp, planned=False)
    inputs = torch.randn(1, 16, 4, 64, 64), torch.tensor([500.0]), torch.randn(1, 64, 512)
    rows = []
    for name, backward in (("forward", False), ("forward and backward", True)):
        times = measure(models, inputs, backward, arguments.rounds)
        ratios = [automatic / planned for planned, automatic in zip(*times, strict=True)]
        low, ratio, high = statistics.quantiles(ratios, method="inclusive")
        medians = (time_name(statistics.median(each)) for each in times)
        missed = "" if ratio <= WITHIN else f"within {WITHIN - 1:.0%}"
        rows.append((name, *medians, f"{ratio:.3f}", f"{low:.3f} to {high:.3f}", missed))
    if cp.rank == 0:
        columns = "pass", "planned", "no plan", "no plan / planned", "quartiles", "missed"
        print_table(f"Wan on {RANKS} ranks: medians of {arguments.rounds} rounds", columns, rows)
    return 0


if __name__ == "__main__":
    parser = launch.Parser(prog="make bench-routes", description=__doc__)
    parser.add_argument("--rounds", type=launch.positive, default=21)
    sys.exit(launch.on_ranks(run, parser.parse_args(), RANKS))
