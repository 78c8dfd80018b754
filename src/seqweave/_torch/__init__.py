"""Every private name of torch that seqweave uses, by subject."""

from seqweave._torch import autograd, compiler, dispatch, distributed, kernels, modules

__all__ = ["autograd", "compiler", "dispatch", "distributed", "kernels", "modules"]
