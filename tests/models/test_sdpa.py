import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import seqweave as sw
from seqweave.sdpa_call import sharded_sdpa
from tests.reference import EXACT

# Query, key and value shapes, the mask's shape and dtype, and keywords.
CALLS = [
    ((2, 4, 7, 8), (2, 4, 7, 8), None, {"is_causal": True, "scale": 0.9}),
    ((2, 4, 7, 8), (2, 4, 10, 8), None, {"is_causal": True}),
    ((2, 4, 10, 8), (2, 4, 7, 8), None, {"is_causal": True}),
    ((2, 4, 7, 8), (2, 2, 7, 8), None, {"enable_gqa": True}),
    ((2, 4, 7, 8), (1, 1, 7, 8), None, {}),
    ((2, 1, 7, 8), (2, 4, 7, 8), None, {}),
    ((2, 4, 7, 8), (2, 4, 10, 8), ((7, 10), torch.bool), {}),
    ((2, 4, 7, 8), (2, 4, 10, 8), ((1, 1, 1, 10), torch.bool), {}),
    ((2, 4, 7, 8), (2, 4, 10, 8), ((4, 1, 10), torch.float64), {}),
    ((7, 8), (7, 8), None, {"is_causal": True}),
    ((2, 7, 8), (2, 7, 8), ((2, 7, 7), torch.float64), {}),
    ((3, 2, 4, 7, 8), (3, 2, 4, 7, 8), ((3, 1, 1, 7, 7), torch.bool), {}),
]


@pytest.mark.ranks(3)
def test_calls_keep_the_meanings_of_sdpa():
    cp = sw.ContextParallel()
    for query_shape, key_shape, mask, keywords in CALLS:
        whole = [torch.randn(shape).double() for shape in (query_shape, key_shape, key_shape)]
        if mask:
            shape, dtype = mask
            mask = torch.randn(shape).double()
            mask = mask > -0.5 if dtype == torch.bool else mask
        layouts = [sw.Layout.zigzag(each.size(-2), 3) for each in whole]
        shards = [cp.shard(*each, dim=-2) for each in zip(whole, layouts, strict=True)]
        out = sharded_sdpa(cp, *layouts[:2], *shards, mask, **keywords)
        expected = scaled_dot_product_attention(*whole, mask, **keywords)
        assert_close(cp.unshard(out, layouts[0], dim=-2), expected, **EXACT)


def test_grouped_heads_need_enable_gqa():
    query, key = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        sharded_sdpa(None, None, None, query, key, key)
