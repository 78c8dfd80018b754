"""A backend that returns no LSE is allowed exactly where nothing has to be merged."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

import seqweave as sw
from tests.backends.stand_ins.machine import fresh_registry
from tests.generators import random_config, random_layout, random_mask
from tests.reference import causal, compare, inputs, reference

ULYSSES = sw.ContextParallelConfig(ulysses_degree=3)
ALLGATHER = sw.ContextParallelConfig(allgather_degree=3)
RING = sw.ContextParallelConfig(ring_degree=3)


class Sdpa(sw.Backend):
    name = "sdpa"
    has_lse = False
    takes_bias = True

    def forward(self, query, key, value, options):
        out = scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (query, key, value)),
            options.bias,
            is_causal=options.causal,
            scale=options.scale,
            enable_gqa=True,
        )
        if options.bias is not None and not query.requires_grad:  # as some kernels do
            out = out.masked_fill(options.bias.isneginf().all(-1, keepdim=True), torch.nan)
        return out.transpose(1, 2), None

    def backward(self, grad_out, query, key, value, out, lse, options):
        with torch.inference_mode(False):
            leaves = [each.detach().requires_grad_() for each in (query, key, value)]
            return torch.autograd.grad(self.forward(*leaves, options)[0], leaves, grad_out)


def matches(config, tensors, layout, kv_layout=None, dense=None, **keywords):
    cp = sw.ContextParallel(config)
    lse = reference(*tensors, dense)[1][:, :, cp.positions(layout)]

    def attend(*shards, return_lse, **keywords):
        return sw.attention(*shards, backend="sdpa", **keywords), lse

    with fresh_registry():
        sw.register_backend(Sdpa())
        compare(cp, tensors, layout, kv_layout, dense=dense, attend=attend, **keywords)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("config", [ULYSSES, ALLGATHER, None])
def test_it_runs_where_each_query_meets_all_its_keys_at_once(config):
    mask = torch.rand(2, 1, 14, 14) < 0.6
    mask[0, 0, 5] = False
    layout = sw.Layout.contiguous(14, 3)
    matches(config, inputs(14), layout)
    matches(config, inputs(14), layout, is_causal=True, dense=causal(14))
    matches(config, inputs(14), layout, mask=mask, dense=mask)


@pytest.mark.ranks(3)
def test_it_is_refused_on_all_ranks_where_a_merge_is_needed():
    layout = sw.Layout.contiguous(14, 3)
    for config, keywords in ((RING, {}), (ULYSSES, {"sinks": torch.randn(4)})):
        with pytest.raises(ValueError, match="returns no LSE"):
            matches(config, inputs(14), layout, **keywords)
    matches(ULYSSES, inputs(14), layout)


def test_it_is_refused_where_the_lse_is_asked_for():
    with fresh_registry(), pytest.raises(ValueError, match="returns no LSE"):
        sw.register_backend(Sdpa())
        sw.attention(*inputs(5), backend="sdpa", return_lse=True)


@pytest.mark.ranks(3)
def test_random_calls_are_right_or_refused():
    ran = 0
    for seed in range(60):
        rng, ranks = random.Random(seed), dist.get_world_size()
        torch.manual_seed(seed)
        keys = rng.randint(1, 30)
        queries = rng.choice([keys, rng.randint(1, 30)])
        mask, twin = random_mask(rng, 2, 4, queries, keys, depth=1, dense=True)
        layouts = random_layout(rng, queries, ranks), random_layout(rng, keys, ranks)
        config = rng.choice([None, random_config(rng, ranks)])
        try:
            matches(config, inputs(queries, keys), *layouts, mask=mask, dense=twin)
            ran += 1
        except ValueError as error:
            assert "returns no LSE" in str(error)
    assert 10 < ran < 60
