"""Parallelise a model by following its tokens through every operation."""

from seqweave.sharded import (  # noqa: F401  (they define `Sharded`'s operations)
    caches,
    deferred_rules,
    dispatch,
    dtensors,
    opaque,
    rules,
)
