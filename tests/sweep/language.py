"""Every causal and vision-language class of transformers, against one process."""

import re
from functools import partial
from typing import NamedTuple

import torch

from seqweave.models.costs import FlopCount, StepCost, peak_memory
from tests.sweep.comparison import TOLERANCE, against_one_process, brief
from tests.zoo import small_language_models

MOST_ARITHMETIC, MOST_MEMORY = 1.35, 1.5  # times an even share
ENOUGH = 0.9  # of the classes that mix tokens by attention alone
COLUMNS = "Class", "Result", "Input", "Error", "Arithmetic", "Training", "Evaluation", "Notes"
# Names of the parameters and buffers of convolutions, recurrences and n-gram tables.
_OTHER_MIXING = re.compile("conv|A_log|time_decay|mlstm|slope_rate|ngram")
_ENCODERS = re.compile("vqmodel|audio|vision|visual")


class Result(NamedTuple):
    name: str
    verdict: str
    notes: str
    has_image: bool = False
    error: float = 0.0
    shares: tuple[float, ...] = ()  # of arithmetic, and of memory in training and in evaluation

    def cells(self):
        if not self.shares:
            return self.name, self.verdict, "", "", "", "", "", self.notes
        kind, parts = "image" if self.has_image else "text", (f"{x:.0%}" for x in self.shares)
        return self.name, self.verdict, kind, f"{self.error:.0e}", *parts, self.notes


def steps(inputs, cp, model):
    """The logits and loss, and the costs of training and of evaluation."""
    training, evaluation = StepCost(), StepCost()
    with peak_memory(training, model.device):
        with cp.record() as record, FlopCount(training, record):
            output = model.train()(**inputs)
        loss = output.logits.square().mean() if output.get("loss") is None else output.loss
        del output
        loss.backward()
    with torch.no_grad(), peak_memory(evaluation, model.device):
        logits = model.eval()(**inputs).logits
    results = [torch.zeros(logits.shape).copy_(logits), loss.detach()]
    return results, [training.flops, training.memory, evaluation.memory]


def compare(name, cp, length, vocabulary=small_language_models.VOCABULARY):
    """The same result on every rank."""
    try:
        model = small_language_models.build(name, vocabulary)
        inputs = small_language_models.checked_inputs(model, length)
    except Exception as error:
        return Result(name, "not built", brief(error))
    result = _measured(name, model, inputs, cp)
    if result.verdict == "WRONG":  # rounding may have tipped a choice of experts or keys
        model = small_language_models.build(name, vocabulary).double()
        model.set_experts_implementation("eager")  # the grouped product takes no float64
        inputs = {key: x.double() if key == "pixel_values" else x for key, x in inputs.items()}
        result = _measured(name, model, inputs, cp)
        result = result._replace(notes=f"in float64 {result.notes}")
    return result


def _measured(name, model, inputs, cp):
    try:
        found = against_one_process(model, partial(steps, inputs, cp), cp)
    except Exception as error:
        return Result(name, "FAILED", brief(error))
    arithmetic, *memory = (cp.size * share for share in found.shares)
    verdict = (
        "balanced" if arithmetic <= MOST_ARITHMETIC and max(memory) <= MOST_MEMORY else "right"
    )
    if _mixes_otherwise(model):
        verdict += ", not only attention"
    verdict = verdict if found.error <= TOLERANCE else "WRONG"
    notes = ", ".join(sorted({operation for operation, _ in found.gathers}))
    notes = notes and f"gathers for {notes}"
    return Result(name, verdict, notes, "pixel_values" in inputs, found.error, tuple(found.shares))


def _mixes_otherwise(model):
    decoder = model.get_decoder()
    names = [name for name, _ in (*decoder.named_parameters(), *decoder.named_buffers())]
    return any(_OTHER_MIXING.search(name) for name in names if not _ENCODERS.search(name))


def classes():
    return list(small_language_models.classes())


def run(name, cp, arguments):
    return compare(name, cp, arguments.tokens or 768, arguments.vocabulary)


def fall_short(results):
    verdicts = [each.verdict for each in results]
    return verdicts.count("balanced") < ENOUGH * (
        verdicts.count("balanced") + verdicts.count("right")
    )
