"""Encode and decode a picture with a pretrained AutoencoderKL, on ranks and in one process."""

import sys
from functools import partial

import diffusers
import torch
import torch.distributed as dist
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

import seqweave as sw
from seqweave.cli import launch
from seqweave.cli.output import print_table
from tests import usage
from tests.sweep.autoencoders import decode, encode
from tests.sweep.comparison import TOLERANCE, largest_error

SIZE = 96, 200  # 25 latent rows


def picture():
    channels = [Image.effect_mandelbrot(SIZE, (-1.2, -1.1, 0.3, 1.1), n) for n in (12, 30, 90)]
    pixels = VaeImageProcessor().preprocess(Image.merge("RGB", channels))
    # With channels last, torch's own group norm on a CPU is 4e-4 from float64, and no reference.
    return pixels.contiguous()


@torch.no_grad()
def run(arguments):
    diffusers.logging.set_verbosity_error()
    cp = sw.ContextParallel()
    model = diffusers.AutoencoderKL.from_pretrained(arguments.model)
    latents = encode(model, picture())
    calls = {"encode": partial(encode, model, picture()), "decode": partial(decode, model, latents)}

    def measured():
        return [usage.measure(cp, call) for call in calls.values()]

    whole = measured()
    sw.enable_parallelism(model, cp)
    worst = torch.tensor(
        [
            [largest_error([ours[0]], [one[0]]), *(cp.size * ours[n] / one[n] for n in (1, 2))]
            for ours, one in zip(measured(), whole, strict=True)
        ]
    )
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if cp.rank == 0:
        rows = [
            (name, f"{a:.0e}", f"{b:.2f}", f"{c:.2f}")
            for name, (a, b, c) in zip(calls, worst, strict=True)
        ]
        title = f"{arguments.model} on {cp.size} ranks; shares are multiples of an even one"
        print_table(title, ("Call", "Error", "Arithmetic", "Memory"), rows)
    return int(worst[:, 0].max() > TOLERANCE)


if __name__ == "__main__":
    parser = launch.Parser(prog="make bench-autoencoder", description=__doc__)
    parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse", help="a hub id or folder")
    launch.add_ranks(parser)
    arguments = parser.parse_args()
    sys.exit(launch.plainly(partial(launch.on_ranks, run, ranks=arguments.ranks), arguments))
