"""Eager attention skips its custom op, but only where nothing would see the op."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import seqweave as sw
from seqweave.encoding import integers
from tests.reference import inputs, reference


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [op.name()] * (op.namespace == "seqweave")
        return op(*args, **kwargs or {})


def test_a_dispatch_mode_sees_the_ops_even_if_it_begins_in_backward():
    tensors = [each.requires_grad_() for each in inputs(5)]
    out = sw.attention(*tensors)
    with Names() as names:
        found = torch.autograd.grad(out.sum(), tensors)
        sw.attention(*tensors)
    assert names.seen == ["seqweave::attention_backward", "seqweave::attention"]
    assert_close(found, torch.autograd.grad(reference(*tensors)[0].sum(), tensors))


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_trace_holds_the_op(mode, pre_dispatch):
    trace = make_fx(lambda *x: sw.attention(*x), tracing_mode=mode, pre_dispatch=pre_dispatch)
    graph = trace(*inputs(5))
    assert "seqweave.attention" in graph.code
    tensors = [2 * each for each in inputs(5)]
    assert_close(graph(*tensors), reference(*tensors)[0])


def test_fake_tensors_need_no_mode_around_the_call():
    mode, tensors = FakeTensorMode(), inputs(5)
    assert sw.attention(*map(mode.from_tensor, tensors)).shape == reference(*tensors)[0].shape


def test_encoded_integers_stay_symbolic():
    graph = make_fx(lambda x: integers([x.size(0) // 2, 3]), tracing_mode="symbolic")(torch.ones(7))
    assert graph(torch.ones(10)).tolist() == [5, 3]
