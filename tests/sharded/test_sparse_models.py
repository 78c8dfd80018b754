"""Sparse attention inside models: flex attention, permutations, and masks chosen from the data."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import seqweave as sw
from tests.sharded.parity import check

LENGTH, WIDTH = 48, 16
ORDER = torch.randperm(LENGTH, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.up, self.down = mix, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.mix(self.up(x)))


class Model(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.blocks = nn.ModuleList([Block(mix), Block(mix)])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def model_of(mix):
    torch.manual_seed(0)
    return Model(mix)


def tokens():
    return torch.randn(2, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1))


def put_back(x):
    out = torch.empty_like(x)
    out[:, ORDER] = x.sin()
    return out


def by_head(x):
    x = x.unflatten(2, (2, -1))
    order = torch.stack([ORDER, ORDER.flip(0)], dim=1)[None, :, :, None]
    return x.gather(1, order.expand(2, -1, -1, 8)).flatten(2)


PERMUTATIONS = {
    "index": lambda x: x[:, ORDER],
    "index from the end": lambda x: x[..., ORDER - LENGTH, :],
    "index_select": lambda x: x.index_select(1, ORDER.int()),
    "with repeats": lambda x: x[:, ORDER // 2],
    "through a longer order": lambda x: x[:, ORDER.repeat(2)][:, torch.arange(5, 5 + LENGTH)],
    "assignment": put_back,
    "index_copy": lambda x: x.index_copy(1, ORDER, x.cos()),
    "for each head": by_head,
    "take_along_dim": lambda x: x.take_along_dim(torch.stack([ORDER, ORDER // 3])[..., None], 1),
    "tiles of a grid": lambda x: x.view(2, 4, 2, 3, 2, WIDTH).transpose(2, 3).flatten(1, 4),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", PERMUTATIONS)
def test_a_permutation_gathers_nothing(name):
    assert check(model_of(PERMUTATIONS[name]), tokens(), share=0.55) == []


@pytest.mark.ranks(3)
def test_a_permutation_sends_each_token_once():
    cp, model = sw.ContextParallel(), model_of(PERMUTATIONS["index"])
    sw.enable_parallelism(model, cp, sharded_outputs=True)
    with torch.no_grad(), cp.record() as record:
        model(tokens())
    leaving = (cp.rank == ORDER // 16) & (torch.arange(LENGTH) // 16 != cp.rank)
    sent = sum(each.sent for each in record.transfers if each.operation == "halo")
    assert sent == 2 * leaving.sum() * 2 * WIDTH * 4  # blocks, samples, bytes


@pytest.mark.ranks(3)
def test_an_index_out_of_range_raises_as_on_one_device():
    model = model_of(lambda x: x[:, ORDER + 1])
    sw.enable_parallelism(model)
    with pytest.raises(IndexError):
        model(tokens())


def flex_mix(heads, kv_heads):
    def mix(x):
        query = x.unflatten(2, (heads, -1)).transpose(1, 2)
        key, value = query[:, :kv_heads].cos(), query[:, :kv_heads]
        bias = x.detach()[..., 0]  # sharded too

        def score_mod(score, b, h, i, j):
            return torch.tanh(score) * (h + 1) - 0.1 * (i - j).abs() + bias[b, j]

        def mask_mod(b, h, i, j):
            return j <= i + 4 * h

        mask = create_block_mask(mask_mod, None, heads, LENGTH, LENGTH, "cpu", BLOCK_SIZE=16)
        out, extra = flex_attention(
            query, key, value, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return (out * extra.lse[..., None]).transpose(1, 2).flatten(2)

    return mix


@pytest.mark.ranks(3)
def test_flex_attention_sees_global_positions_forward_and_backward():
    torch.compiler.reset()
    with mock.patch.object(flex, "_validate_device", lambda *tensors: None):  # allows gradients
        for heads in 2, 4:  # the second number is a symbol to the compiler
            assert check(model_of(flex_mix(heads, 2)), tokens(), share=None) == []


def top_k_mix(x):
    query = x.unflatten(2, (2, -1))
    pooled = query.unflatten(1, (-1, 16)).mean(2).transpose(1, 2)
    scores = pooled @ pooled.cos().mT
    mask = sw.BlockSparse(scores >= scores.topk(3).values[..., -1:], 16)
    return sw.attention(query, query.cos(), query, mask=mask & sw.Causal()).flatten(2)


@pytest.mark.ranks(3)
def test_blocks_chosen_from_pooled_queries_and_keys():
    assert check(model_of(top_k_mix), torch.randn(2, 7 * 16, WIDTH)) == []
