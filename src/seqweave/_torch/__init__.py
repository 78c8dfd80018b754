"""Every private name of torch that seqweave uses, by subject."""

from seqweave._torch import (
    autograd,
    compiler,
    data_parallel,
    dispatch,
    distributed,
    kernels,
    modules,
)

__all__ = ["autograd", "compiler", "data_parallel", "dispatch", "distributed", "kernels", "modules"]
