"""Activation memory of a step of TRL's SFT and DPO: on each rank, over one process's."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import datasets
import tokenizers
import torch
import transformers
import trl
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

import seqweave as sw
from seqweave.cli import launch
from seqweave.cli.output import print_table, size_name
from seqweave.models.costs import StepCost, peak_memory

SLACK = 1.5  # a rank may take this many times its even share


class Meter(transformers.TrainerCallback):
    """Watches the second of two accumulated batches, when weights and gradients exist already."""

    def on_substep_end(self, *_, **__):
        forward = ChunkedLogProbFunction.forward
        self.tokens = 0

        def counting(context, hidden, *rest):
            self.tokens += len(hidden)
            return forward(context, hidden, *rest)

        self.cost, self.watching = StepCost(), contextlib.ExitStack()
        patch = mock.patch.object(ChunkedLogProbFunction, "forward", staticmethod(counting))
        self.watching.enter_context(patch)
        self.watching.enter_context(peak_memory(self.cost, torch.device("cpu")))

    def on_pre_optimizer_step(self, *_, **__):
        self.watching.close()


def build(name, folder, tokens, vocabulary, width):
    def model():
        torch.manual_seed(0)
        shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 4}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=vocabulary, **shape, **heads)
        return transformers.LlamaForCausalLM(config)

    def words(word, count):
        return [f" {word}" * count] * 2 * int(os.environ["WORLD_SIZE"])

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 1, "b": 2}, "end"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="end")
    args = getattr(trl, f"{name}Config")(
        folder,
        use_cpu=True,
        bf16=False,
        max_length=tokens,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        activation_checkpointing=False,
        ddp_find_unused_parameters=False,
        log_level_replica="error",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if name == "SFT":
        models, columns = [model()], {"text": words("a", tokens)}
    else:
        answers = {"chosen": words("a", tokens), "rejected": words("b", tokens)}
        models, columns = [model(), model()], {"prompt": words("a", tokens // 8), **answers}
    data = datasets.Dataset.from_dict(columns)
    trainer = getattr(trl, f"{name}Trainer")(
        *models, args=args, train_dataset=data, processing_class=tokenizer
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def measure(enable, folder, name, tokens, vocabulary, width):
    """This rank's peak of bytes, and the number of tokens that its fused heads scored."""
    trainer, meter = build(name, str(folder), tokens, vocabulary, width), Meter()
    trainer.add_callback(meter)
    enable(trainer)
    trainer.train()
    return meter.cost.memory, meter.tokens


def on_a_rank(arguments):
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    alone = os.environ["WORLD_SIZE"] == "1"
    enable = (lambda _: None) if alone else sw.enable_parallelism
    shape = arguments.tokens, arguments.vocabulary, arguments.width
    found = measure(enable, arguments.folder, arguments.name, *shape)
    Path(arguments.folder, f"{os.environ['RANK']}.json").write_text(json.dumps(found))
    return 0


def largest(arguments, name, ranks):
    with tempfile.TemporaryDirectory() as folder:
        options = argparse.Namespace(**vars(arguments), name=name, folder=folder)
        if status := launch.on_ranks(on_a_rank, options, ranks):
            sys.exit(status)
        found = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return [max(each) for each in zip(*found, strict=True)]


def run(arguments):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # for the ranks
    rows = []
    for name in ("SFT", "DPO"):
        whole, scored = largest(arguments, name, 1)
        rows.append((name, "1", size_name(whole), "", "", ""))
        for ranks in arguments.ranks:
            peak, own = largest(arguments, name, ranks)
            missed = "" if peak <= SLACK * whole / ranks else f"{SLACK / ranks:.1%}"
            shares = f"{peak / whole:.1%}", f"{own / scored:.1%}"
            rows.append((name, str(ranks), size_name(peak), *shares, missed))
    title = (
        f"{arguments.tokens:,} tokens, a vocabulary of {arguments.vocabulary:,}; the largest rank"
    )
    print_table(title, ("trainer", "ranks", "peak", "share", "tokens scored", "missed"), rows)
    return int(any(row[-1] for row in rows))


if __name__ == "__main__":
    parser = launch.Parser(prog="make bench-trainers", description=__doc__)
    parser.add_argument("--ranks", type=launch.positive, nargs="+", default=[4])
    parser.add_argument("--tokens", type=launch.positive, default=2048)
    parser.add_argument("--vocabulary", type=launch.positive, default=32000)
    parser.add_argument("--width", type=launch.positive, default=128)
    sys.exit(launch.plainly(run, parser.parse_args()))
