"""The first rank takes requests, and the others follow."""

import copy
import time

import diffusers
import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig
from torch.testing import assert_close

import seqweave as sw
from tests.models.test_guidance import guided_wan
from tests.models.test_pipelines import CLOSE, render, stable_diffusion, wan
from tests.models.transformers.models import pair, tokens


def served(build=wan, cp=None, **options):
    (pipeline, call), (alone, _) = build(), build()
    sw.enable_parallelism(pipeline, cp, components="all", **options)
    torch.manual_seed(dist.get_rank())
    return pipeline, alone, call


@pytest.mark.ranks(3)
def test_calls_methods_and_assignments_reach_every_rank():
    pipeline, alone, call = served()
    lora = LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    changes = [
        lambda each: each.transformer.add_adapter(lora, "style"),
        lambda each: each.set_adapters("style", 0.3),
        lambda each: setattr(each, "scheduler", diffusers.FlowMatchEulerDiscreteScheduler()),
        lambda each: each.vae.enable_tiling(32, 16, 24, 8),
        lambda each: each.delete_adapters("style"),
    ]
    with sw.serve(pipeline) as remote:
        assert (remote is None) == (dist.get_rank() > 0)
        before = None
        for change in changes if remote else ():
            for each in (remote, alone):
                torch.manual_seed(3)
                change(each)
            assert_close(got := render(remote, call), render(alone, call), **CLOSE)
            assert before is None or not torch.equal(got, before)
            before = got
    assert pipeline.vae.use_tiling and not getattr(pipeline.transformer, "peft_config", None)


@pytest.mark.ranks(3)
def test_callbacks_run_on_the_first_rank_and_hold_for_all():
    (pipeline, alone, call), steps = served(stable_diffusion), []

    def meddle(real, given, step, _, tensors):
        steps.append(step)
        tensors["latents"].data.mul_(0.9)
        real.scheduler.sigmas[-2] *= 0.9
        given.vae.decode(tensors["latents"])  # a preview
        real._guidance_scale, given._interrupt = 2.0 + step, step == 2
        return {"latents": tensors["latents"] + torch.randn(()) / 9}

    with sw.serve(pipeline) as remote:
        found = []
        for real, each in ((pipeline, remote), (alone, alone)) if remote else ():
            torch.manual_seed(5)
            own = {"callback_on_step_end": lambda *args, real=real: meddle(real, *args)}
            found.append(render(each, call | own, steps=5))
        assert_close(found[:1], found[1:], **CLOSE)
    assert steps == ([] if dist.get_rank() else [0, 1, 2] * 2)


def failing_once(owner, name, rank, call=2):
    """So that only one rank raises."""
    original, calls = getattr(owner, name), iter(range(1, 99))

    def method(*args, **kwargs):
        if next(calls) == call and dist.get_rank() == rank:
            raise OSError("no disk")
        return original(*args, **kwargs)

    setattr(owner, name, method)


PLACES = {
    "scheduler": lambda p, rank: failing_once(p.scheduler, "step", rank),
    "model": lambda p, rank: failing_once(p.transformer.blocks[1].ffn, "forward", rank),
    "start": lambda p, rank: failing_once(p, "check_inputs", rank, 1),
    "end": lambda p, rank: failing_once(p.video_processor, "postprocess_video", rank, 1),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("cfg_degree", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_any_error_raises_on_the_first_rank_and_the_next_request_is_right(cfg_degree):
    pipeline, alone, call = served(
        guided_wan, sw.ContextParallel(timeout=60), cfg_degree=cfg_degree
    )
    call["callback_on_step_end"] = lambda *args: args[-1]
    expected = render(alone, call, steps=3)
    for place, rank in [*((each, 3) for each in PLACES), ("scheduler", 0), ("model", 0)]:
        PLACES[place](pipeline, rank)
        with sw.serve(pipeline) as remote:
            if remote:
                with pytest.raises((OSError, sw.RankMismatchError), match="no disk"):
                    render(remote, call, steps=3)
                assert_close(render(remote, call, steps=3), expected, **CLOSE)
    with sw.serve(pipeline) as remote:
        for error, bad in [
            (ValueError, {"height": 7}),
            (ZeroDivisionError, {"callback_on_step_end": lambda *_: 1 / 0}),
            (ValueError, {"attention_kwargs": {"file": (each for each in ())}}),
        ] * bool(remote):
            with pytest.raises(error):
                render(remote, call | bad)
            with pytest.raises(ValueError, match="through the stand-in"):
                render(pipeline, call)
            assert_close(render(remote, call, steps=3), expected, **CLOSE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("place", ["scheduler", "start"])
def test_without_serve_an_error_outside_the_model_reaches_the_peers(place):
    pipeline, alone, call = served(cp=sw.ContextParallel(timeout=60))
    PLACES[place](pipeline, 1)
    with pytest.raises((OSError, sw.RankMismatchError), match="no disk"):
        render(pipeline, call, steps=3)
    assert_close(render(pipeline, call), render(alone, call), **CLOSE)


@pytest.mark.ranks(2)
def test_the_ranks_idle_past_the_timeout_without_spinning():
    pipeline, *_ = served(cp=sw.ContextParallel(timeout=3))
    dist.barrier()
    with sw.serve(pipeline):
        pass
    start = time.process_time()
    with sw.serve(pipeline) as remote:
        if remote:
            time.sleep(4)
            remote.vae.enable_slicing()
    assert pipeline.vae.use_slicing and time.process_time() - start < 2


@pytest.mark.ranks(2)
def test_an_interrupt_ends_every_rank():
    with pytest.raises(KeyboardInterrupt), sw.serve(served()[0]) as remote:
        if remote:
            raise KeyboardInterrupt


class Collected:
    def __init__(self):
        self.tokens = []

    def put(self, ids):
        self.tokens += ids.flatten().tolist()

    def end(self):
        self.tokens.append(None)


@pytest.mark.ranks(3)
def test_generate_with_a_streamer_and_criteria_of_the_first_ranks_own():
    (alone, model), ids, found = pair(), tokens(40, 1), []
    torch.manual_seed(dist.get_rank())
    with sw.serve(model) as remote:
        for each in (remote, alone) if remote else ():
            streamer = Collected()

            def stop(ids, scores, streamer=streamer, **_):
                return torch.tensor([len(streamer.tokens) > 44])

            torch.manual_seed(7)
            options = {
                "streamer": streamer,
                "stopping_criteria": transformers.StoppingCriteriaList([stop]),
                "logits_processor": transformers.LogitsProcessorList([lambda _, x: x.roll(1, -1)]),
            }
            sampled = each.generate(ids, max_new_tokens=20, do_sample=True, **options)
            found.append((sampled.tolist(), streamer.tokens))
    assert found[:1] == found[1:] and all(45 < len(each[1]) < 50 for each in found)


@pytest.mark.ranks(2)
def test_with_broadcast_inputs_the_others_need_no_arguments():
    pipeline, alone, call = served(broadcast_inputs=True)
    pipeline.set_progress_bar_config(disable=True)
    got = pipeline()[0] if dist.get_rank() else render(pipeline, call)
    assert_close(got, render(alone, call), **CLOSE)


@pytest.mark.ranks(2)
def test_one_rank_may_disable_validate_and_enable_by_itself():
    (alone, model), ids = pair(), tokens()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (alone, model)]
    for _ in range(3):
        for each, optimizer in zip((alone, model), optimizers, strict=True):
            each(ids, labels=ids).loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            sw.disable_parallelism(model)
            assert_close(model(ids[:1]).logits, alone(ids[:1]).logits, **CLOSE)
            sw.enable_parallelism(model)
    assert_close(model(ids).logits, alone(ids).logits, **CLOSE)


@pytest.mark.ranks(2)
def test_validation_on_one_rank_is_named_as_the_cause():
    model = copy.deepcopy(pair()[0])
    sw.enable_parallelism(model, sw.ContextParallel(group=dist.new_group(), timeout=1.5))
    if dist.get_rank() == 0:
        with pytest.raises(sw.CommunicationError, match="validation on the main process"):
            model(tokens())
    dist.barrier()
