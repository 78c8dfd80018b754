"""A mask on the device is read once in a model's call, and a stale copy is never used."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import seqweave as sw
from tests.gpu.cases import CLOSE, DTYPE, SIZE
from tests.reference import inputs, reference
from tests.sim import events
from tests.sim.ranks import nccl

LENGTH, DEPTH = 24, 3


class Padded(nn.Module):
    """Each layer makes its own view of the mask, for a kernel that takes no tensor."""

    def __init__(self, between=lambda valid: None):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer() for _ in range(DEPTH)), between

    def forward(self, x, valid):
        for layer in self.layers:
            x = layer(x, valid)
            self.between(valid)
        return x


class Layer(nn.Module):
    def forward(self, x, valid):
        heads, mask = x.unflatten(2, (-1, SIZE)).transpose(1, 2), valid[:, None, None]
        out = nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)
        return out.transpose(1, 2).flatten(2)


def arguments():
    x = torch.randn(2, LENGTH, 2 * SIZE, dtype=DTYPE)
    return x.cuda(), (torch.arange(LENGTH) < torch.tensor([[LENGTH], [17]])).cuda()


def parallel(model, cp):
    sw.enable_parallelism(model, cp)
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("inference", [False, True])
def test_layers_share_one_read_and_each_call_reads_anew(inference):
    with nccl() as cp, sw.attention_backend("cuda_flash"), torch.inference_mode(inference):
        (x, valid), model = arguments(), parallel(Padded(), cp)
        model(x, valid)
        valid.data[1, 9:] = False  # which torch does not count as a change
        assert_close(model(x, valid), Padded()(x, valid), **CLOSE)
        with events.recording() as seen:
            model(x, valid)
    assert [each.cause for each in seen.waits].count("copy to the host") == 1, seen


def hide_one_more(valid):
    valid &= valid.cumsum(1) < valid.sum(1, keepdim=True)


@pytest.mark.ranks(2)
def test_a_mask_that_changes_between_layers_is_read_again_or_refused():
    with nccl() as cp, sw.attention_backend("cuda_flash"):
        (x, valid), model = arguments(), parallel(Padded(hide_one_more), cp)
        assert_close(model(x, valid.clone()), Padded(hide_one_more)(x, valid.clone()), **CLOSE)
        refused = pytest.raises(RuntimeError, match="changed in place")
        with torch.inference_mode(), refused:
            model(x, valid.clone())


def test_outside_a_model_each_mask_reads_its_tensor():
    tensors, (_, valid) = inputs(LENGTH, size=SIZE, dtype=DTYPE), arguments()
    sw.KeyPadding(valid)
    valid.data[0, 5:] = False
    out = sw.attention(*(each.cuda() for each in tensors), mask=sw.KeyPadding(valid))
    assert_close(out.cpu().double(), reference(*tensors, valid.cpu()[:, None, None])[0], **CLOSE)
