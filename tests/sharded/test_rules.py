"""The rules, on random shapes and owners, against the operation on whole tensors."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

import seqweave as sw
from tests.reference import EXACT, gradient
from tests.sharded.tensors import listening, shard, unshard

ROUNDS = 3


def fixed(*shape):
    """A whole operand, the same on every rank and in both runs."""
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def changed(x, change, clone=True):
    x = x.clone() if clone else x
    view = x[..., :2]
    change(x)
    return x, view


def doubled(x, part):
    """With the source, which changes too if `part` gives a view."""
    return changed(x, lambda x: part(x).mul_(2))


def assign(x, index, value):
    return changed(x, lambda x: x.__setitem__(index, value))


def complex_of(x):
    return torch.complex(x, x * 2)


def attend(x, y, **options):
    return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (x, y, x + y)), **options)


def multi_head(x, y):
    weights = fixed(12, 4), fixed(12), None, None, False, 0.0, fixed(4, 4), fixed(4)
    x = x[:, :, 0].transpose(0, 1)
    return F.multi_head_attention_forward(x, x, x, 4, 2, *weights, need_weights=False)[0]


class Finite(torch.autograd.Function):
    """Zeros for infinities, which keep their gradients."""

    forward = staticmethod(lambda ctx, x: x.nan_to_num(0, 0, 0))
    backward = staticmethod(lambda ctx, gradient: gradient)


def with_gradient(x):
    leaf = x.detach().requires_grad_()
    leaf.requires_grad = True
    twice = leaf * 2
    twice.retain_grad()
    twice.register_hook(lambda grad: grad)
    return leaf.requires_grad, leaf.is_leaf, twice.is_leaf, leaf.grad, leaf.grad_fn


CONVERSIONS = "bfloat16 bool double float half int long cpu detach"
LIKE = "ones_like zeros_like rand_like randn_like"
ALONG = "argmax argmin argsort prod cumsum log_softmax logsumexp softmax std var unbind sort"
QUESTIONS = "dim element_size get_device ndimension nelement numel __len__ clone"
KINDS = "is_complex is_inference is_floating_point"
ATTRIBUTES = "shape device dtype layout ndim data output_nr mT"
FLAGS = "is_cpu is_cuda is_meta is_nested is_sparse"
AUTOGRAD = (
    "grad grad_fn is_leaf register_hook requires_grad requires_grad= requires_grad_ retain_grad"
)
ACTIVATIONS = "elu gelu hardswish hardtanh logsigmoid mish relu6 silu softplus glu"

# x and y are [2, tokens, 3, 4], and w is a whole tensor of that shape.
UNARY = """abs ceil cos erf exp expm1 floor neg reciprocal relu round sigmoid sign sin square tanh
    nan_to_num logical_not atan exp2 trunc"""
POSITIVE = "log log10 log2 log1p rsqrt sqrt"
BINARY = "add sub mul div true_divide remainder fmod logical_and logical_or"
CASES = {
    **{
        n: lambda x, y, w, n=n: getattr(torch, n)(x)
        for n in f"{UNARY} isfinite isinf isnan".split()
    },
    **{n: lambda x, y, w, n=n: getattr(x.abs(), n)() for n in POSITIVE.split()},
    **{
        n: lambda x, y, w, n=n: (
            getattr(x, n)(y),
            getattr(torch, n)(w[0], x),
            getattr(x, n)(w[:, :1]),
        )
        for n in f"{BINARY} eq ge gt le lt ne maximum minimum".split()
    },
    **{
        f"{n}_": lambda x, y, w, n=n: changed(x.abs(), lambda x: getattr(x, f"{n}_")())
        for n in f"{UNARY} {POSITIVE} zero".split()
    },
    **{
        f"{n}_": lambda x, y, w, n=n: changed(x, lambda x: getattr(x, f"{n}_")(w))
        for n in f"{BINARY} copy".split()
    },
    **{n: lambda x, y, w, n=n: getattr(F, n)(x) for n in ACTIVATIONS.split()},
    **{
        n + end: lambda x, y, w, n=n + end, a=arguments: getattr(x.clone(), n)(*a(x, y, w))
        for end in ("", "_")
        for names, arguments in {
            "addcdiv addcmul lerp": lambda x, y, w: (y, w),
            "clamp clip clamp_max clamp_min": lambda x, y, w: (0.1,),
            "masked_fill": lambda x, y, w: (w > 0, 2.0),
            "pow": lambda x, y, w: (2,),
        }.items()
        for n in names.split()
    },
    **{
        n + end: lambda x, y, w, n=n + end, c=count: getattr(x > 0, n)(*[w > 0][:c])
        for end in ("", "_")
        for n, count in {
            "bitwise_and": 1,
            "bitwise_or": 1,
            "bitwise_xor": 1,
            "bitwise_not": 0,
        }.items()
    },
    **{n: lambda x, y, w, n=n: getattr(x.detach(), n)() for n in CONVERSIONS.split()},
    **{
        n: lambda x, y, w, n=n: (getattr(x, n)(2), getattr(torch, n)(x, dim=-1))
        for n in ALONG.split()
    },
    **{
        n: lambda x, y, w, n=n: (
            [getattr(x, n)(*a) for a in ((0,), ((0, 1), True), (1,), ())],
            [getattr(x, n)(axis=axis, keepdims=True) for axis in (0, 1)],
        )
        for n in ("sum", "mean")
    },
    **{n: lambda x, y, w, n=n: getattr(x, n)() for n in f"{QUESTIONS} {KINDS}".split()},
    **{n: lambda x, y, w, n=n: getattr(x, n) for n in f"{ATTRIBUTES} {FLAGS}".split()},
    **dict.fromkeys(
        AUTOGRAD.split(),
        lambda x, y, w: with_gradient(x),
    ),
    **{n: lambda x, y, w, n=n: getattr(x, n)(x.shape) for n in ("new_ones", "new_zeros")},
    **{n: lambda x, y, w, n=n: getattr(torch, n)(x) for n in LIKE.split()},
    **{
        n: lambda x, y, w, n=n: [getattr(x.round(), n)(*a) for a in ((2,), ((0, 1), True), ())]
        for n in ("amax", "amin")
    },
    **{
        n: lambda x, y, w, n=n: (getattr(x, n)(2), getattr(x.round(), n)(), getattr(x, n)(other=w))
        for n in ("max", "min")
    },
    **{
        n: lambda x, y, w, n=n: getattr(x > 0, n)(w > 0) for n in ("__xor__", "__iand__", "__ior__")
    },
    **{
        n: lambda x, y, w, n=n: getattr(x.detach() * 5, n)(2)
        for n in ("floor_divide", "floor_divide_", "__floordiv__")
    },
    **{
        n: lambda x, y, w, n=n: getattr(torch.zeros_like(x), n)(0, 2)
        for n in ("normal_", "uniform_")
    },
    "concatenate": lambda x, y, w: torch.concatenate([x, y], axis=1),
    "outer": lambda x, y, w: torch.outer(x[0, :, 0, 0], fixed(3)),
    "stride": lambda x, y, w: (x.stride(-1), x.mT.stride(-1), x.clone().stride()[1:]),
    "__deepcopy__": lambda x, y, w: copy.deepcopy(x.detach()),
    "leaky_relu": lambda x, y, w: F.leaky_relu(x.clone(), 0.1, inplace=True),
    "leaky_relu_": lambda x, y, w: F.leaky_relu_(x.clone()),
    "where": lambda x, y, w: (torch.where(w > 0, x, y), torch.where(x > 0, w, other=y)),
    "complex": lambda x, y, w: torch.complex(x, w),
    "conj": lambda x, y, w: complex_of(x).conj().resolve_conj().imag,
    "resolve_conj": lambda x, y, w: complex_of(x).conj().resolve_conj().imag,
    "real": lambda x, y, w: complex_of(x).real,
    "imag": lambda x, y, w: complex_of(x).imag,
    "polar": lambda x, y, w: torch.polar(w.abs(), x),
    "__eq__": lambda x, y, w: (x == w, x == "marker", x != "marker"),
    "__invert__": lambda x, y, w: ~(x > 0),
    "__and__": lambda x, y, w: (w > 0) & (x > 0),
    "__or__": lambda x, y, w: (x > 0) | (w <= y),
    "__pow__": lambda x, y, w: (x**2, x / y, -x, 2 * x + w - y, x != y, x >= 0, x < 0, abs(x)),
    "__rdiv__": lambda x, y, w: 2 / x,
    "__rpow__": lambda x, y, w: 2**x,
    "__rsub__": lambda x, y, w: 1 - x,
    "fill_": lambda x, y, w: changed(
        x, lambda x: x.fill_(2).__iadd__(y).__imul__(w).__itruediv__(2)
    ),
    "to": lambda x, y, w: (x.to(torch.float64), w.float().to(x), x.detach().to("cpu", torch.int8)),
    "type": lambda x, y, w: (x.type(), x.type(torch.float64)),
    "type_as": lambda x, y, w: (x.type_as(w), w.type_as(x)),
    "contiguous": lambda x, y, w: x.mT.contiguous(),
    "is_contiguous": lambda x, y, w: x.mT.contiguous().is_contiguous(),
    "empty_like": lambda x, y, w: torch.empty_like(x).copy_(y),
    "full_like": lambda x, y, w: torch.full_like(x, 3),
    "new_empty": lambda x, y, w: x.new_empty(x.shape).shape,
    "new_tensor": lambda x, y, w: x.new_tensor([3]),
    "new_full": lambda x, y, w: x.new_full((2,), 3),
    "dropout": lambda x, y, w: (F.dropout(x, 0.4), F.dropout(y, 0.4, False), torch.rand(2)),
    "nn.functional.embedding": lambda x, y, w: F.embedding((x > 0).long(), fixed(2, 3)),
    "flip": lambda x, y, w: (x.flip(0, -1), torch.flip(x, dims=[2])),
    "view_as_complex": lambda x, y, w: torch.view_as_complex(x.unflatten(-1, (2, 2)).contiguous()),
    "view_as_real": lambda x, y, w: torch.view_as_real(complex_of(x)),
    "linear": lambda x, y, w: F.linear(x, w[0, 0], fixed(3)),
    "layer_norm": lambda x, y, w: F.layer_norm(x, (3, 4), w[0, 0]),
    "rms_norm": lambda x, y, w: F.rms_norm(x, (4,), w[0, 0, 0]),
    "all": lambda x, y, w: ((x > 0).all(-1), (x > -2).all(), (x > -1).all(1)),
    "any": lambda x, y, w: ((x > 0).any(dim=0, keepdim=True), (x > 2).any(), (x > 1).sum(1)),
    "index_select": lambda x, y, w: x.index_select(2, torch.tensor([2, 0])),
    "select": lambda x, y, w: (x.select(0, 1), x.select(-1, 1)),
    "norm": lambda x, y, w: (x.norm(dim=-1), torch.norm(x, 2, 0, True)),
    "vector_norm": lambda x, y, w: torch.linalg.vector_norm(x, dim=(0, 3)),
    "repeat_interleave": lambda x, y, w: x.repeat_interleave(2, dim=2),
    "roll": lambda x, y, w: x.roll(1, dims=-1),
    "normalize": lambda x, y, w: F.normalize(x, dim=-1),
    "topk": lambda x, y, w: (x.topk(2), x.topk(1, 0).values),
    "chunk": lambda x, y, w: (x.chunk(2), x.chunk(2, 1), torch.chunk(x, 2, dim=-1)),
    "split": lambda x, y, w: (x.split(2, 1), torch.split(x, [1, 3], dim=-1)),
    "split_with_sizes": lambda x, y, w: x.split_with_sizes([1, 0, x.size(1) - 1], 1),
    "tensor_split": lambda x, y, w: x.tensor_split(3, dim=1),
    "flatten": lambda x, y, w: (x.flatten(0, 1), x.flatten(1, 2), x.flatten(2), x.flatten()),
    "reshape": lambda x, y, w: x.reshape(-1, 4).reshape(2, -1, 6, 2),
    "reshape_as": lambda x, y, w: (x.flatten(1).reshape_as(y), w.flatten().reshape_as(x)),
    "squeeze": lambda x, y, w: (x[:1].squeeze(), x[:, :1].squeeze(1)),
    "unflatten": lambda x, y, w: x.flatten(0, 1).unflatten(0, (2, -1)),
    "unsqueeze": lambda x, y, w: (x.unsqueeze(1), x.unsqueeze(-1)),
    "view": lambda x, y, w: x.view(torch.tensor(2), -1, 12),
    "view_as": lambda x, y, w: x.flatten(2).view_as(w),
    "T": lambda x, y, w: x[0, :, 0].T,
    "t": lambda x, y, w: x[0, :, 0].t(),
    "movedim": lambda x, y, w: x.movedim(1, -1),
    "permute": lambda x, y, w: (x.permute(2, 0, 3, 1), torch.permute(x, (1, 0, 2, 3))),
    "swapaxes": lambda x, y, w: x.swapaxes(0, 1),
    "transpose": lambda x, y, w: (x.transpose(1, -1), torch.transpose(input=x, dim0=0, dim1=2)),
    "broadcast_to": lambda x, y, w: x[:1].broadcast_to(w.shape),
    "expand": lambda x, y, w: x[:, :, :1].expand(5, -1, -1, 2, 4),
    "expand_as": lambda x, y, w: (x[:1].expand_as(y), w[:, :1].expand_as(x)),
    "repeat": lambda x, y, w: x.repeat(2, 1, 3, 1, 2),
    "tile": lambda x, y, w: x.tile(2),
    "cat": lambda x, y, w: (torch.cat([w, x, w[:, :1], y], 1), torch.cat((x, w), dim=-1)),
    "concat": lambda x, y, w: torch.concat([w.new_empty(0), x, w[:, :0]], -3),
    "stack": lambda x, y, w: [torch.stack([w, x, y], dim) for dim in (0, 1, 2, -1)],
    "narrow": lambda x, y, w: (
        x.narrow(1, -1, 1),
        x.narrow(1, 1, x.size(1) - 1),
        x.narrow(3, 1, 2),
    ),
    "pad": lambda x, y, w: (F.pad(x, (1, 2)), F.pad(x, (0, 1, 0, 0, 2, 3), value=2.0)),
    "__getitem__": lambda x, y, w: (
        [x[:, 2:], x[1, :-1, None], x[None, ..., ::2], x[:, 4:2], x[..., -2:, 0, :], x[0]],
        [x[:, 0], x[1, -1]],
        fixed(2, 5)[(x > 0).long()],
    ),
    "__setitem__": lambda x, y, w: (
        assign(x, (..., slice(0, 4, 2)), y[..., :2]),
        assign(x, (0, slice(1, None)), w[1, 1:]),
        assign(x, (slice(None), slice(2)), 0.5),
    ),
    "__matmul__": lambda x, y, w: x @ w[0, 0].T,
    "matmul": lambda x, y, w: (torch.matmul(x, y.mT), w.movedim(1, -1) @ x.transpose(1, 2)),
    "bmm": lambda x, y, w: x[:, :, 0].bmm(w[:, :, 1].mT),
    "mm": lambda x, y, w: (x[0, :, 0].mm(fixed(4, 2)), x[0, :, 0].T.mm(y[1, :, 1])),
    "addmm": lambda x, y, w: torch.addmm(fixed(2), x.flatten(0, 2), fixed(4, 2), alpha=2),
    "baddbmm": lambda x, y, w: (
        torch.baddbmm(w[:, :, 0, :2], x[:, :, 0], fixed(2, 4, 2), beta=0.5),
        fixed(3, 3).baddbmm(batch1=x[0], batch2=y[1].mT),
    ),
    "einsum": lambda x, y, w: (
        torch.einsum("bthd, bthe -> bhde", x, y),
        torch.einsum("...d,ed->e...", [x, fixed(2, 4)]),
    ),
    "conv1d": lambda x, y, w: F.conv1d(x[0], fixed(2, 3, 2), fixed(2), padding=1),
    "conv2d": lambda x, y, w: F.conv2d(x.transpose(0, 1), fixed(3, 2, 2, 2)),
    "conv3d": lambda x, y, w: F.conv3d(x.transpose(0, 1)[:, None], fixed(2, 1, 1, 2, 2)),
    "scaled_dot_product_attention": lambda x, y, w: (
        attend(x, y, is_causal=True, scale=0.3),
        attend(x, y, attn_mask=fixed(2, 1, x.size(1), x.size(1))),
        attend(w, y),
        F.scaled_dot_product_attention(x.transpose(1, 2), fixed(2, 3, 5, 4), fixed(2, 3, 5, 2)),
        F.scaled_dot_product_attention(x, y, w, attn_mask=fixed(x.size(1), 3, 3)),
        F.scaled_dot_product_attention(x[0], y, w),
    ),
    "attention": lambda x, y, w: (
        sw.attention(x, y, w, mask=sw.SlidingWindow(2), softcap=2.0, sinks=w[0, 0, :, 0]),
        sw.attention(x, w, w, return_lse=True),
        sw.Attention(causal=True)(x, y, x, joint=sw.Joint(w[:, :1], w[:, :2], w[:, :2])),
        sw.attention(x, y, x, is_causal=True, joint=sw.Joint(w, w, w, "rear")),
    ),
    "multi_head_attention_forward": lambda x, y, w: multi_head(x, y),
    "size": lambda x, y, w: (x.size(), x.size(-3), x.size(dim=2)),
    "__hash__": lambda x, y, w: x in {x},
    "_base": lambda x, y, w: x.clone()._base,
    "_version": lambda x, y, w: x.clone().add_(1)._version,
    "__repr__": lambda x, y, w: bool(repr(x)),
    "__format__": lambda x, y, w: bool(f"{x}"),
}
REFUSED = {
    "as_strided": lambda x: x[:, 1:].as_strided((2,), (1,)),
    "data=": lambda x: setattr(x, "data", x * 2),
}

# No rule covers these, or the rule must decline.
GATHERED = {
    "unknown": lambda x, y, w: torch.fft.fft(x, dim=1).real,
    "across tokens": lambda x, y, w: (x.cumsum(1), x.softmax(1), x.flip(1), x.roll(1), x.max(1)),
    "one token": lambda x, y, w: (
        x[:, ::2],
        x[:, [0, 0]],
        x[:, :1] + y,
        x[:, :1].expand_as(w),
    ),
    "indices": lambda x, y, w: torch.where(x > 0),
    "sharded table": lambda x, y, w: torch.embedding(x[0, :, 0], torch.tensor([0, 0])),
    "mask index": lambda x, y, w: (x[w > 0], w[x > 0]),
    "other owners": lambda x, y, w: (
        x[:, 1:] * y[:, :-1] + torch.cat([x, y], 1)[:, 1 : -x.size(1)].flip(1)
    ),
    "norm of tokens": lambda x, y, w: (F.layer_norm(x, x.shape[1:]), F.group_norm(x, 1)),
    "into a whole": lambda x, y, w: (w.clone().add_(x), assign(w, 0, x[1])),
    "unknown in place": lambda x, y, w: changed(x, lambda x: x.cumsum_(1)),
    "index in place": lambda x, y, w: (assign(x, w > 0, 1.0), assign(x, (slice(None), 0), w[:, 0])),
    "out": lambda x, y, w: torch.add(w.detach(), 1, out=y.detach().clone()),
    "convolution": lambda x, y, w: F.conv1d(x[:, :, 0].mT, fixed(2, 4, 3), padding=2),
    "eager attention": lambda x, y, w: (x[:, :, 0] @ y[:, :, 0].mT).softmax(-1) @ x[:, :, 1],
    "reflection": lambda x, y, w: F.pad(x.repeat(1, 2, 1, 1).movedim(1, -1)[0], (1, 1), "reflect"),
    "to Python": lambda x, y, w: (x.tolist(), bool((x > 0).any())),
}
# These move a few rows, and gather only for some owners.
MOVE_ROWS = "other owners", "convolution", "reflection", "index in place"

# Each runs with both lists of owners. In the second, one rank has one token and another has none.
EDGE_OWNERS = [0, 1, 2, 2, 1, 0], [0, 2, 2, 2, 2]
EDGES = {
    "padding of heads": lambda x, y, w: F.pad(x.transpose(1, 2), (0, 0, 0, 3)),
    "spread of equal values": lambda x, y, w: (x * (w[:, :1] > 0)).std(1),
    "infinite extreme": lambda x, y, w: w[:, 0] + Finite.apply((x - torch.inf).amax(1)),
    "mean of other types": lambda x, y, w: (
        (x > 0).mean(dtype=torch.float64),
        complex_of(x).mean(1).imag,
    ),
    "loss changed in place": lambda x, y, w: F.cross_entropy(
        x.flatten(0, 2), y.argmax(-1).flatten(), reduction="sum"
    ).div_(3),
    "labels as bytes": lambda x, y, w: F.cross_entropy(
        x.flatten(0, 2), w.argmax(-1).flatten().byte(), fixed(4).abs()
    ),
    "bias for each token": lambda x, y, w: F.linear(x[0, :, 0], fixed(4, 4), w[0, :, 0]),
    "table of integers": lambda x, y, w: torch.embedding(x[0].argmax(-1), torch.tensor([0, 0]), -1),
    "new from shards": lambda x, y, w: x.new_tensor(y.detach()),
    "mask that was expanded": lambda x, y, w: x.masked_scatter(
        (y[..., :1] > -9).expand_as(x).clone(), w
    ),
    "index that was expanded": lambda x, y, w: x.gather(
        1, (y[..., :1] > 0).long().expand_as(x).clone()
    ),
    "learned bias from other ranks": lambda x, y, w: (
        F.scaled_dot_product_attention(x, y, w, attn_mask=x.flip(1)[..., :3]),
        attend(x, y, attn_mask=(y.flip(1)[:, :, 0] @ w[:, :, 0].mT)[:, None]),
    ),
    "overwritten": lambda x, y, w: x.index_copy(1, torch.arange(x.size(1)).flip(0), y.detach()),
    "infinity near a window": lambda x, y, w: F.adaptive_avg_pool1d(
        x.detach().masked_fill(w > 1, torch.inf)[:, :, 0].mT, 3
    ),
    "dropout in place": lambda x, y, w: changed(x, lambda x: F.dropout(x, 0.4, inplace=True)),
    "regrouped slice": lambda x, y, w: doubled(
        torch.cat([x, y, x[:, :1]], 1), lambda x: x[:, 1:].reshape(-1, 2, 12)
    ),
    "pool at the edge": lambda x, y, w: F.avg_pool3d(x[None], 3, 1, 1),
    "copy of a slice": lambda x, y, w: (
        doubled(x, lambda x: x[:, :-1].contiguous()),
        doubled(x, lambda x: x.split(2, 1)[0].unsqueeze(0).contiguous()),
        doubled(x, lambda x: x[:, :-1].reshape(-1, 4)),
        (x[:, :-1].is_contiguous(), x[:1, 1:].is_contiguous(), (x[:, 1:] * 2).is_contiguous()),
    ),
    "view of a slice": lambda x, y, w: (
        doubled(x, lambda x: x[:1, :-1].contiguous()),
        doubled(x, lambda x: x[:, :-1].reshape(2, -1, 4)),
        doubled(x, lambda x: x[..., :2].reshape(2, -1, 2)),
        doubled(x, lambda x: x.contiguous().flatten(0, 1)),
    ),
    "copy of one token": lambda x, y, w: (
        doubled(x, lambda x: x.transpose(1, 2).contiguous()),
        doubled(x, lambda x: x.transpose(1, 2).reshape(6, -1, 4)),
        F.dropout(x.transpose(1, 2).contiguous(), 0.5),
    ),
    "other as a keyword": lambda x, y, w: (w[:, :1].expand_as(other=x), w.view_as(other=x)),
    "view of a pool": lambda x, y, w: changed(
        F.avg_pool2d(x.transpose(1, 2).contiguous(), 3, 1, 1), lambda x: x.view(-1).mul_(2), False
    ),
    "one value for each group": lambda x, y, w: F.group_norm(x[0, :, 0], 4, w[0, 0, 0], w[1, 0, 0]),
    "norms with no eps": lambda x, y, w: (
        F.group_norm(x[0], 1, w[0, 0, :, 0], eps=0),
        F.instance_norm(x[0], weight=w[0, 0, :, 0], eps=0),
    ),
}


def flat(value):
    if isinstance(value, (list, tuple)):
        return [leaf for each in value for leaf in flat(each)]
    return [value]


def check(name, case, cp, seed, dim=1, owners=None):
    """Gives the operations that gathered."""
    draw = random.Random(f"{name} {seed}")
    owners = owners or [draw.randrange(cp.size) for _ in range(draw.choice([1, 2, 3, 4, 7, 12]))]
    owners = sorted(owners) if seed % 2 else owners
    torch.manual_seed(seed)
    data = torch.randn(3, 2, len(owners), 3, 4, dtype=torch.float64)
    ours, theirs = (data.clone().requires_grad_() for _ in "12")
    owners = owners if dim == 1 else [draw.randrange(cp.size) for _ in range(data.size(dim + 1))]
    torch.manual_seed(seed)
    with listening() as gathers:
        got = flat(case(*(shard(each, cp, dim, owners) for each in ours[:2]), ours[2]))
    torch.manual_seed(seed)
    expected = flat(case(*theirs))

    losses = [0 * ours.sum(), 0 * theirs.sum()]
    for result, truth in zip(got, expected, strict=True):
        if not isinstance(truth, Tensor):
            assert result == truth
            continue
        assert result.shape == truth.shape and result.requires_grad == truth.requires_grad
        result = unshard(result)
        assert_close(result, truth, **EXACT)
        upstream = torch.randn(truth.shape, dtype=torch.float64)
        for side, each in enumerate((result, truth)):
            losses[side] = losses[side] + (each * upstream).sum().abs()
    for loss in losses:
        loss.backward()
    assert_close(gradient(ours), gradient(theirs), **EXACT)
    return gathers


def check_all(cases, verify):
    cp = sw.ContextParallel()
    for name, case in cases.items():
        try:
            verify(name, case, cp)
        except Exception as error:
            raise AssertionError(f"case {name}") from error


@pytest.mark.ranks(3)
def test_rules_match_the_whole_operation_and_gather_nothing():
    def verify(name, case, cp):
        for seed in range(ROUNDS):
            assert check(name, case, cp, seed) == []

    check_all(CASES, verify)
    moving = {name: GATHERED[name] for name in MOVE_ROWS}
    check_all(moving, lambda name, case, cp: [check(name, case, cp, n) for n in range(ROUNDS)])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", [0, 2, 3])
@pytest.mark.slow
def test_rules_match_whichever_dimension_is_sharded(dim):
    check_all(CASES | GATHERED, lambda name, case, cp: check(name, case, cp, dim, dim))


@pytest.mark.ranks(3)
def test_what_has_no_rule_gathers_and_matches():
    def verify(name, case, cp):
        assert any([check(name, case, cp, seed) for seed in range(ROUNDS)])  # noqa: C419

    check_all({name: GATHERED[name] for name in GATHERED if name not in MOVE_ROWS}, verify)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("owners", EDGE_OWNERS)
def test_edge_cases_match(owners):
    check_all(EDGES, lambda name, case, cp: check(name, case, cp, 0, owners=owners))


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_the_tensors_own_memory_is_refused(name):
    x = shard(fixed(2, 3).requires_grad_(), sw.ContextParallel(), 1, [0, 0, 0])
    with pytest.raises(ValueError, match="own memory"):
        REFUSED[name](x)
