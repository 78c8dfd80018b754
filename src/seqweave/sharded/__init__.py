"""Parallelise a model by following its tokens through every operation."""

from seqweave.sharded import rules  # noqa: F401  (fills the table)
