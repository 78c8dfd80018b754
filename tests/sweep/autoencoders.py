"""Every autoencoder class in diffusers, against one process."""

import warnings
from functools import partial
from typing import NamedTuple

import diffusers
import torch
import torch.distributed as dist

import seqweave as sw
from tests import usage
from tests.sweep.comparison import TOLERANCE, gathers_in, largest_error
from tests.zoo import small_autoencoders

ENOUGH = 27  # classes that must match with no gather before the output
COLUMNS = "Class", "Result", "Output error", "Gradient error", "Arithmetic", "Memory", "Gathers"


class Comparison(NamedTuple):
    """Arithmetic and memory are the busiest rank's, as multiples of an even share."""

    name: str
    output_error: float
    gradient_error: float
    arithmetic: float
    memory: float
    gathers: tuple[str, ...]

    @property
    def verdict(self):
        if max(self.output_error, self.gradient_error) > TOLERANCE:
            return "WRONG"
        return "matches by gathering" if self.gathers else "matches"

    def cells(self):
        errors = f"{self.output_error:.0e}", f"{self.gradient_error:.0e}"
        shares = f"{self.arithmetic:.2f}", f"{self.memory:.2f}"
        return self.name, self.verdict, *errors, *shares, ", ".join(self.gathers)


def encode(model, sample):
    torch.manual_seed(1)
    output = model.encode(sample)
    first = output if isinstance(output, torch.Tensor) else output[0]
    return first if isinstance(first, torch.Tensor) else first.sample()


def decode(model, latents):
    torch.manual_seed(1)
    frames = {"num_frames": 1} if isinstance(model, diffusers.AutoencoderKLTemporalDecoder) else {}
    output = model.decode(latents, **frames)
    return output if isinstance(output, torch.Tensor) else output[0]


def both_ways(model, sample, latents):
    """The outputs of `encode` and `decode`, and the gradients of their inputs and the weights."""
    inputs = [each.clone().requires_grad_() for each in (sample, latents)]
    outputs = [encode(model, inputs[0]), decode(model, inputs[1])]
    if any(type(each) is not torch.Tensor for each in outputs):
        raise TypeError(f"expected ordinary tensors, got {outputs}")
    loss = sum((each * torch.randn(each.shape)).sum() for each in outputs)
    leaves = [*inputs, *(each for each in model.parameters() if each.requires_grad)]
    return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def compare(name, cp, prepare=None, shares=True, **changes):
    """`prepare` changes both models, after one is made parallel."""
    (model, sample), (single, _) = (small_autoencoders.build(name, **changes) for _ in range(2))
    sw.enable_parallelism(model, cp)
    for each in (model, single) if prepare else ():
        prepare(each)
    with torch.no_grad():
        latents = encode(single, sample)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs, gradients = both_ways(model, sample, latents)
    expected_outputs, expected_gradients = both_ways(single, sample, latents)
    found = [
        max(largest_error([a], [b]) for a, b in zip(outputs, expected_outputs, strict=True)),
        largest_error(gradients, expected_gradients),
        0.0,
        0.0,
    ]
    for way, given in [(encode, sample), (decode, latents)] if shares else []:
        with torch.no_grad():
            way(model, given)  # a kernel's first call checks it, with memory of its own
        ours, whole = (usage.measure(cp, partial(way, each, given)) for each in (model, single))
        found[0] = max(found[0], largest_error([ours[0]], [whole[0]]))  # without gradients, too
        found[2:] = [max(found[n + 1], cp.size * ours[n] / whole[n]) for n in (1, 2)]
    worst = torch.tensor(found)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    gathers = tuple(sorted({operation for operation, _ in gathers_in(caught)}))
    return Comparison(name, *worst.tolist(), gathers)


def classes():
    return sorted({*small_autoencoders.classes(), *small_autoencoders.AUTOENCODERS})


def run(name, cp, arguments):
    return compare(name, cp)


def fall_short(results):
    matching = [each.name for each in results if each.verdict == "matches"]
    return sum(name.startswith("Autoencoder") for name in matching) < ENOUGH
