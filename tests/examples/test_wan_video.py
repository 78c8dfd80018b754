import re
import subprocess
import sys

import diffusers
import numpy
import pytest
import torch
import transformers
import wan_video
from PIL import Image, ImageSequence

from seqweave.cli import launch
from tests.zoo import denoisers

SETTINGS = {"height": 16, "width": 272, "num_frames": 5, "num_inference_steps": 4}
FLAGS = ["--height=16", "--width=272", "--frames=5", "--steps=4", "--prompt=fox"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The real pipeline with small random weights, and two transformers as in Wan 2.2."""
    torch.manual_seed(0)
    text = transformers.UMT5Config(vocab_size=384, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    pipeline = diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(4, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=denoisers.wan(in_channels=16, out_channels=16)[0],
        transformer_2=denoisers.wan(in_channels=16, out_channels=16)[0],
        boundary_ratio=0.5,
    )
    path = tmp_path_factory.mktemp("wan")
    pipeline.save_pretrained(path)
    return path


@pytest.mark.slow
def test_the_video_from_torchrun_is_that_of_one_process(folder, tmp_path):
    output, flags = tmp_path / "video.png", ["--ring=3", "--offload", "--tile", "--top-k=1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    script = [wan_video.__file__, f"--model={folder}", f"--output={output}", *FLAGS, *flags]
    result = subprocess.run([*torchrun, *script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote 5 frames") == 1
    for stage in ("Encode the text", "Denoise", "Decode"):
        assert len(re.findall(rf"{stage}\W+[\d.]+ s\W+[\d.]+ GiB", result.stdout)) == 1

    pipeline = diffusers.WanPipeline.from_pretrained(folder)
    pipeline.vae.enable_tiling()
    generator = torch.Generator().manual_seed(0)
    expected = pipeline("fox", "", **SETTINGS, generator=generator).frames[0] * 255
    with Image.open(output) as video:
        frames = numpy.stack([numpy.array(each) for each in ImageSequence.Iterator(video)])
    assert expected.std() > 5
    assert abs(frames - expected).max() < 0.55  # the file holds whole numbers


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model=/no/such/folder", "cannot load the pipeline"),
        ("--output=video.avi", "must end in"),
        ("--output=/no/such/video.gif", "no folder"),
        ("--top-k=0", "above 0"),
        ("--frames=0", "positive integer"),
        ("--rings=2", "unrecognized"),
    ],
)
def test_a_wrong_flag_gets_one_line(flag, message, capsys):
    with pytest.raises(SystemExit) as exit:
        sys.exit(launch.plainly(wan_video.prepare, wan_video.parse([flag])))
    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2 and message in line
