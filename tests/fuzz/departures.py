"""Random steps, in which all ranks or only some depart from the step before at a random call.

If all do, the results are one device's. If some do, every rank raises, and the next step is right.
"""

import contextlib
import random
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional
from torch.testing import assert_close

import seqweave as sw
from seqweave import scope
from seqweave.comm import lookout
from seqweave.models.model_steps import Step

STEPS = 8
CHANGES = "skip", "repeat", "length", "width", "stop"
FAULTS = *CHANGES, "raise", "invalid", "raise in backward"


class Layer(NamedTuple):
    name: str
    kind: str
    layout: str
    length: int
    width: int = 4
    fault: str = ""


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


def random_layers(draw):
    length, layout = draw.randint(1, 12), draw.choice(["contiguous", "zigzag"])
    kinds = draw.choices(["full", "causal", "decode", "unshard", "halo"], k=draw.randint(1, 3))
    names = draw.choice([1, 3, 100])  # so that some calls recur within a step
    return [
        Layer(str(at % names), kind, "contiguous" if kind == "halo" else layout, length)
        for at, kind in enumerate(kinds * draw.randint(1, 3))
    ]


def changed(layers, change, at):
    before, layer, after = layers[:at], layers[at], layers[at + 1 :]
    if change == "length":
        return before + [each._replace(length=each.length + 1) for each in (layer, *after)]
    middle = {"skip": [], "repeat": [layer, layer], "width": [layer._replace(width=8)]}
    if change == "stop":
        return before
    return before + middle.get(change, [layer._replace(fault=change)]) + after


def on_one_device(layer, x):
    if layer.kind == "unshard":
        return x
    if layer.kind == "halo":
        return functional.pad(x, (0, 0, 0, 0, 1, 0))[:, :-1]
    x = x.transpose(1, 2)
    query = torch.ones_like(x[:, :, :1]) if layer.kind == "decode" else x
    causal = layer.kind == "causal"
    return functional.scaled_dot_product_attention(query, x, x, is_causal=causal).transpose(1, 2)


def on_shards(cp, layer, layout, x):
    if layer.fault == "raise":
        raise Failure
    if layer.fault == "raise in backward":
        x.register_hook(fail)
    if layer.fault == "invalid":
        layout = sw.Layout.contiguous(1, cp.size + 1)
    if layer.kind == "unshard" or layer.fault == "invalid":
        return cp.unshard(x, layout)
    if layer.kind == "halo":
        return sw.halo(lambda rows: rows[:, :-1], x, cp=cp, layout=layout, before=1)
    if layer.kind == "decode":
        query, one = x.new_ones(1, 1, *x.shape[2:]), sw.Layout.replicated(1, cp.size)
        return sw.attention(query, x, x, cp=cp, layout=one, kv_layout=layout)
    return sw.attention(x, x, x, cp=cp, layout=layout, is_causal=layer.kind == "causal")


def run_step(cp, layers, backward):
    """Each layer has inputs of its own, so any of them may be left out."""
    generator, found, expected, loss = torch.Generator().manual_seed(0), [], [], 0
    with Step(cp):
        for layer in layers:
            layout = getattr(sw.Layout, layer.layout)(layer.length, cp.size)
            shape = 1, layer.length, cp.size, layer.width
            whole = torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()
            shard = cp.shard(whole.detach(), layout).requires_grad_(backward)
            with scope.entered(scope.Scope(layer=layer.name)):
                out = on_shards(cp, layer, layout, shard)
            right, shared = on_one_device(layer, whole), layer.kind in ("unshard", "decode")
            (grad,) = torch.autograd.grad(right.square().sum(), whole)
            loss = loss + out.square().sum() / (cp.size if shared else 1)
            found.append((out, shard))
            expected.append((right if shared else cp.shard(right, layout), cp.shard(grad, layout)))
    if backward and layers:
        loss.backward()
    for (out, shard), (right, grad) in zip(found, expected, strict=True):
        assert_close(out, right)
        if backward:
            assert_close(shard.grad, grad)


def run_steps(seed, ranks):
    draw = random.Random(seed)
    degree = draw.choice(["ulysses_degree", "ring_degree", "allgather_degree"])
    config = sw.ContextParallelConfig(**{degree: ranks})
    cp = sw.ContextParallel(config, cluster=draw.choice(["cpu", "8xH100"]), timeout=60)
    usual, backward = random_layers(draw), draw.random() < 0.5
    for step in range(STEPS):
        layers, at, who = usual, draw.randrange(len(usual)), draw.choice(["none", "all", "some"])
        outcome = contextlib.nullcontext()
        if who == "all":
            layers = changed(usual, draw.choice(CHANGES), at)
        elif who == "some" and step < STEPS - 1:
            fault = draw.choice(FAULTS if backward else FAULTS[:-1])
            if cp.rank in draw.sample(range(ranks), draw.randint(1, ranks - 1)):
                layers = changed(usual, fault, at)
            outcome = raising()
        with outcome:
            run_step(cp, layers, backward)


@contextlib.contextmanager
def raising():
    with contextlib.suppress(sw.RankMismatchError, Failure):
        yield
        raise AssertionError("the ranks disagreed, and this one did not raise")


def departures(seeds, ranks):
    with mock.patch.object(lookout, "TICK", 0.002):
        for seed in seeds:
            try:
                run_steps(seed, ranks)
            except Exception as error:
                raise AssertionError(f"departures, seed {seed} on {ranks} ranks") from error
