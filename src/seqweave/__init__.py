"""Exact context-parallel attention for PyTorch."""

from seqweave.attention import Attention, Joint, attention
from seqweave.backends.protocol import Backend
from seqweave.backends.registry import available_backends, register_backend
from seqweave.errors import CommunicationError, RankMismatchError
from seqweave.integrations.backends import set_attention_backend
from seqweave.integrations.enable import disable_parallelism, enable_parallelism
from seqweave.integrations.interception import context_parallel
from seqweave.integrations.plans import Gather, Split
from seqweave.planning.config import ContextParallelConfig
from seqweave.planning.layouts import Layout
from seqweave.planning.masks import (
    BlockSparse,
    Causal,
    Documents,
    KeyPadding,
    MaskFunction,
    SlidingWindow,
    Spans,
)
from seqweave.runtime.context import ContextParallel
from seqweave.scope import attention_backend

__all__ = [
    "Attention",
    "Backend",
    "BlockSparse",
    "Causal",
    "CommunicationError",
    "ContextParallel",
    "ContextParallelConfig",
    "Documents",
    "Gather",
    "Joint",
    "KeyPadding",
    "Layout",
    "MaskFunction",
    "RankMismatchError",
    "SlidingWindow",
    "Spans",
    "Split",
    "attention",
    "attention_backend",
    "available_backends",
    "context_parallel",
    "disable_parallelism",
    "enable_parallelism",
    "register_backend",
    "set_attention_backend",
]
