"""Models that make a video chunk by chunk, with a K/V cache of their own."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import seqweave as sw
from tests.models.transformers.models import CLOSE, assert_same_generation, pair, tokens
from tests.reference import compare, inputs
from tests.usage import no_gathers

pytestmark = pytest.mark.ranks(3)
HEADS, SIZE, CHUNKS = 4, 8, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, cache, start):
        query, *new = self.qkv(x).unflatten(2, (3, HEADS, SIZE)).unbind(2)
        kept = [self.store(cache, name, each, start) for name, each in zip("kv", new, strict=True)]
        out = functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (query, *kept)))
        return x + self.out(out.transpose(1, 2).flatten(2))

    def store(self, cache, name, new, start):
        if "end" not in cache:
            cache[name] = torch.cat([cache[name], new], 1) if name in cache else new
            return cache[name]
        buffer, count, sink = cache[name], new.size(1), 5
        if start + count > buffer.size(1):  # evict the oldest, apart from the first few
            start = buffer.size(1) - count
            buffer[:, sink:start] = buffer[:, sink + count :].clone()
        by_slice = name == "k" or torch.compiler.is_compiling()
        buffer[:, slice(start, start + count) if by_slice else start + torch.arange(count)] = new
        cache["end"].fill_(start + count)
        return buffer[:, : start + count]


class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, caches, start):
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache, start)
        return x


def preallocated(chunk, device="cpu"):
    def one():
        cache = {name: torch.zeros(1, CHUNKS * chunk, HEADS, SIZE, device=device) for name in "kv"}
        return cache | {"end": torch.zeros(1, dtype=torch.long, device=device)}

    return [one(), one()]


@torch.no_grad()
def stream(cp, model, alone, caches, expected_caches, chunk, count=CHUNKS + 3):
    sent = []
    for at in range(count):
        x = torch.randn(1, chunk, 32)
        with cp.record() as record, no_gathers():
            got = model(x, caches, at * chunk)
        assert_close(got, alone(x, expected_caches, at * chunk), **CLOSE)
        sent.append(record.bytes_sent)
    return sent


def twins(cp):
    sw.enable_parallelism(model := copy.deepcopy(alone := Video()), cp)
    return model, alone


@pytest.mark.parametrize(("chunk", "device"), [(48, "meta"), (47, "cpu")])
def test_a_preallocated_cache_is_written_read_and_rolled_in_shares(chunk, device):
    cp, expected = sw.ContextParallel(), preallocated(chunk)
    caches = sw.shard_cache(preallocated(chunk, device), cp, dim=1)
    sent = stream(cp, *twins(cp), caches, expected, chunk)
    flat = sent[1:] if chunk % cp.size == 0 else sent[1:CHUNKS]  # or rolling moves the tokens
    assert max(flat) <= 1.05 * sent[1]
    for cache, whole in zip(caches, expected, strict=True):
        assert cache["k"].local.untyped_storage().nbytes() <= 1.1 * whole["k"].nbytes / cp.size
        assert_close(cache["k"].numpy(), whole["k"].numpy(), **CLOSE)


def test_a_growing_cache_is_not_sent_again():
    cp = sw.ContextParallel()
    sent = stream(cp, *twins(cp), [{}, {}], [{}, {}], 48)
    assert max(sent) <= 1.1 * sent[0]


def test_compiled_blocks_take_a_sharded_cache():
    cp = sw.ContextParallel()
    model, alone = twins(cp)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    stream(cp, model, alone, sw.shard_cache(preallocated(12), cp, dim=1), preallocated(12), 12, 3)


def test_a_cache_with_no_such_dimension_is_refused():
    with pytest.raises(ValueError, match="no float tensor that has a dimension 5"):
        sw.shard_cache(preallocated(4), sw.ContextParallel(), dim=5)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_static_cache_of_transformers(kind, early):
    (alone, model), ids, found = pair(kind), tokens(40), []
    with no_gathers() if kind == "llama" else torch.no_grad():
        assert_same_generation(alone, model, ids, cache_implementation="static")
    for each in (alone, model):
        cache = transformers.StaticCache(each.config, 90)
        if early:
            cache.early_initialization(2, 2, 8, torch.float32, "cpu")
        with torch.no_grad():
            found.append([each(part, cache=cache).logits for part in (ids, ids[:, :1], ids)])
    assert_close(*found, **CLOSE)
    assert cache.layers[-1].keys.local.size(2) == 30


@pytest.mark.parametrize("mask", [None, sw.Causal()], ids=["all", "causal"])
def test_queries_visit_a_long_history_forward_and_backward(mask):
    dense = None if mask is None else torch.ones(11, 200, dtype=torch.bool).tril(189)
    cp, layouts = sw.ContextParallel(), (sw.Layout.zigzag(11, 3), sw.Layout.striped(200, 3))
    with cp.record() as record:
        compare(cp, inputs(11, 200), *layouts, mask=mask, dense=dense)
    assert not any("key" in each.contents for each in record.transfers)
