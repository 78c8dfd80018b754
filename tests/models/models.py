"""Small plain models, and a comparison of a parallel model with its one-process twin."""

import copy

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from tests.reference import EXACT, gradient

WIDTH, HEADS = 16, 4
PLAN = {"blocks.0": {"x": sw.Split(1)}, "norm": sw.Gather(1)}


class SdpaAttention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x, source, mask=None):
        tensors = self.query(x), *self.key_value(source).chunk(2, -1)
        return self.attend(*(each.unflatten(-1, (HEADS, -1)) for each in tensors), mask).flatten(2)

    def attend(self, query, key, value, mask):
        tensors = (each.transpose(1, 2) for each in (query, key, value))
        return scaled_dot_product_attention(*tensors, mask, is_causal=self.causal).transpose(1, 2)


class OwnAttention(SdpaAttention):
    def __init__(self, causal):
        super().__init__(causal)
        self.inner = sw.Attention(causal=causal)

    def attend(self, query, key, value, mask):
        return self.inner(query, key, value, mask=mask)


class Block(nn.Module):
    def __init__(self, kind, causal):
        super().__init__()
        self.own, self.cross, self.mlp = kind(causal), kind(False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, context=None, mask=None):
        x = x + self.own(x, x, mask)
        if context is not None:
            x = x + self.cross(x, context)
        return x + self.mlp(x).tanh()


class Stack(nn.Module):
    """It has a Linear before the split and one after the gather."""

    def __init__(self, kind=SdpaAttention, causal=True, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.embed, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 5)
        self.blocks = nn.ModuleList(Block(kind, causal) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.double()

    def forward(self, x, context=None, mask=None):
        x = self.embed(x)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x, context, mask=mask)
            else:
                x = checkpoint(block, x, context, mask, use_reentrant=self.reentrant)
        return self.head(self.norm(x))


def tokens(length, batch=2):
    return torch.randn(batch, length, WIDTH, dtype=torch.float64)


def twins(model, *args, **keywords):
    """The model made parallel, and a copy that is not."""
    alone = copy.deepcopy(model)
    sw.enable_parallelism(model, *args, **keywords)
    return model, alone


def tensors_in(output):
    if isinstance(output, dict):
        output = list(output.values())
    return [output] if isinstance(output, torch.Tensor) else list(output)


def assert_same_gradients(model, alone, close=EXACT):
    ours, theirs = (
        torch.cat([gradient(each).flatten() for each in which.parameters()])
        for which in (model, alone)
    )
    assert theirs.any()
    assert_close(ours, theirs, **close)


def assert_twins(model, alone, *args, close=EXACT, **keywords):
    """Outputs and gradients match."""
    model.zero_grad(), alone.zero_grad()
    expected = tensors_in(alone(*copy.deepcopy(args), **copy.deepcopy(keywords)))
    found = tensors_in(model(*args, **keywords))
    assert_close(found, expected, **close)
    upstream = [torch.randn_like(each) for each in expected]
    torch.autograd.backward(found, upstream)
    torch.autograd.backward(expected, upstream)
    assert_same_gradients(model, alone, close)


def lengths_seen(module):
    """A list that grows by the number of tokens that this rank holds of each input."""
    seen = []
    module.register_forward_pre_hook(
        lambda _, args: seen.append(getattr(args[0], "local", args[0]).size(1))
    )
    return seen
