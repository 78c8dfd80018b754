"""What the sweep's families share: a parallel model against one process."""

import re
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

import seqweave as sw

TOLERANCE = 1e-4  # of the largest value


class Outcome(NamedTuple):
    error: float
    costs: list[float]  # the busiest rank's
    shares: list[float]  # of one process's costs
    gathers: list[tuple[str, str]]  # the operation, and the class of its module


def largest_error(got, expected):
    """Relative to each tensor's largest value. One that is nearly zero is judged by the others."""
    pairs = [pair for pair in zip(got, expected, strict=True) if pair[1].numel()]
    floor = 0.01 * max(truth.abs().max() for _, truth in pairs) + 1e-30
    errors = [(each - truth).abs().max() / (truth.abs().max() + floor) for each, truth in pairs]
    return torch.stack(errors).max().nan_to_num(torch.inf).item()


def gathers_in(caught):
    pattern = re.compile(r"whole sequence for (.+?) in (?:compiled |\S* ?\((\w+)\))?")
    return [found.groups("") for each in caught if (found := pattern.search(str(each.message)))]


def against_one_process(model, step, cp):
    """`step(model)` runs backward, and gives results and costs. Only rank 0 runs it whole."""

    def run():
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)  # DDP or FSDP would hold these
        torch.manual_seed(1)
        results, costs = step(model)
        return results, torch.tensor(costs), [each.grad for each in model.parameters()]

    sw.enable_parallelism(model, cp, sharded_outputs=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results, costs, gradients = run()
    outcome = [None]
    dist.all_reduce(costs, dist.ReduceOp.MAX)
    sw.disable_parallelism(model)
    if cp.rank == 0:
        expected, whole, expected_gradients = run()
        errors = [largest_error([a], [b]) for a, b in zip(results, expected, strict=True)]
        error = max(*errors, largest_error(gradients, expected_gradients))
        outcome = [Outcome(error, costs.tolist(), (costs / whole).tolist(), gathers_in(caught))]
    dist.broadcast_object_list(outcome)
    return outcome[0]


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
