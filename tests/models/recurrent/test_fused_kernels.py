"""The rules for the kernels that a GPU runs, against their stand-ins."""

from functools import partial

import pytest
import torch
from torch import nn

import seqweave as sw
from tests.models.recurrent import layers, stand_ins
from tests.recurrences import delta_rule


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", layers.KERNELS)
def test_a_layer_that_calls_the_kernel_itself(name, ranks):
    with stand_ins.installed():
        for length, batch in (14, 2), (2, 1):
            layers.compare(partial(layers.KernelLayer, name, None), length, batch)
        if name not in layers.UNPACKED:
            # One document ends where a rank does, and another spans two ranks.
            layers.compare(partial(layers.KernelLayer, name, [2, 3, 7, 1, 2]), 15, batch=1)


def compile_blocks(model):
    torch.compiler.reset()
    for layer in model.layers:
        layer.compile(fullgraph=True, backend="eager")


@pytest.mark.ranks(3)
def test_a_kernel_that_cannot_be_traced_breaks_no_graph(ranks):
    def build():
        layer = layers.KernelLayer("chunk_gated_delta_rule", None)
        layer.kernel = torch.compiler.disable(layer.kernel)  # as the real one is
        return layer

    with stand_ins.installed():
        layers.compare(build, 14, 2, prepare=compile_blocks)


class OwnLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(layers.WIDTH, layers.WIDTH + 10)
        self.out = nn.Linear(layers.WIDTH, layers.WIDTH)

    def forward(self, hidden):
        value, key, gates = self.project(hidden)[:, :, None].split([layers.WIDTH, 8, 2], 3)
        g, beta = (0.1 * gates.sigmoid()).unbind(3)
        out, self.state = sw.scan(delta_rule, key, key, value, -g, beta, output_final_state=True)
        return hidden + self.out(out[:, :, 0])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("length", "batch"), [(11, 2), (4, 6)], ids=["tokens", "samples"])
def test_scan_finds_the_ranks_in_a_parallel_model(length, batch):
    layers.compare(OwnLayer, length, batch)
    layers.compare(OwnLayer, length, batch, prepare=compile_blocks)
