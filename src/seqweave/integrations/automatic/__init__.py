"""Parallelise a model that has no plan, by following its tokens through every operation."""

from seqweave.integrations.automatic import rules  # noqa: F401  (fills the table)
from seqweave.integrations.automatic.route import install

__all__ = ["install"]
