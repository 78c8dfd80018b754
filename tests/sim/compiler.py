"""Triton's interpreter fails on Inductor's kernels, so compiled graphs run operator by operator."""

import os

from torch._C import DispatchKey

from tests.sim import events


def install(torch):
    def unfused(self, graph, inputs, **_):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if os.environ["TRITON_INTERPRET"] == "1":
        torch._TorchCompileInductorWrapper.__call__ = unfused


def mute_unfused_flex(module):
    """It stands in for one kernel, so its own copies and waits are not the program's."""
    for op in module.flex_attention, module.flex_attention_backward:
        dense = DispatchKey.CompositeExplicitAutograd
        op.py_kernels[dense] = events.unrecorded()(op.py_kernels[dense])
