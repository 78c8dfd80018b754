"""Time Wan with no plan against Wan with its own plan, at 4,096 tokens and width 512."""

import sys
import time

import diffusers
import torch
import torch.distributed as dist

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


def timed(model, inputs, backward):
    """The slower rank's seconds, and the ranks' CPU seconds, which other work disturbs less."""
    start = time.process_time()
    wall = seconds(lambda: step(model, inputs, backward), 1)
    cpu = torch.tensor(time.process_time() - start)
    dist.all_reduce(cpu)
    return wall, cpu.item()


def measure(models, inputs, backward, rounds):
    """`[round, route, clock]`. The routes take turns to go first."""
    torch.testing.assert_close(*(step(each, inputs, backward) for each in models))
    orders = (-1 if turn % 2 else 1 for turn in range(rounds))
    times = [[timed(each, inputs, backward) for each in models[::by]][::by] for by in orders]
    return torch.tensor(times)


def run(arguments):
    torch.set_num_threads(1)
    cp = sw.ContextParallel()
    models = wan(cp, planned=True), wan(cp, planned=False)
    inputs = torch.randn(1, 16, 4, 64, 64), torch.tensor([500.0]), torch.randn(1, 64, 512)
    rows = []
    for name, backward in (("forward", False), ("forward and backward", True)):
        times = measure(models, inputs, backward, arguments.rounds)
        ratios = (times[:, 1] / times[:, 0]).quantile(torch.tensor([0.5, 0.25, 0.75]), 0).T
        cells = ["{:.3f} ({:.2f} to {:.2f})".format(*clock) for clock in ratios.tolist()]
        missed = "" if ratios[0, 0] <= WITHIN else f"within {WITHIN - 1:.0%}"
        rows.append((name, time_name(times[:, 0, 0].median().item()), *cells, missed))
    if cp.rank == 0:
        title = f"Wan on {RANKS} ranks: median (quartiles) of {arguments.rounds} rounds' ratios"
        print_table(title, ("pass", "planned", "no plan / planned", "in CPU time", "missed"), rows)
    return 0


if __name__ == "__main__":
    parser = launch.Parser(prog="make bench-routes", description=__doc__)
    parser.add_argument("--rounds", type=launch.positive, default=9)
    sys.exit(launch.on_ranks(run, parser.parse_args(), RANKS))
