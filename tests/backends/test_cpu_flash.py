"""What the CPU's fused kernel is handed."""

from unittest import mock

import pytest

import seqweave as sw
from seqweave._torch import kernels
from tests.reference import compare, inputs


@pytest.mark.parametrize(
    ("queries", "kv_heads", "copied"),
    [(256, 4, True), (255, 4, False), (256, 2, False)],
    ids=["far apart", "few queries", "close together"],
)
def test_keys_are_copied_head_by_head_where_that_pays(queries, kv_heads, copied):
    tensors = inputs(queries, 40, heads=2 * kv_heads, kv_heads=kv_heads, size=64)
    layouts = sw.Layout.contiguous(queries, 1), sw.Layout.contiguous(40, 1)
    compare(sw.ContextParallel(), tensors, layout=layouts[0], kv_layout=layouts[1])
    with mock.patch.object(
        kernels, "cpu_flash_attention", wraps=kernels.cpu_flash_attention
    ) as kernel:
        sw.attention(*tensors, backend="cpu_flash")
    for given, own in zip(kernel.call_args.args[1:], tensors[1:], strict=True):
        assert given.is_contiguous() == copied
        assert (given.data_ptr() != own.data_ptr()) == copied
