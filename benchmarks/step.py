"""What a whole step of a model costs the host: its collectives, and its CPU time."""

import argparse
import statistics
import time
from unittest import mock

import diffusers
import torch
import transformers

import seqweave as sw
from seqweave.cli import output
from seqweave.comm.host_channel import HostChannel
from seqweave.comm.process_groups import pretending
from tests.pool import Pool

RANKS, RANK, HEADS, HEAD_SIZE = 8, 3, 8, 8
IMAGE, TEXT, FRAMES = 64, 16, 81
WARM_UP = 3


def flux(parallelise, compiled=False):
    """This and the next three give a function that runs one step."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=19,
        num_single_layers=38,
        attention_head_dim=HEAD_SIZE,
        num_attention_heads=HEADS,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    parallelise(model.eval())
    if compiled:
        model.compile_repeated_blocks(backend="aot_eager")
    arguments = {
        "hidden_states": torch.randn(1, IMAGE, 4),
        "encoder_hidden_states": torch.randn(1, TEXT, 8),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.ones(1),
        "img_ids": torch.rand(IMAGE, 3),
        "txt_ids": torch.zeros(TEXT, 3),
    }
    return torch.no_grad()(lambda: model(**arguments, return_dict=False))


def llama(parallelise):
    width = HEADS * HEAD_SIZE
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=32,
        num_attention_heads=HEADS,
    )
    parallelise(model := transformers.LlamaForCausalLM(config))
    return model


def training(parallelise, tokens=IMAGE):
    model, ids = llama(parallelise).train(), torch.randint(64, (1, tokens))

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def decoding(parallelise, tokens=IMAGE):
    """The cache grows, so each step has a new length."""
    model, ids = llama(parallelise).eval(), torch.randint(64, (1, tokens))
    with torch.no_grad():
        cache = model(ids).cache
    return torch.no_grad()(lambda: model(ids[:, :1], cache=cache))


def autoencoder(parallelise, frames=FRAMES):
    model = diffusers.AutoencoderKLWan(base_dim=2, z_dim=2, latents_mean=[0, 0], latents_std=[1, 1])
    parallelise(model.eval())
    latents = torch.randn(1, 2, 1 + frames // 4, 8, 2)
    return torch.no_grad()(lambda: model.decode(latents))


COUNTED = {
    "FLUX forward": flux,
    "Llama, a training step": training,
    "Llama, a decode step": decoding,
    f"Wan's autoencoder, {FRAMES} frames": autoencoder,
}


def host_collectives(step):
    """Of the third step. On CPUs the tensors travel over gloo too, and are not counted."""
    step(), step()
    start = HostChannel.start_all_gather
    with mock.patch.object(HostChannel, "start_all_gather", autospec=True) as counter:
        counter.side_effect = start
        step()
    return counter.call_count


def print_counts():
    """On real ranks, since a fake group has none to compare with."""
    rows = [
        (name, str(host_collectives(make(sw.enable_parallelism))), "4")
        for name, make in COUNTED.items()
    ]
    if torch.distributed.get_rank() == 0:
        title = "Collectives on the host in a repeated step, with default settings"
        output.print_table(title, ("step", "collectives", "at most"), rows)


def ours(model):
    sw.enable_parallelism(model, sw.ContextParallel(check=False, cluster="8xH100"))


def theirs(model):
    with mock.patch.object(torch.accelerator, "device_count", lambda: 1):  # it divides by that
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=RANKS))


def plain(model):
    pass


# Our step, the one that it is held against, and the bound on their ratio.
TIMED = {
    "flux": ("FLUX over diffusers' Ulysses, eager", lambda: (flux(ours), flux(theirs)), "1.4"),
    "compiled": (
        "the same, blocks compiled with aot_eager",
        lambda: (flux(ours, True), flux(theirs, True)),
        "1.0",
    ),
    "decode": (
        "Llama over the plain model, a decode step",
        lambda: (decoding(ours), decoding(plain, IMAGE // RANKS)),
        "2.2",
    ),
    "training": (
        "the same, a training step",
        lambda: (training(ours), training(plain, IMAGE // RANKS)),
        "",
    ),
}


def seconds(step):
    start = time.thread_time()
    step()
    return time.thread_time() - start


def timed_row(name, rounds):
    title, make, bound = TIMED[name]
    steps = make()
    times = [[seconds(step) for step in steps] for _ in range(WARM_UP + rounds)][WARM_UP:]
    medians = (output.time_name(statistics.median(each)) for each in zip(*times, strict=True))
    return title, *medians, f"{statistics.median(a / b for a, b in times):.2f}", bound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["counts", *TIMED], default=["counts", *TIMED])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if "counts" in arguments.only:
        (pool := Pool()).run(2, print_counts, {})
        pool.stop()
    if names := [name for name in arguments.only if name in TIMED]:
        with pretending(RANK, RANKS):
            rows = [timed_row(name, arguments.rounds) for name in names]
        title = f"The thread's CPU time for rank {RANK} of {RANKS}, on a fake process group"
        output.print_table(title, ("step", "ours", "other", "ratio", "at most"), rows)


if __name__ == "__main__":
    from benchmarks import step  # so that workers find the functions by name

    step.main()
