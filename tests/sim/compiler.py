"""Triton's interpreter fails on Inductor's kernels, so compiled graphs run operator by operator."""

import os


def install(torch):
    def unfused(self, graph, inputs, **_):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if os.environ["TRITON_INTERPRET"] == "1":
        torch._TorchCompileInductorWrapper.__call__ = unfused
