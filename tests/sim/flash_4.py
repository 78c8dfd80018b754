"""flash-attn 4 checks its arguments and compiles, on fake tensors. This fills in the values."""

import math
from functools import wraps
from types import SimpleNamespace

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from tests.sim import attention, events
from tests.sim.memory import as_a_kernel, each_tensor, host_view


def install(interface):
    interface._flash_attn_fwd = _simulated(interface._flash_attn_fwd, _forward)
    interface._flash_attn_bwd = _simulated(interface._flash_attn_bwd, _backward)


def _simulated(real, fill):
    @wraps(real)  # which shares its cache of compiled kernels
    def call(*tensors, **keywords):
        with as_a_kernel(), events.unrecorded():
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (tensors, keywords))
                shapes = real(*args, **kwargs)
            results = each_tensor(lambda each: attention.empty_like(each.device, each), shapes)
            named = _in_atens_terms(*each_tensor(host_view, tensors), **keywords)
            fill(named, *each_tensor(host_view, results))
        return results

    return call


def _forward(named, out, lse, *_):
    attention.flash_forward(named, out, lse, None)
    lse.masked_fill_(lse == math.inf, -math.inf)  # its mark of a row that sees nothing


def _backward(named, *grads):
    attention.flash_backward(named, *grads[:3])


def _in_atens_terms(query, key, value, out=None, grad_out=None, lse=None, **keywords):
    if keywords["softcap"] or keywords.get("block_sparse_tensors"):
        raise NotImplementedError("the simulator has no values for a softcap or a block mask")
    return SimpleNamespace(
        query=query,
        key=key,
        value=value,
        out=out,
        grad_out=grad_out,
        logsumexp=lse,
        cum_seq_q=host_view(keywords["cu_seqlens_q"]),
        cum_seq_k=host_view(keywords["cu_seqlens_k"]),
        max_q=keywords["max_seqlen_q"] or math.inf,
        max_k=keywords["max_seqlen_k"] or math.inf,
        is_causal=keywords["causal"],
        window_size_left=keywords["window_size_left"],
        window_size_right=keywords["window_size_right"],
        scale=keywords["softmax_scale"],
    )
