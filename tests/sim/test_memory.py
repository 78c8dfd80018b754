"""`save_memory=True` with torch's CUDA allocator, streams and pinned memory."""

import copy

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from tests.models.transformers.models import assert_same_gradients, tiny, tokens
from tests.sim import events
from tests.sim.ranks import nccl

pytestmark = pytest.mark.ranks(2)


def held_for_backward(model, ids):
    before = torch.cuda.memory_allocated()
    loss = model(ids, labels=ids, use_cache=False).loss
    held = torch.cuda.memory_allocated() - before
    loss.backward()
    return loss.detach(), held


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "not reentrant"])
def test_what_backward_needs_waits_on_the_host(checkpoints):
    with nccl() as cp:
        alone, ids = tiny(num_hidden_layers=8).cuda().train(), tokens(512, 1).cuda()
        if checkpoints:
            options = {"use_reentrant": checkpoints == "reentrant"}
            alone.activation_checkpointing_enable(activation_checkpointing_kwargs=options)
        usual, model = copy.deepcopy(alone), copy.deepcopy(alone)
        sw.enable_parallelism(usual, cp)
        (expected, _), (_, whole) = (held_for_backward(each, ids) for each in (alone, usual))
        sw.enable_parallelism(model, cp, save_memory=True)
        held_for_backward(model, ids), model.zero_grad()
        with events.recording() as seen:
            loss, held = held_for_backward(model, ids)
        assert_close(loss, expected, atol=1e-4, rtol=1e-4)
        assert_same_gradients(model, alone, close={"atol": 1e-4, "rtol": 1e-3})
        assert held < 0.4 * whole
        assert len(seen.waits) <= 2 and not seen.pageable_copies, seen


def test_a_saved_tensor_that_is_changed_in_place_still_raises():
    with nccl() as cp:
        model, ids = tiny().cuda().train(), tokens(512, 1).cuda()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.exp().mul_(2))
        sw.enable_parallelism(model, cp, save_memory=True)
        with pytest.raises(RuntimeError, match="inplace"):
            model(ids, labels=ids).loss.backward()
