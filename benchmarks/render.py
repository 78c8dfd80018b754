"""Count each rank's arithmetic in a 4-step Wan render, from latents to frames.

The pipeline is diffusers' own, at 480 pixels high, and made narrow enough for a CPU. Its widths are
chosen so that decoding costs about one forward of the transformer, as in Wan 1.3B.
"""

import sys

import diffusers
import torch
import torch.distributed as dist

import seqweave as sw
from seqweave.cli import launch
from seqweave.cli.output import print_table
from tests import usage

MOST = 1.15  # of an even share, with everything sharded
TOLERANCE = 1e-4
COLUMNS = "Sharded", "Busiest rank, GFLOP", "Times an even share", "Largest error"


def build():
    torch.manual_seed(0)
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=12, attention_head_dim=32, text_dim=32, ffn_dim=2240, num_layers=6
        ),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def render(cp, pipeline):
    """The frames, and this rank's FLOPs."""
    generator, frames = torch.Generator().manual_seed(0), []
    call = {
        "prompt_embeds": torch.randn(1, 6, 32, generator=generator),  # 1 in 60 tokens, as in Wan
        "generator": generator,
        "num_inference_steps": 4,
        "guidance_scale": 1.0,
        "output_type": "pt",
    }
    size = {"height": 480, "width": 64, "num_frames": 9}
    flops = usage.flops(cp, lambda: frames.append(pipeline(**call, **size).frames))
    return frames[0], flops


def run(arguments):
    diffusers.logging.set_verbosity_error()
    cp = sw.ContextParallel()
    expected, whole = render(cp, build())
    rows = [("nothing", f"{whole / 1e9:.1f}", f"{cp.size:.2f}", "")]
    for name, components in {"the transformer": None, "everything": "all"}.items():
        pipeline = build()
        sw.enable_parallelism(pipeline, cp, components=components)
        frames, flops = render(cp, pipeline)
        worst = torch.tensor([flops, (frames - expected).abs().max()], dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        flops, error = worst.tolist()
        share = flops * cp.size / whole
        rows.append((name, f"{flops / 1e9:.1f}", f"{share:.2f}", f"{error:.0e}"))
    if cp.rank == 0:
        print_table(f"{cp.size} ranks", COLUMNS, rows)
    return int(not (share <= MOST and error <= TOLERANCE))


if __name__ == "__main__":
    parser = launch.Parser(prog="make bench-render", description=__doc__)
    launch.add_ranks(parser)
    arguments = parser.parse_args()
    sys.exit(launch.on_ranks(run, arguments, arguments.ranks))
