"""The attention function and module."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from seqweave import learned_bias, scope
from seqweave.backends import hardware
from seqweave.backends.registry import check_name
from seqweave.context import ContextParallel
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Causal, Mask, as_mask, evaluate_traced
from seqweave.ops.attention import op, repeats
from seqweave.ops.attention.arguments import Arguments
from seqweave.ops.attention.room import room_for
from seqweave.ops.tangents import tangent_error


@dataclass(frozen=True, eq=False)
class Joint:
    """Tokens that every rank has whole. They count once, before or after the sharded tokens.

    Args:
        query: `[batch, joint length, heads, head size]`, the same on every rank.
        key: Likewise. At the front it may be longer than the query, as a reused prefix is.
        value: As long as the key.
        strategy: "front" or "rear": where these tokens lie, in masks and in the output.

    Raises:
        ValueError: For another strategy.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    strategy: str = "front"

    def __post_init__(self) -> None:
        if self.strategy not in ("front", "rear"):
            raise ValueError(f'joint strategy must be "front" or "rear", got {self.strategy!r}')


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cp: ContextParallel | None = None,
    layout: Layout | None = None,
    kv_layout: Layout | None = None,
    mask: Mask | Tensor | None = None,
    is_causal: bool = False,
    joint: Joint | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
    return_lse: bool = False,
) -> Any:
    """This rank's rows of what one device would compute on the whole sequence.

    Every rank of `cp` must make the call, and its backward, with the same settings.

    Args:
        query: This rank's shard, `[batch, local queries, heads, head size]`.
        key: `[batch, local keys, K/V heads, head size]`. The K/V heads divide the query's.
        value: `[batch, local keys, K/V heads, V head size]`.
        cp: The ranks. By default those of the enclosing `context_parallel` or parallel model, or
            else this process alone.
        layout: Which positions each rank's queries have. Without one, shards are contiguous in
            rank order, and a call on several ranks takes no mask.
        kv_layout: The same for keys and values. It defaults to `layout`.
        mask: A `Mask`, or a bool or additive tensor, in global positions. A row that sees no key
            gives zeros. An additive one may require a gradient, and gets that of this rank's rows.
        is_causal: Joins `Causal()` to the mask. The queries are the last tokens.
        joint: Tokens that every rank has whole. Their rows are part of the output.
        scale: Multiplies the scores. By default `1 / sqrt(head size)`.
        dropout_p: The probability with which each weight is dropped.
        softcap: Scores become `softcap * tanh(scores / softcap)`, before a mask is added.
        sinks: `[heads]`, a logit for each head that takes weight and adds no value.
        backend: The kernel's name. By default that of `attention_backend`, or "auto".
        return_lse: Also return the log-sum-exp of each row's scores.

    Returns:
        The output, `[batch, local queries, heads, V head size]`. With `return_lse`, also the
        natural-log LSE, `[batch, heads, local queries]`, which has no gradient.

    Raises:
        ValueError: On all ranks, if an argument is wrong on any, or the backend refuses the call.
        RankMismatchError: If the ranks differ in a shape, layout, mask or option.
        CommunicationError: If a peer has failed, or does not come in time.
    """
    if not type(query) is type(key) is type(value) is Tensor and _overridden(query, key, value):
        return handle_torch_function(
            attention,
            (query, key, value),
            query,
            key,
            value,
            cp=cp,
            layout=layout,
            kv_layout=kv_layout,
            mask=mask,
            is_causal=is_causal,
            joint=joint,
            scale=scale,
            dropout_p=dropout_p,
            softcap=softcap,
            sinks=sinks,
            backend=backend,
            return_lse=return_lse,
        )
    around = scope.state.scope
    if around.router is not None and isinstance(query, Tensor) and isinstance(key, Tensor):
        extras = (kv_layout, mask, joint, sinks)
        ordered = is_causal or return_lse or any(each is not None for each in extras)
        around = around.router.route(around, query, key, cp, layout, ordered)
    if cp is None or cp is around.cp:
        cp = around.cp
        if layout is None:
            layout, kv_layout = around.layout, around.kv_layout if kv_layout is None else kv_layout
    if cp is not None and not isinstance(cp, ContextParallel):
        raise ValueError(f"cp must be a seqweave.ContextParallel, got {type(cp).__name__}")
    if kv_layout is layout:
        kv_layout = None  # its default, so that it is encoded and read once
    known = None
    is_simple = joint is None and sinks is None and return_lse is False and layout is not None
    if is_simple and cp is not None and not torch.compiler.is_compiling():
        shards, placed = (query, key, value), (layout, kv_layout)
        settings = is_causal, scale, dropout_p, softcap, backend, around.backend
        if known := repeats.signature(shards, placed, mask, *settings):
            out = repeats.run(cp._cp_group, known, shards, around.layer)
            if out is not None:
                return out
    joints = [joint.query, joint.key, joint.value] if isinstance(joint, Joint) else [None] * 3

    # The op raises for what is found here too, so that every rank hears of it.
    deferred_error = _wrong_type(
        ("query, key and value", (query, key, value), (Tensor,)),
        ("joint", (joint,), (Joint, type(None))),
        ("joint query, key and value", joints if isinstance(joint, Joint) else (), (Tensor,)),
        ("layout and kv_layout", (layout, kv_layout), (Layout, type(None))),
        ("mask", (mask,), (Mask, Tensor, type(None))),
        ("scale and softcap", (scale, softcap), (float, Real, type(None))),
        ("dropout_p", (dropout_p,), (float, Real)),
        ("sinks", (sinks,), (Tensor, type(None))),
        ("backend", (backend,), (str, type(None))),
    )
    deferred_error = deferred_error or _partly_meta([query, key, value, *joints, sinks, mask])
    if deferred_error:
        usable = isinstance(query, Tensor) and not query.is_meta
        query = key = value = query if usable else torch.empty(0, device="cpu")
        layout = kv_layout = mask = joint = scale = softcap = sinks = backend = None
        joints, dropout_p = [None] * 3, 0.0
    mask = None if mask is None else as_mask(mask)
    if is_causal:
        mask = _CAUSAL if mask is None else mask & _CAUSAL
    if mask is not None and mask.traced:
        queries = _whole_length(query, layout, joints[0])
        keys = _whole_length(key, layout if kv_layout is None else kv_layout, joints[1])
        mask = evaluate_traced(mask, (query.size(0), query.size(2), queries, keys), query.device)
    mask_data = [] if mask is None else list(mask.data)
    if mask_data and not query.is_meta and any(each.is_meta for each in mask_data):
        deferred_error = "tensors must be on one device; a mask's is on meta"
        mask, mask_data = None, []
    if _needs_gradients(mask_data):
        assert mask is not None
        is_special = joint is not None or sinks is not None or softcap is not None or return_lse
        is_special = is_special or (backend or around.backend) not in ("auto", "native")
        is_placed = layout is not None or cp is None or cp.size == 1
        if mask.spec in learned_bias.MASKS and is_placed and not (is_special or deferred_error):
            given = (query, key, value), mask_data[0], "causal" in mask.spec, cp
            return learned_bias.attend(*given, (layout, kv_layout), scale, dropout_p, around.stream)
        deferred_error = deferred_error or (
            "a float mask gets its gradient only alone or with Causal(), with a layout, and with "
            "no named backend, joint, sinks, softcap or return_lse; else pass mask.detach()"
        )

    tensors: list[Any] = [*_autocast([query, key, value, *joints]), sinks]
    deferred_error = deferred_error or tangent_error(tensors + mask_data)
    gradients = _needs_gradients(tensors)
    keeps = gradients and not (cp is not None and cp._saves_memory)
    may_keep = keeps and not torch.compiler.is_compiling() and type(query) is Tensor
    room = 0
    if (
        keeps
        and not may_keep
        and cp is not None
        and layout is not None
        and joint is None
        and sinks is None
    ):
        layouts = layout, layout if kv_layout is None else kv_layout
        room = room_for(tensors[:3], *cp._planning, layouts, "" if mask is None else mask.spec)
    flat: tuple[Any, ...] = (
        *tensors,
        _dropout_seed(query.device, around.stream) if dropout_p > 0 else None,
        None if cp is None else cp._handle,
        () if layout is None else layout.data,
        () if kv_layout is None else kv_layout.data,
        mask_data,
        "" if layout is None else layout.spec,
        "" if kv_layout is None else kv_layout.spec,
        "" if mask is None else mask.spec,
        "" if joint is None else joint.strategy,
        around.backend if backend is None else backend,
        around.layer,
        deferred_error,
        scale,
        softcap,
        dropout_p,
        gradients,
        bool(return_lse),
        may_keep,
        room,
    )
    out, lse = op.run(arguments := Arguments(*flat))
    if known and cp is not None:
        repeats.remember(cp._cp_group, known, arguments, placed)
    return (out, lse.squeeze(3).transpose(1, 2).contiguous()) if return_lse else out


class Attention(nn.Module):
    """`attention` as a module with no parameters. A keyword of the call wins over the module's.

    Args:
        causal: The default for `is_causal`.
        scale: The default for `scale`.
        backend: The default for `backend`.
        cp: The default for `cp`.

    Raises:
        ValueError: If no backend has that name.
    """

    def __init__(
        self,
        *,
        causal: bool = False,
        scale: float | None = None,
        backend: str | None = None,
        cp: ContextParallel | None = None,
    ) -> None:
        super().__init__()
        if backend is not None:
            check_name(backend)
        self.causal, self.scale, self.backend, self.cp = causal, scale, backend, cp

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> Any:
        """Takes the arguments of `attention`, and has its results and errors."""
        own = {
            "is_causal": self.causal,
            "scale": self.scale,
            "backend": self.backend,
            "cp": self.cp,
        }
        given = {name: each for name, each in keywords.items() if each is not None}
        return attention(query, key, value, **{**keywords, **own, **given})

    def extra_repr(self) -> str:
        return f"causal={self.causal}, scale={self.scale}, backend={self.backend}"


_CAUSAL = Causal()
_STREAM_STEP = 2**40 + 1  # far from anything that a kernel adds to a seed


def _overridden(*tensors: Any) -> bool:
    """Whether a tensor subclass wants to run the call, as it may with torch's own functions."""
    return not torch.compiler.is_dynamo_compiling() and has_torch_function(tensors)


def _wrong_type(*rules: tuple[str, Any, tuple[type, ...]]) -> str:
    for name, values, types in rules:
        for value in values:
            if not isinstance(value, types):
                return f"{name} must be of type {types[0].__name__}, got {type(value).__name__}"
    return ""


def _partly_meta(values: list[Any]) -> str:
    """One meta tensor would send the whole op to its shape-only kernel, which cannot object."""
    on_meta = [value.is_meta for value in values if isinstance(value, Tensor)]
    mixed = any(on_meta) and not all(on_meta)
    return "tensors must be on one device; some are on meta" if mixed else ""


def _dropout_seed(device: torch.device, stream: int) -> Tensor:
    """From torch's generator, so that a checkpoint's replay draws it again.

    Kernels need it on the host. Only in a CUDA graph, which must draw anew, is it on the device.
    """
    captured = not torch.compiler.is_compiling() and hardware.is_capturing(device)
    seed = torch.randint(2**62, (), device=device if captured else "cpu")
    return seed + stream * _STREAM_STEP if stream else seed


def _needs_gradients(tensors: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _whole_length(shard: Tensor, layout: Layout | None, joint: Tensor | None) -> int:
    length = shard.size(1) if layout is None else layout.length
    return length if joint is None else length + joint.size(1)


def _autocast(tensors: list[Any]) -> list[Any]:
    """Under autocast, inputs take its dtype, as they do in SDPA."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype, cast = torch.get_autocast_dtype(device), (torch.float32, torch.bfloat16, torch.float16)
    return [t.to(dtype) if t is not None and t.dtype in cast else t for t in tensors]
