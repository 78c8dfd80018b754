"""One rank's costs in a call without gradients. They are exact, also on a busy machine."""

import contextlib
import warnings

import torch

from seqweave.models.costs import FlopCount, StepCost, peak_memory


def flops(cp, call):
    cost = StepCost()
    with torch.no_grad(), cp.record() as record, FlopCount(cost, record):
        call()
    return cost.flops


def measure(cp, call):
    """The call's tensor, its FLOPs, and the most bytes it held at once apart from that tensor."""
    cost, outputs = StepCost(), []
    with peak_memory(cost, torch.device("cpu")):
        count = flops(cp, lambda: outputs.append(call()))
    return outputs[0], count, cost.memory - outputs[0].nbytes


@contextlib.contextmanager
def no_gathers():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave gathers")
        yield
