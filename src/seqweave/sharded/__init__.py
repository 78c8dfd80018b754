"""Parallelise a model by following its tokens through every operation."""

from seqweave.sharded import dispatch, opaque, rules  # noqa: F401  (they define `Sharded`'s operations)
