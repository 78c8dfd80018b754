"""Whole models over NCCL: one device's results, and at most one more wait for the device."""

import contextlib
import copy
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import seqweave as sw
from seqweave.backends import self_check
from seqweave.comm.host_channel import HostChannel
from seqweave.nested import find, replace
from tests.gpu.test_models import build
from tests.models.transformers.models import tiny
from tests.sim import events
from tests.sim.ranks import nccl
from tests.zoo import small_autoencoders, small_models

LENGTH = 48
PLAN_COPIES = 10  # of index tensors, for each new plan, at any depth


class Case(NamedTuple):
    model: Any
    inputs: Any  # gives a step's keywords, from its number
    method: str = "__call__"


def language(kind, inputs, depth, **settings):
    def keywords(step):
        batch = 1 if inputs is packed else 2
        ids = torch.randint(1, 50, (batch, LENGTH), generator=torch.Generator().manual_seed(step))
        # Each step has a mask that no earlier one had, so its plan is new.
        return {"input_ids": ids, "use_cache": False, **inputs(step + 2 * depth)}

    return Case(tiny(kind, num_hidden_layers=depth, **settings), keywords)


def plain(step):
    return {}


def padded(step):
    return {"attention_mask": (torch.arange(LENGTH) >= torch.tensor([[0], [5 + step]])).long()}


def packed(step):
    positions = [torch.arange(n) for n in (7 + step, 20, LENGTH - 27 - step)]
    return {"position_ids": torch.cat(positions)[None]}


def generating(depth):
    model, prompt, _ = language("llama", padded, depth)
    settings = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    return Case(model, lambda step: prompt(step) | settings, "generate")


def hybrid(inputs, depth):
    kinds = ["linear_attention", "full_attention"] * (depth // 2)
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    return language("qwen3_5_text", inputs, depth, layer_types=kinds, **sizes)


def diffusion(name, depth):
    model, keywords = small_models.build(name, num_layers=depth)
    return Case(model, lambda step: keywords)


def autoencoder(depth):
    model, sample = small_autoencoders.build("AutoencoderKL", layers_per_block=depth // 2)
    return Case(model, lambda step: {"sample": sample})


CASES = {  # each from its depth
    "llama": partial(language, "llama", plain),
    "llama, padded": partial(language, "llama", padded),
    "llama, packed": partial(language, "llama", packed),
    "llama, generating": generating,
    "mixture of experts": partial(language, "qwen3_moe", plain),
    "qwen3.5": partial(hybrid, plain),
    "qwen3.5, packed": partial(hybrid, packed),
    "wan": partial(diffusion, "WanTransformer3DModel"),
    "flux": partial(diffusion, "FluxTransformer2DModel"),
    "qwen-image": partial(diffusion, "QwenImageTransformer2DModel"),
    "autoencoder": autoencoder,
}
NEW_PLANS = {"llama, padded": 1, "llama, packed": 1, "llama, generating": 3, "qwen3.5, packed": 1}


def on_gpu(keywords, dtype=torch.float32):
    def moved(tensor):
        return tensor.to("cuda", dtype if tensor.is_floating_point() else None)

    return replace(keywords, torch.Tensor, moved)


@contextlib.contextmanager
def stalls_between(first, last):
    """The events of `events.between`, among which a collective on the host counts as a wait."""
    start = HostChannel.start_all_gather

    def noted(channel, message):
        events.note(events.WAIT, "a collective on the host")
        return start(channel, message)

    with (
        mock.patch.object(HostChannel, "start_all_gather", noted),
        events.between(first, last) as seen,
    ):
        yield seen


def later_step(model, case):
    """The result and the events of a step after the first, which compares the weights.

    A self-check is left out: it runs once in a process, whenever its kind of launch first comes.
    """
    self_checks = mock.patch.object(self_check, "failure", events.unrecorded()(self_check.failure))
    for step in range(2):
        keywords = on_gpu(case.inputs(step))
        with self_checks, events.recording() as seen:
            result = getattr(model, case.method)(**keywords)
    result = find(result, torch.Tensor, objects=True)[0]
    if case.method == "__call__" and "attention_mask" in keywords:
        result = result[keywords["attention_mask"].bool()]
    return result, seen


def compare(case, mode):
    """Gives the events on one device, and ours."""
    with nccl() as cp:
        alone = case.model.cuda()
        parallel = copy.deepcopy(alone)
        sw.enable_parallelism(parallel, cp)
        with mode():
            (expected, theirs), (result, ours) = later_step(alone, case), later_step(parallel, case)
    assert_close(result, expected, atol=1e-4, rtol=1e-4)
    return theirs, ours


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CASES)
def test_a_model_waits_at_most_once_more_than_on_one_device(name):
    for depth, mode in (2, torch.inference_mode), (4, torch.no_grad):
        theirs, ours = compare(CASES[name](depth), mode)
        assert len(ours.waits) <= len(theirs.waits) + 1, (theirs, ours)
        assert len(ours.pageable_copies) <= len(theirs.pageable_copies), (theirs, ours)
        more = PLAN_COPIES * NEW_PLANS.get(name, 0)
        assert len(ours.copies) <= len(theirs.copies) + more, (theirs, ours)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "llama, padded", "llama, packed", "flux"])
def test_nothing_stalls_a_repeated_step_between_its_first_layer_and_its_last(name, dtype):
    model, inputs, _ = CASES[name](3)
    if name == "flux":
        first, last = model.transformer_blocks[0], model.single_transformer_blocks[-1]
    else:
        first, last = model.model.layers[0], model.model.layers[-1]
    with nccl() as cp:
        keywords = on_gpu(inputs(0), dtype)
        sw.enable_parallelism(model.to("cuda", dtype), cp)
        for mode in torch.inference_mode, torch.enable_grad:
            for _ in range(2):
                with mode(), stalls_between(first, last) as forward:
                    out = model(**keywords)[0]
                with events.recording() as backward:
                    if out.requires_grad:
                        out.sum().backward()
            assert not forward and not backward, (forward, backward)


@pytest.mark.ranks(2)
def test_nothing_stalls_a_decode_step_between_its_first_layer_and_its_last():
    model, inputs, _ = CASES["llama"](3)
    with nccl() as cp, torch.inference_mode():
        ids = inputs(0)["input_ids"].cuda()
        sw.enable_parallelism(model.to("cuda", torch.bfloat16), cp)
        cache = model(ids, use_cache=True).past_key_values
        for step in range(4):
            with stalls_between(model.model.layers[0], model.model.layers[-1]) as seen:
                model(ids[:, :1], past_key_values=cache)
            assert step or seen.waits  # the ranks agree on a new kind of step
        assert not seen.waits and not seen.pageable_copies, seen


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["llama, packed", "mixture of experts", "wan", "autoencoder"])
def test_gradients_are_one_devices_with_no_ddp(name):
    model, inputs, _ = CASES[name](2)
    with nccl() as cp:
        alone, parallel = model.cuda(), copy.deepcopy(model)
        sw.enable_parallelism(parallel, cp)
        for each in alone, parallel:
            out = each(**on_gpu(inputs(0)))[0]
            upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
            out.backward(upstream.cuda())
    for (path, ours), theirs in zip(parallel.named_parameters(), alone.parameters(), strict=True):
        assert_close({path: ours.grad}, {path: theirs.grad}, atol=1e-3, rtol=1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_large_inputs_and_trained_weights_are_compared_with_one_wait(compiled):
    with nccl() as cp:
        model, x = build("cuda")
        sw.enable_parallelism(model, cp)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        run, waits = torch.compile(model, fullgraph=True, disable=not compiled), []
        for given in x, x + 1, x:  # the first call, a new input, and one that is known
            with events.recording() as seen:
                run(given).float().mean().backward()
            optimizer.step()
            waits.append(seen.waits)
        assert [len(each) for each in waits[1:]] == [1, 1], waits[1:]

        for each in model.parameters():
            each.detach().add_(cp.rank)
        with pytest.raises(sw.RankMismatchError, match="models differ"):
            run(x)
