"""Exact context-parallel attention for PyTorch."""

from seqweave.attention import Attention, Joint, attention
from seqweave.backends.protocol import Backend
from seqweave.backends.registry import available_backends, register_backend
from seqweave.config import ContextParallelConfig
from seqweave.context import ContextParallel
from seqweave.errors import CommunicationError, RankMismatchError
from seqweave.halo import halo
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import (
    BlockSparse,
    Causal,
    Documents,
    KeyPadding,
    Mask,
    MaskFunction,
    SlidingWindow,
    Spans,
)
from seqweave.models.backend_choice import set_attention_backend
from seqweave.models.check import check_model
from seqweave.models.enable import disable_parallelism, enable_parallelism
from seqweave.models.manual.plans import Gather, Split
from seqweave.models.manual.sdpa_interception import context_parallel
from seqweave.models.serving.serve import serve
from seqweave.scan import scan
from seqweave.schedule.clusters import Cluster
from seqweave.scope import attention_backend
from seqweave.sharded.caches import shard_cache
from seqweave.sharded.opaque import token_wise

__version__ = "0.1.0"

__all__ = [
    "Attention",
    "Backend",
    "BlockSparse",
    "Causal",
    "Cluster",
    "CommunicationError",
    "ContextParallel",
    "ContextParallelConfig",
    "Documents",
    "Gather",
    "Joint",
    "KeyPadding",
    "Layout",
    "Mask",
    "MaskFunction",
    "RankMismatchError",
    "SlidingWindow",
    "Spans",
    "Split",
    "attention",
    "attention_backend",
    "available_backends",
    "check_model",
    "context_parallel",
    "disable_parallelism",
    "enable_parallelism",
    "halo",
    "register_backend",
    "scan",
    "serve",
    "set_attention_backend",
    "shard_cache",
    "token_wise",
]
