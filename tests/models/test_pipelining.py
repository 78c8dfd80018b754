"""Stages of `torch.distributed.pipelining`, each on two context ranks."""

import copy
from unittest import mock

import pytest
import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.testing import assert_close

import seqweave as sw
from tests.models.transformers.models import CLOSE, tokens
from tests.usage import no_gathers
from tests.zoo.gpt import GPT, WIDTH

LENGTH, BATCHES = 29, 4


def loss_of(logits, targets):
    logits = logits[0] if isinstance(logits, tuple) else logits
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def part_of(model, index, count):
    part = copy.deepcopy(model)
    for at in reversed(range(count)):
        if at != index:
            part.blocks[at] = torch.nn.Identity()
    part.embed, part.places = (part.embed, part.places) if index == 0 else (None, None)
    part.norm, part.head = (part.norm, part.head) if index == count - 1 else (None, None)
    return part


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("schedule", "enabled"),
    [("InterleavedZeroBubble", "all")]
    + [("1F1B", each) for each in ("all", "first", "last", "wrapped", "stated")],
)
def test_stages_match_and_only_shards_cross(schedule, enabled):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "context"))
    cp, own = sw.ContextParallel(mesh=mesh["context"]), mesh["stage"].get_local_rank()
    count = 2 if schedule == "1F1B" else 4
    alone, parts, stages = GPT(layers=count), [], []
    for index in range(own, count, 2):
        part = part_of(alone, index, count)
        if enabled != ("last", "first")[own]:
            sw.enable_parallelism(part, cp)
        options = {"group": mesh["stage"].get_group()}
        if enabled == "stated" and own:
            options["input_args"] = torch.zeros(1, LENGTH, WIDTH, requires_grad=True)
        parts.append(part)
        part = torch.nn.Sequential(part) if enabled == "wrapped" else part
        stages.append(pipelining.PipelineStage(part, index, count, "cpu", **options))
    kind = getattr(pipelining, f"Schedule{schedule}")
    run = kind(stages[0] if count == 2 else stages, BATCHES, loss_fn=loss_of)

    def uninitialised(size, stride, **options):
        return torch.full(size, float(cp.rank), **options)

    for _ in range(2):
        ids, losses = tokens(LENGTH, BATCHES), []
        with no_gathers(), mock.patch.object(torch, "empty_strided", uninitialised):
            run.step(ids) if own == 0 else run.step(target=ids, losses=losses)
        (expected := loss_of(alone(ids), ids)).backward()
        if own:
            assert_close(torch.stack(losses).mean(), expected, **CLOSE)
        for name, each in (pair for part in parts for pair in part.named_parameters()):
            assert_close(each.grad, alone.get_parameter(name).grad, **CLOSE)
        for each in (alone, *parts):
            each.zero_grad()
    if own:
        (crossed,) = stages[0]._stage_meta.inputs
        assert crossed.shape == (1, (15, 14)[cp.rank] if enabled == "all" else LENGTH, WIDTH)


@pytest.mark.ranks(2)
def test_a_context_that_spans_the_stages_is_refused():
    own = torch.distributed.get_rank()
    sw.enable_parallelism(part := part_of(GPT(), own, 2))
    run = pipelining.Schedule1F1B(pipelining.PipelineStage(part, own, 2, "cpu"), 2, loss_fn=loss_of)
    with pytest.raises(ValueError, match="init_device_mesh"):
        run.step(target=tokens()) if own else run.step(tokens())
