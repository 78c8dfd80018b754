"""Every private name of torch that seqweave uses, by subject."""

from seqweave._torch import (
    autograd,
    compiler,
    cuda_graphs,
    data_parallel,
    dispatch,
    distributed,
    kernels,
    modules,
)

__all__ = [
    "autograd",
    "compiler",
    "cuda_graphs",
    "data_parallel",
    "dispatch",
    "distributed",
    "kernels",
    "modules",
]
