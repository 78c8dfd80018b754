"""What seqweave asks of a kernel."""

import enum
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seqweave.backends.block_sparsity import BlockSparsity


class Form(enum.Flag):
    """The kinds of kernel call. A backend's self-check tries each apart."""

    FULL = enum.auto()
    SINGLE = enum.auto()  # one query, or one key
    CAUSAL = enum.auto()
    WINDOW = enum.auto()
    PACKED = enum.auto()
    BIAS = enum.auto()
    BLOCKS = enum.auto()


@dataclass(frozen=True)
class Request:
    """What one attention call needs of its backend."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    value_size: int
    scale: float = 1.0
    gradients: bool = False
    bias: bool = False  # the mask holds a tensor or a function
    softcap: bool = False
    dropout: bool = False
    plain: bool = False  # self-attention, full or causal: a few large tiles whose shapes recur
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)
    cudnn_enabled: bool = field(default_factory=torch.backends.cuda.cudnn_sdp_enabled)
    blocks: bool = False  # the mask holds blocks that the planner does not read, and no bias
    grouped: bool = True  # K and V may have fewer heads than the query
    forms: Form = ~Form(0)  # those to check before the backend is chosen


@dataclass(frozen=True)
class Packing:
    """Sequences laid end to end in a batch of one. Offsets are int32, on the device, from 0."""

    query_offsets: Tensor  # [sequences + 1], flash-attn's cu_seqlens_q
    key_offsets: Tensor  # [sequences + 1]
    longest_query: int
    longest_key: int


@dataclass(frozen=True)
class Options:
    """One kernel call's arguments. A backend gets only those that it says it takes."""

    scale: float
    # Query i sees keys up to i. Set only for equally many queries and keys, and without a bias.
    causal: bool = False
    # (left, right), inclusive, anchored bottom right, None where unlimited. Replaces `causal`.
    # A limit is set only for at least as many keys as queries.
    window: tuple[int | None, int | None] = (None, None)
    packing: Packing | None = None
    softcap: float | None = None
    # Added to the scaled and capped scores. 4-D, broadcastable, float32 (float64 for float64).
    # It may hide whole rows: in forward their results are ignored, in backward their LSE is finite.
    bias: Tensor | None = None
    # Multiplies the probabilities: 0 or 1 / (1 - p), as [batch, heads, queries, keys].
    dropout: Tensor | None = None
    # For a backend that draws its own dropout: below 1, and a seed that backward gets again.
    dropout_p: float = 0.0
    seed: int = 0
    sm_margin: int = 0  # SMs that a persistent kernel should leave to a transfer in flight
    # With these, a row that sees nothing must give zeros and an LSE of -inf.
    blocks: BlockSparsity | None = None


class Backend:
    """A local attention kernel. Subclass it, and pass an instance to `register_backend`.

    Tensors are `[batch, length, heads, head size]`, never empty, with a last stride of 1 and any
    other strides. The K/V heads divide the query's. Every backend computes full and causal
    attention; seqweave cuts its work into those unless the backend takes more.
    """

    name: str
    takes_window = False
    takes_packing = False  # only together with windows
    takes_bias = False
    broadcasts_bias = False  # it never expands a bias, so a launch with one may be large
    takes_blocks = False
    takes_softcap = False
    takes_dropout = False  # as a factor for each probability
    draws_dropout = False  # from `dropout_p` and `seed`; wins over `takes_dropout`
    has_lse = True  # if not, `forward` returns None for it, and no call that merges is accepted
    blockwise = False  # it holds all scores of a call at once, so calls must be small
    exact = True  # if not, as when it quantises, the self-check allows a larger error
    downloads = False  # `refusal` may fetch code, so it is asked only when the backend is named

    def refusal(self, request: Request) -> str | None:
        """Say whether this kernel can serve a request. No kernel may run here.

        Args:
            request: The call's device, dtype, sizes and features.

        Returns:
            The reason to refuse, such as "it takes float32 only", or None to accept.
        """
        return None

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype to which inputs are cast for the kernel."""
        return dtype

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor | None]:
        """Compute attention on one launch's tokens.

        Args:
            query: `[batch, queries, heads, head size]`. No input may be written to.
            key: `[batch, keys, K/V heads, head size]`.
            value: `[batch, keys, K/V heads, V head size]`.
            options: The scale, and whichever other options this backend says it takes.

        Returns:
            A new output, `[batch, queries, heads, V head size]`, and the natural-log LSE,
            `[batch, heads, queries]` in float32 (float64 for float64).
        """
        raise NotImplementedError

    def backward(
        self,
        grad_out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute one launch's share of the gradients.

        A backend that does not override this is refused calls that need gradients.

        Args:
            grad_out: The upstream gradient, shaped as the output.
            query: As in `forward`.
            key: As in `forward`.
            value: As in `forward`.
            out: The output merged over all keys on all ranks, not this launch's own.
            lse: The LSE merged likewise, `[batch, heads, queries]`, contiguous and finite.
            options: As in `forward`.

        Returns:
            These keys' share of dQ, and these queries' share of dK and dV.
        """
        raise NotImplementedError

    @property
    def has_backward(self) -> bool:
        return type(self).backward is not Backend.backward


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, which takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """Views with length and heads swapped, to or from SDPA's order."""
    return [tensor.transpose(1, 2) for tensor in tensors]
