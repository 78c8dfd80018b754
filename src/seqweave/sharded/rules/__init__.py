"""The rules. Importing a module registers them, and a later module's are tried first."""

# isort: off
from seqweave.sharded.rules import folds  # noqa: F401
from seqweave.sharded.rules import table
from seqweave.sharded.rules import group_norms, resampling, shifts, windows  # noqa: F401
from seqweave.sharded.rules import fused_mixers, recurrences, short_convolutions  # noqa: F401
from seqweave.sharded.rules import bool_masks, feature_indices, kv_buffers, losses  # noqa: F401
from seqweave.sharded.rules import flex_calls, indexers, permutations  # noqa: F401

table.register_first()
