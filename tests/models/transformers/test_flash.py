"""`flash_attention_2` has masks of its own. The reference is transformers on a stand-in."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import modeling_flash_attention_utils as host

import seqweave as sw
from tests.models.transformers.models import (
    CLOSE,
    assert_same_generation,
    assert_same_step,
    packed,
    padded,
    pair,
)


def flash(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    ahead = torch.arange(k.size(1)) - torch.arange(k.size(1) - q.size(1), k.size(1))[:, None]
    visible = (ahead <= 0) | (not causal)
    if window_size[0] >= 0:
        visible &= (ahead >= -window_size[0]) & (ahead <= window_size[1])
    tensors = (each.transpose(1, 2) for each in (q, k, v))
    options = {"attn_mask": visible, "scale": softmax_scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(*tensors, **options).transpose(1, 2)


def flash_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    pairs = (q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k)
    parts = zip(*(each[None].split(ends.diff().tolist(), 1) for each, ends in pairs), strict=True)
    return torch.cat([flash(*part, 0.0, softmax_scale, causal, window_size)[0] for part in parts])


@contextlib.contextmanager
def flash_pair(model_type):
    kernels = flash, flash_varlen, None, host._pad_input, host._unpad_input
    loaded = kernels, (host._lazy_define_process_function(flash_varlen), None)
    models = pair(model_type)
    for model in models:
        model.config._attn_implementation = "flash_attention_2"
    stand_in = mock.patch.object(host, "lazy_import_flash_attention", return_value=loaded)
    with stand_in, sw.attention_backend("math"):
        yield models


@pytest.mark.ranks(3)
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_documents_and_padding_follow_one_process(model_type):
    one_row = packed([7, 1, 15])
    ends = torch.tensor([0, 4, 23], dtype=torch.int32)
    flattened = {
        "cu_seq_lens_q": ends,
        "cu_seq_lens_k": ends,
        "max_length_q": 19,
        "max_length_k": 19,
    }
    ones, gap = torch.ones(1, 23, dtype=torch.long), (torch.arange(23) != 20)[None]
    with flash_pair(model_type) as (alone, parallel):
        for inputs in (
            one_row,
            {**one_row, "attention_mask": ones},  # which counts as none, so the documents hold
            {**one_row, "attention_mask": ones, "use_cache": True},
            {**one_row, "attention_mask": gap},
            {**one_row, **flattened},
            packed(),  # in a batch, flash attention does not read the positions
            padded(),
        ):
            assert_same_step(alone, parallel, inputs)
            assert_close(parallel.eval()(**inputs).logits, alone.eval()(**inputs).logits, **CLOSE)
        ids, mask = (padded()[name][:, :19] for name in ("input_ids", "attention_mask"))
        assert_same_generation(alone, parallel, ids, attention_mask=mask)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_patched_flash_function_is_not_replaced():
    def sharper(query, key, value, *_, **__):
        return flash(2 * query, key, value, causal=True)

    name = "transformers.integrations.flash_attention._flash_attention_forward"
    with flash_pair("llama") as models, mock.patch(name, sharper):
        assert_same_step(*models, packed())
