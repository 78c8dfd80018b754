"""Every class of transformers that has a recurrence or a short convolution."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from seqweave.models import costs
from tests.sweep.comparison import TOLERANCE, against_one_process, brief
from tests.zoo import small_language_models

MOST_ARITHMETIC, MOST_MEMORY = 1.6, 1.8  # times an even share
COLUMNS = "Class", "Result", "Error", "Arithmetic", "Memory", "Halos and states", "Gathers"
# These must be balanced: no gather in a block, and within both shares.
BALANCED = (
    "FalconH1ForCausalLM",
    "GraniteMoeHybridForCausalLM",
    "JambaForCausalLM",
    "KimiLinearForCausalLM",
    "Lfm2ForCausalLM",
    "NemotronHForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3_5ForCausalLM",
)
_QWEN4_EXP = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_SETTINGS = {  # so that each has a layer with attention
    "Qwen4ExpForCausalLM": _QWEN4_EXP,
    "ZambaForCausalLM": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", *["hybrid"] * 2],
    },
    "GraniteMoeHybridForCausalLM": {"layer_types": ["mamba", "attention"]},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1},
}
_RECURRENT = re.compile('_is_stateful = True|causal_conv1d|"linear_attention"|update_conv_state')


def classes():
    """Those whose source speaks of a state."""
    root = Path(transformers.__file__).parent / "models"
    return [
        name
        for name, kind in small_language_models.classes().items()
        if any(
            _RECURRENT.search(file.read_text())
            for file in (root / model_type_to_module_name(kind)).glob("modeling_*.py")
        )
    ]


def build(name, **settings):
    """A small model whose states last for the whole sequence, and decide its outputs.

    As initialised, most forget within a few tokens, and would hide a state that was passed wrongly.
    """
    model = small_language_models.build(name, **_SETTINGS.get(name, {}) | settings)
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            if path.endswith("A_log"):
                parameter.uniform_(-6, -3)
            elif path.endswith("dt_bias"):
                parameter.uniform_(-2, 0)
            elif "conv" in path and path.endswith("bias"):
                parameter.normal_(std=0.2)
            elif parameter.dim() > 1 and "embed" not in path:
                parameter.normal_(std=0.7 * parameter.size(-1) ** -0.5)
    return model


class Comparison(NamedTuple):
    """Arithmetic and memory are the busiest rank's, as multiples of an even share."""

    name: str
    verdict: str
    notes: str = ""
    figures: tuple[float, ...] = ()  # the error, arithmetic, memory, and bytes of halos and states

    def cells(self):
        formats = "{:.0e}", "{:.2f}", "{:.2f}", "{:,.0f} B"
        cells = [form.format(each) for form, each in zip(formats, self.figures, strict=False)]
        return self.name, self.verdict, *(cells or [""] * 4), self.notes


def halos_and_states(record):
    """The bytes that this rank sent in them."""
    return sum(t.sent for t in record.transfers if t.operation.startswith(("halo", "scan")))


def train(inputs, cp, model):
    """The loss, and the FLOPs, peak memory and bytes that a step took."""
    cost = costs.StepCost()
    with cp.record() as record, costs.peak_memory(cost, torch.device("cpu")):
        with costs.FlopCount(cost, record):
            output = model.train()(**inputs)
        loss = output.loss
        del output
        loss.backward()
    return [loss.detach()], [cost.flops, cost.memory, halos_and_states(record)]


def compare(name, cp, length):
    try:
        model = build(name)
        inputs = small_language_models.checked_inputs(model, length)
    except Exception as error:
        return Comparison(name, "not built", brief(error))
    try:
        found = against_one_process(model, partial(train, inputs, cp), cp)
    except Exception as error:
        return Comparison(name, "FAILED", brief(error))
    arithmetic, memory = (cp.size * share for share in found.shares[:2])
    gathers = ", ".join(sorted({module for _, module in found.gathers}))
    verdict = "balanced" if arithmetic <= MOST_ARITHMETIC and memory <= MOST_MEMORY else "right"
    verdict = "WRONG" if found.error > TOLERANCE else "right by gathering" if gathers else verdict
    return Comparison(name, verdict, gathers, (found.error, arithmetic, memory, found.costs[2]))


def run(name, cp, arguments):
    return compare(name, cp, arguments.tokens or 1536)


def fall_short(results):
    return any(each.name in BALANCED and each.verdict != "balanced" for each in results)
