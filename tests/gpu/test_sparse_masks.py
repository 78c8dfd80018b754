"""Block masks that stay on the device, tensor masks, and flex attention inside a model."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

import seqweave as sw
from tests.gpu.cases import (
    CLOSE,
    DEVICE,
    DTYPE,
    SIZE,
    needs_accelerator,
    needs_cuda,
    on_device,
    syncs_forbidden,
)
from tests.gpu.test_kernels import compare_alone, usable
from tests.ops.test_sparse import own_rows, pairs_of, top_k
from tests.reference import causal, compare, contexts, inputs, reference
from tests.sharded.test_sparse_models import LENGTH, model_of, tokens

pytestmark = needs_accelerator
LONG = 1000


@pytest.mark.parametrize(("name", "size"), [("flex", 64), ("flex", 128), ("flash_4", 256)])
def test_a_block_sparse_kernel_matches_float64(name, size):
    usable(name, blocks=True)
    blocks, tensors = (
        top_k(4, -(-LONG // size), -(-LONG // size)),
        inputs(LONG, size=SIZE, dtype=DTYPE),
    )
    mask, dense = sw.BlockSparse(blocks.to(DEVICE), size), pairs_of(blocks, size, LONG)
    compare_alone(name, tensors, mask=mask, dense=dense)
    compare_alone(name, tensors, mask=mask & sw.Causal(), dense=dense & causal(LONG))


@needs_cuda
def test_new_blocks_make_the_host_wait_for_nothing():
    tensors = [each.to(DEVICE).requires_grad_() for each in inputs(LONG, size=SIZE, dtype=DTYPE)]
    first, second = top_k(2, 4, 8, 8).to(DEVICE)

    def step(blocks):
        out = sw.attention(*tensors, mask=sw.BlockSparse(blocks, 128))
        torch.autograd.grad(out, tensors, out.detach())
        return out.detach()

    step(first)
    with syncs_forbidden():
        out = step(second)
    expected, _ = reference(*(each.cpu() for each in tensors), pairs_of(second.cpu(), 128, LONG))
    assert_close(out.cpu().double(), expected, **CLOSE)


@pytest.mark.ranks(2)
def test_ranks_give_their_own_rows(ranks):
    blocks, layout = top_k(4, 8, 8), sw.Layout.from_sizes([512, LONG - 512])
    for cp in contexts(ranks):
        mask = sw.BlockSparse(own_rows(blocks, 128, cp.positions(layout)).to(DEVICE), 128)
        keywords = {"mask": mask, "dense": pairs_of(blocks, 128, LONG), "attend": on_device}
        compare(cp, inputs(LONG, size=SIZE, dtype=DTYPE), layout, close=CLOSE, **keywords)


@needs_cuda
def test_a_long_tensor_mask_is_read_once_and_runs_in_few_launches():
    cp, length = sw.ContextParallel(), 16384
    tensors = [each.to(DEVICE) for each in inputs(length, batch=1, size=SIZE, dtype=DTYPE)]
    mask = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    sw.attention(*tensors, mask=mask)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(match="synchronizing") as waits, cp.record() as record:
            out = sw.attention(*tensors, cp=cp, mask=mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(each.message) for each in waits) == 1
    assert len(record.kernel_calls) == 8 + 7
    assert_close(out, sw.attention(*tensors, is_causal=True), **CLOSE)


@pytest.mark.ranks(2)
def test_compiled_flex_attention_in_a_model():
    def mix(x):
        heads = torch.stack([x, x.cos()], dim=1)
        return torch.compile(flex.flex_attention)(heads, heads, heads, alibi, mask).sum(1)

    def alibi(score, b, h, i, j):
        return score - (h + 1) * (i - j).abs() / 8

    mask = flex.create_block_mask(
        lambda b, h, i, j: j <= i + 4 * h, None, 2, LENGTH, LENGTH, DEVICE
    )
    model, x = model_of(mix).to(DEVICE), tokens().to(DEVICE)
    expected = model(x)
    sw.enable_parallelism(model)
    assert_close(model(x), expected, atol=1e-2, rtol=1e-2)
