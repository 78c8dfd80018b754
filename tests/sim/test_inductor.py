"""Inductor turns a parallel model into Triton kernels. They compute nothing here."""

import tempfile

import torch

import seqweave as sw
from tests.gpu.test_models import build
from tests.sim import scripts
from tests.sim.test_kernels import compiled_kernels


def compiled_blocks():
    torch.distributed.init_process_group("nccl")
    model, x = build("cpu")
    sw.enable_parallelism(model)
    for layer in model.to("cuda").layers:
        layer.compile(fullgraph=True)
    with compiled_kernels() as names:
        model(x.cuda()).float().sum().backward()
        with torch.no_grad():
            model(x.cuda())
    assert any("rms_norm_backward" in name for name in names), names


def test_blocks_compile_for_training_and_inference():
    with tempfile.TemporaryDirectory() as cache:
        variables = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        scripts.run(compiled_blocks, TRITON_INTERPRET="0", **variables)
