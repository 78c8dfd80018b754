"""A rank's peak of device memory for each of its tokens, in a training step of Llama 8B.

The model has its 32 layers, and 1/32 of its width and vocabulary, so each figure is multiplied by
32. It is read from torch's CUDA allocator, beyond the weights and their gradients.
"""

import argparse
import os

import torch
import torch.distributed as dist
import transformers

import seqweave as sw
from seqweave.comm.process_groups import pretending

SCALE, TOKENS, LAYERS = 32, 1024, 32
BOUNDS = {False: 600, True: 125}  # kB, without and with `save_memory`
WHOLE = 3 * 8  # bytes of a token's id, label and position, which every rank may hold
FREE, GPUS = 60e9, 8


def llama(layers):
    config = transformers.LlamaConfig(
        vocab_size=128256 // SCALE,
        hidden_size=4096 // SCALE,
        intermediate_size=14336 // SCALE,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        max_position_embeddings=2**23,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.activation_checkpointing_enable()
    return model.cuda().train()


def per_token(cp, save_memory, tokens=TOKENS, layers=LAYERS):
    """In kB at full size. The gradients exist beforehand, as they do when they are accumulated."""
    model = llama(layers)
    sw.enable_parallelism(model, cp, save_memory=save_memory)
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    ids = torch.randint(model.config.vocab_size, (1, tokens * cp.size), device="cuda")
    with torch.no_grad():  # the kernels check themselves, and the ranks compare their weights
        model(ids[:, : 4 * cp.size], use_cache=False)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(ids, labels=ids, use_cache=False).loss.backward()
    peak = torch.cuda.max_memory_allocated() - before
    sw.disable_parallelism(model)
    return peak * SCALE / tokens / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="on each rank")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--replay", type=int, metavar="RANKS", help="be one rank of so many")
    given = parser.parse_args()
    if given.replay:
        with pretending(given.replay // 2, given.replay):
            return report(sw.ContextParallel(check=False), given)
    return report(sw.ContextParallel(), given)


def report(cp, given):
    missed = False
    for saves, bound in BOUNDS.items():
        bound += (cp.size - 2) * WHOLE * SCALE // 1000
        kilobytes = torch.tensor(per_token(cp, saves, given.tokens, given.layers))
        if not given.replay:
            dist.all_reduce(kilobytes, dist.ReduceOp.MAX)
        longest, missed = GPUS * FREE / 1000 / kilobytes, missed or kilobytes > bound
        if os.environ.get("RANK", "0") == "0":
            print(
                f"| {given.layers} layers | {cp.size} ranks of {given.tokens:,} tokens | "
                f"save_memory={saves} | {kilobytes:.0f} kB | at most {bound} | "
                + f"{longest:,.0f} tokens on {GPUS} GPUs |"
                * (given.layers == LAYERS)
            )
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
