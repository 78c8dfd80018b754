"""A causal model in the style of nanoGPT, which no adapter knows."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEAD_SIZE, VOCABULARY = 32, 8, 50


def causal(query, key, value):
    heads_first = (each.transpose(1, 2) for each in (query, key, value))
    return functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        parts = (f(x).view(*x.shape[:2], -1, HEAD_SIZE) for f in (self.q, self.k, self.v))
        return self.out(self.attend(*parts).flatten(2))


class Block(nn.Module):
    def __init__(self, attend=causal):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention(attend)
        up, down = nn.Linear(WIDTH, 48, bias=False), nn.Linear(48, WIDTH, bias=False)
        self.mlp = nn.Sequential(up, nn.GELU(), down)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    """A stage of a pipeline has `embed` or `head` set to None."""

    def __init__(self, attend=causal, layers=2):
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(256, WIDTH)
        self.drop = nn.Dropout(0.0)
        self.blocks = nn.ModuleList(Block(attend) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, x, targets=None):
        if self.embed is not None:
            x = self.drop(self.embed(x) + self.places(torch.arange(x.size(1), device=x.device)))
        for block in self.blocks:
            x = block(x)
        if self.head is None:
            return x
        logits = self.head(self.norm(x))
        if targets is None:
            return (logits,)
        return logits, functional.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))
