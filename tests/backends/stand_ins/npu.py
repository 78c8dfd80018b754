"""torch_npu's attention ops, under their schemas in torch_npu 2.14."""

import math
from types import SimpleNamespace

import torch

from tests.backends.stand_ins.aten import by_name
from tests.backends.stand_ins.core import HALF, attend, band, gradients, require

_INPUTS = "Tensor query, Tensor key, Tensor value"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_LIMITS = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0"
)
_FORWARD = f"{_INPUTS}, int head_num, str input_layout, {_MASKS}, float scale=1., {_LIMITS}"
_BACKWARD = (
    f"{_INPUTS}, Tensor dy, int head_num, str input_layout, *, {_MASKS}, Tensor? softmax_max=None, "
    "Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, "
    f"float scale_value=1., {_LIMITS}"
)
_MODE = (
    'int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", '
    "Tensor? sink=None"
)
_V1 = f"int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, {_MODE}"
_V3 = f"SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, {_MODE}"
_FOUR = "Tensor, Tensor, Tensor, Tensor"
_TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def _bias(a, scale):
    batch, heads, queries, _ = a.query.shape
    keys = a.key.size(2)
    require(a.input_layout == "BNSD" and a.head_num == heads, "another layout")
    require(a.query.dtype in (*HALF, torch.float32), a.query.dtype)
    require(a.key.shape == a.value.shape, "two head sizes")
    bias = torch.zeros(queries, keys)
    if a.pse is not None:
        require(a.pse.shape in ((batch, heads, queries, keys), (1, heads, queries, keys)), "a pse")
        require(a.pse.dtype == a.query.dtype and a.pse.isfinite().all(), "this pse")
        bias = a.pse.float() * scale
    if a.atten_mask is None:  # the mode and the limits are then ignored
        return bias
    require(a.atten_mask.dtype in (torch.bool, torch.uint8), "an additive mask")
    if a.sparse_mode == 1:
        leading = (), (1, 1), (batch, 1), (batch, heads)
        require(a.atten_mask.shape in [(*each, queries, keys) for each in leading], "a mask")
        require(a.inner_precise == 2 or not a.atten_mask.all(-1).any(), "a hidden row")
        return torch.where(a.atten_mask, -math.inf, bias)
    mask = a.atten_mask
    require(mask.shape == (2048, 2048) and mask[::97].equal(_TRIANGLE[::97]), "another mask")
    anchor = keys - queries
    limits = {2: (None, 0, 0), 3: (None, 0, anchor), 4: (a.pre_tockens, a.next_tockens, anchor)}
    return bias + band(queries, keys, *limits[a.sparse_mode])


def _statistic(tensor, shape):
    require(tensor.dtype == torch.float32 and tensor.shape == (*shape, 8), "a statistic's shape")
    require(tensor.is_contiguous() and (tensor == tensor[..., :1]).all(), "unequal lanes")
    return tensor[..., 0]


def _lanes(tensor):
    return tensor[..., None].repeat(1, 1, 1, 8)


def _forward(a):
    out, lse = attend(a.query, a.key, a.value, a.scale, _bias(a, a.scale))
    return out, _lanes(lse - 0.75), _lanes(torch.full_like(lse, math.exp(0.75))), torch.empty(0)


def _backward(a):
    peak, total = (_statistic(each, a.query.shape[:3]) for each in (a.softmax_max, a.softmax_sum))
    given = a.query, a.key, a.value, a.attention_in, peak + total.log()
    return *gradients(a.dy, *given, a.scale_value, _bias(a, a.scale_value)), None, None


def _update(a):
    outs = a.prev_attn_out, a.cur_attn_out
    require(a.input_layout == "SBH" and outs[0].dim() == 3, "a layout other than SBH")
    require(outs[0].shape == outs[1].shape and outs[0].dtype == outs[1].dtype, "unlike outputs")
    tokens, batch, _ = outs[0].shape
    shape = batch, a.prev_softmax_max.size(1), tokens
    peaks = torch.stack([_statistic(t, shape) for t in (a.prev_softmax_max, a.cur_softmax_max)])
    totals = torch.stack([_statistic(t, shape) for t in (a.prev_softmax_sum, a.cur_softmax_sum)])
    require(peaks.isfinite().all() and (peaks > 0).all(), "a peak that is not positive")
    weights = totals * (peaks - peaks.amax(0)).exp()
    shares = (weights / weights.sum(0)).permute(0, 3, 1, 2)[..., None]
    out = (torch.stack(outs).unflatten(3, (shape[1], -1)) * shares).sum(0).flatten(2)
    return out.to(outs[0].dtype), _lanes(peaks.amax(0)), _lanes(weights.sum(0))


_OPS = {
    "npu_fusion_attention": (
        f"({_FORWARD}, {_V1}, Tensor? dropout_mask=None, int seed=0, int offset=0)"
        f" -> ({_FOUR}, int, int, int)",
        lambda a: (*_forward(a), 0, 0, 0),
    ),
    "npu_fusion_attention_grad": (
        f"({_BACKWARD}, int seed=0, int offset=0, int numels=0, {_V1}) -> ({_FOUR}, Tensor)",
        _backward,
    ),
    "npu_fusion_attention_v3": (
        f"({_FORWARD}, {_V3}) -> ({_FOUR}, Tensor, Tensor)",
        lambda a: (*_forward(a), torch.empty(0), torch.empty(0)),
    ),
    "npu_fusion_attention_grad_v3": (
        f"({_BACKWARD}, Tensor? seed=None, Tensor? offset=None, {_V3}) -> ({_FOUR}, Tensor)",
        _backward,
    ),
    "npu_ring_attention_update": (
        "(Tensor prev_attn_out, Tensor prev_softmax_max, Tensor prev_softmax_sum, "
        "Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, *, "
        'Tensor? actual_seq_qlen=None, str input_layout="SBH", str input_softmax_layout="")'
        " -> (Tensor, Tensor, Tensor)",
        _update,
    ),
}
_library = torch.library.Library("npu_stand_in", "FRAGMENT")
for _name, (_schema, _kernel) in _OPS.items():
    _library.define(_name + _schema)
    _library.impl(_name, by_name(getattr(torch.ops.npu_stand_in, _name).default, _kernel), "CPU")


def torch_npu(names=tuple(_OPS)):
    return SimpleNamespace(**{name: getattr(torch.ops.npu_stand_in, name) for name in names})


def torch_npu_2_9():
    return torch_npu(["npu_fusion_attention", "npu_fusion_attention_grad"])
