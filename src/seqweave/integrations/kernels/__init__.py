"""The table of other libraries' kernels that run on shards, and under which conditions.

A rule for "package:name" meets that package's own function, `autograd.Function`, custom op or
tensor subclass. Importing this imports none of the libraries.
"""

from seqweave.integrations.kernels import (  # noqa: F401
    flash_calls,
    fused_mixers,
    quantized,
    recurrences,
    short_convolutions,
    tensor_parallel,
    token_wise,
    zero,
)
