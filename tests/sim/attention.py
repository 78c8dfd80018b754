"""PyTorch's CUDA attention. Its C++ checks the arguments and allocates; this fills in the values.

Causal masks are anchored, and rows that see nothing are marked, as each real kernel does it.
"""

import math
from collections import Counter
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.sim import events
from tests.sim.memory import HOST, each_tensor, host_view
from tests.sim.operators import replace_kernel

calls = Counter()  # by the operator's name and its number of queries
_ROWS = 1024  # of the scores that are held at once


def install(_):
    aten = torch.ops.aten
    for name, fill, allocate in (
        ("_flash_attention_forward", flash_forward, _by_kernel),
        ("_flash_attention_backward", flash_backward, _by_kernel),
        ("_scaled_dot_product_efficient_attention", _sdpa_forward, _by_kernel),
        ("_scaled_dot_product_efficient_attention_backward", _sdpa_backward, _by_kernel),
        ("_scaled_dot_product_cudnn_attention", _sdpa_forward, _by_shapes),
        ("_scaled_dot_product_cudnn_attention_backward", _sdpa_backward, _by_shapes),
    ):
        replace_kernel(getattr(aten, name).default, partial(_run, fill, allocate))


def _run(fill, allocate, op, real, named):
    calls[op.overloadpacket.__name__, named["query"].size(-3 if "flash" in op.name() else -2)] += 1
    arguments = {each.name.rstrip("_"): each.default_value for each in op._schema.arguments}
    arguments |= {name.rstrip("_"): host_view(each) for name, each in named.items()}
    with events.unrecorded():
        results = allocate(op, real, named)
        if arguments["dropout_p"]:
            raise NotImplementedError("the simulator does not draw a kernel's own dropout")
        fill(SimpleNamespace(**arguments), *each_tensor(host_view, results)[:3])
    return results


def _by_kernel(op, real, named):
    return real()


def _by_shapes(op, real, named):
    """cuDNN's library needs a driver, so only torch's refusals that come before it are real."""
    query = named["query"]
    if query.size(2) == 1 and torch.cuda.get_device_capability()[0] == 10:
        real()  # which raises
    if named["key"].size(2) == 1:
        raise RuntimeError("cuDNN does not take a single key")
    shapes = op(**{name: each_tensor(partial(empty_like, "meta"), x) for name, x in named.items()})
    return each_tensor(partial(empty_like, query.device), shapes)


def empty_like(device, tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def flash_forward(a, out, lse, _):
    for rows, keys, scores in _sequences(a):
        own_out, own_lse = scores.attend(_heads_first(a.value[keys]))
        _heads_first(out[rows]).copy_(own_out)
        lse[..., rows] = own_lse.nan_to_num(neginf=math.inf)


def flash_backward(a, *grads):
    for rows, keys, scores in _sequences(a):
        tensors = map(_heads_first, (a.value[keys], a.out[rows], a.grad_out[rows]))
        found = scores.differentiate(*tensors, a.logsumexp[..., rows])
        for grad, part, each in zip(grads, (rows, keys, keys), found, strict=True):
            _heads_first(grad[part]).copy_(each)


def _sequences(a):
    """The queries, keys and scores of each packed sequence, or of the whole batch."""
    parts = [(slice(None), slice(None))]
    if a.cum_seq_q is not None:
        cuts = [[slice(*ends) for ends in pairwise(x.tolist())] for x in (a.cum_seq_q, a.cum_seq_k)]
        parts = zip(*cuts, strict=True)
    sides = a.window_size_left, 0 if a.is_causal else a.window_size_right
    left, right = (math.inf if side is None or side < 0 else side for side in sides)
    for rows, keys in parts:
        query, key = _heads_first(a.query[rows]), _heads_first(a.key[keys])
        if query.size(-2) > a.max_q or key.size(-2) > a.max_k:
            raise RuntimeError("a sequence is longer than the longest one that was declared")
        anchor = key.size(-2) - query.size(-2)
        yield rows, keys, Scores(query, key, a.scale, anchor - left, anchor + right)


def _heads_first(tensor):
    return tensor.transpose(-2, -3)


def _sdpa_forward(a, out, lse, _):
    own_out, own_lse = _sdpa_scores(a).attend(a.value)
    out.copy_(own_out)
    if a.compute_log_sumexp:
        lse.fill_(math.inf).flatten(2)[..., : out.size(2)] = own_lse.nan_to_num(neginf=0)


def _sdpa_backward(a, *grads):
    lse = a.logsumexp.flatten(2)[..., : a.out.size(2)]
    found = _sdpa_scores(a).differentiate(a.value, a.out, a.grad_out, lse)
    for grad, each in zip(grads, found, strict=True):
        if grad is not None:
            grad.copy_(each)


def _sdpa_scores(a):
    return Scores(a.query, a.key, a.scale, -math.inf, 0 if a.is_causal else math.inf, a.attn_bias)


class Scores:
    """Of `[..., heads, tokens, size]` tensors. Query i sees key j if `low <= j - i <= high`."""

    def __init__(self, query, key, scale, low, high, bias=None):
        self.groups = query.size(-3) // key.size(-3)
        self.query, self.key = query.float(), self._for_each_head(key)
        self.scale = query.size(-1) ** -0.5 if scale is None else scale
        self.low, self.high = low, high
        self.bias = None if bias is None else bias.expand(*query.shape[:-1], key.size(-2))

    def attend(self, value):
        value, outs, lses = self._for_each_head(value), [], []
        for _, scores in self._by_rows():
            lses.append(scores.logsumexp(-1))
            outs.append((scores - lses[-1].nan_to_num(neginf=0)[..., None]).exp() @ value)
        return torch.cat(outs, -2), torch.cat(lses, -1)

    def differentiate(self, value, out, grad_out, lse):
        """The output and LSE may cover more keys than these."""
        value, grad_queries, grad_key, grad_value = self._for_each_head(value), [], 0, 0
        for rows, scores in self._by_rows():
            upstream = grad_out[..., rows, :].float()
            weights = (scores - lse[..., rows, None]).exp()
            mean = (upstream * out[..., rows, :]).sum(-1, keepdim=True)
            grad_scores = weights * (upstream @ value.mT - mean) * self.scale
            grad_queries.append(grad_scores @ self.key)
            grad_key = grad_key + grad_scores.mT @ self.query[..., rows, :]
            grad_value = grad_value + weights.mT @ upstream
        shared = (each.unflatten(-3, (-1, self.groups)).sum(-3) for each in (grad_key, grad_value))
        return torch.cat(grad_queries, -2), *shared

    def _by_rows(self):
        i, j = (torch.arange(each.size(-2), device=HOST) for each in (self.query, self.key))
        for start in range(0, len(i), _ROWS):
            rows = slice(start, start + _ROWS)
            scores = self.query[..., rows, :] @ self.key.mT * self.scale
            if self.bias is not None:
                scores += self.bias[..., rows, :]
            distance = j - i[rows, None]
            hidden = (distance < self.low) | (distance > self.high)
            yield rows, scores.masked_fill_(hidden, -math.inf)

    def _for_each_head(self, tensor):
        return tensor.float().repeat_interleave(self.groups, -3)
