import itertools

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName
from torch.nn.attention import SDPBackend, sdpa_kernel

import seqweave as sw
from tests.models.models import (
    PLAN,
    OwnAttention,
    SdpaAttention,
    Stack,
    assert_twins,
    tokens,
    twins,
)
from tests.zoo import denoisers
from tests.zoo.denoisers import CLOSE


def backends_of(cp, run):
    with cp.record() as record:
        run()
    return {call.backend for call in record.kernel_calls}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [SdpaAttention, OwnAttention])
def test_the_models_backend_wins_over_the_context_and_can_be_undone(kind):
    cp = sw.ContextParallel()
    model, alone = twins(Stack(kind, reentrant=True), cp, plan=PLAN)

    def run(around):
        with sw.attention_backend(around):
            out = model(tokens(7))
        out.sum().backward()  # the replay runs outside the context

    assert backends_of(cp, lambda: run("math")) == {"math"}
    sw.set_attention_backend(model, "cpu_flash")
    assert backends_of(cp, lambda: run("math")) == {"cpu_flash"}
    sw.set_attention_backend(model, "math")
    assert backends_of(cp, lambda: assert_twins(model, alone, tokens(7))) == {"math"}
    sw.set_attention_backend(model, "auto")
    assert backends_of(cp, lambda: run("auto")) == {"cpu_flash"}


@pytest.mark.parametrize("kind", [SdpaAttention, OwnAttention])
def test_a_model_that_is_not_parallel_uses_its_backend_too(kind):
    model = Stack(kind)
    with pytest.raises(ValueError, match="did you mean 'math'"):
        sw.set_attention_backend(model, "maths")
    sw.set_attention_backend(model, "cudnn")
    with pytest.raises(ValueError, match=r"in layer blocks.0.own.*'cudnn'.*These can.*math"):
        model(tokens(7))


@pytest.mark.ranks(2)
def test_every_order_of_enabling_choosing_and_compiling():
    cp, plan = (
        sw.ContextParallel(),
        {"": {"x": sw.Split(1), "source": sw.Split(1), 0: sw.Gather(1)}},
    )

    def compile_and_run(model):
        model.compile(fullgraph=True, backend="eager")
        model(x, x)

    steps = [
        lambda model: sw.enable_parallelism(model, cp, plan=plan),
        lambda model: sw.set_attention_backend(model, "math"),
        compile_and_run,
    ]
    for order in itertools.permutations(steps):
        if order[0] is steps[1]:
            continue  # the remaining orders put each pair of steps both ways
        model, x = SdpaAttention(causal=True).double(), tokens(7)
        expected = model(x, x)
        for step in order:
            step(model)
        with cp.record() as record:
            torch.testing.assert_close(model(x, x), expected)
        assert {call.backend for call in record.kernel_calls} == {"math"}


@pytest.mark.ranks(3)
def test_sdpa_kernel_is_honoured_or_refused():
    cp = sw.ContextParallel()
    model, _ = twins(Stack(), cp, plan=PLAN)
    for kernels, backend in [
        (SDPBackend.MATH, "math"),
        (SDPBackend.FLASH_ATTENTION, "cpu_flash"),
        ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], "math"),
    ]:
        with sdpa_kernel(kernels):
            assert backends_of(cp, lambda: model(tokens(7))) == {backend}
            with sw.attention_backend(backend):
                assert backends_of(cp, lambda: model(tokens(7))) == {backend}
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        with pytest.raises(ValueError, match=r"in layer blocks.0.own.*cudnn.*These can"):
            model(tokens(7))
        with sw.attention_backend("math"), pytest.raises(ValueError, match="allows only"):
            model(tokens(7))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("enable_first", [False, True])
def test_diffusers_own_choices_are_honoured_or_refused(enable_first):
    cp, (model, call) = sw.ContextParallel(), denoisers.wan()
    expected = model(**call).sample
    if not enable_first:
        model.set_attention_backend("_native_math")
    sw.enable_parallelism(model, cp)
    if enable_first:
        model.set_attention_backend("_native_math")

    def run():
        torch.testing.assert_close(model(**call).sample, expected, **CLOSE)

    assert backends_of(cp, run) == {"math"}
    assert model.blocks[0].attn1.processor._attention_backend == "_native_math"
    sw.set_attention_backend(model, "cpu_flash")  # the later choice wins
    assert backends_of(cp, run) == {"cpu_flash"}
    sw.set_attention_backend(model, "auto")
    with diffusers.attention_backend("_native_math"):
        assert backends_of(cp, run) == {"math"}
    for name in ("_native_cudnn", "xformers"):
        model.blocks[1].attn1.processor._attention_backend = AttentionBackendName(name)
        with pytest.raises(
            ValueError, match=rf"in layer blocks.1.attn1.*'{name}'.*cpu_flash, math"
        ):
            run()
