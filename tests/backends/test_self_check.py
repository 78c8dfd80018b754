"""A backend with a wrong convention is refused at first use."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import pad

import seqweave as sw
from seqweave.backends.kernels.flash import CudaFlash
from seqweave.backends.kernels.math import Math
from tests.backends.stand_ins.machine import fresh_registry, machine
from tests.reference import causal, compare, inputs, reference

RIGHT = Math()


class Wrapped(sw.Backend):
    """`math`, with a place for each kind of fault."""

    name = "wrapped"
    takes_bias = takes_softcap = takes_dropout = True

    def __init__(self, **faults):
        vars(self).update(faults)

    def working_dtype(self, dtype):
        return dtype

    def options(self, options):
        return options

    def lse(self, lse, query, key, options):
        return lse

    def merged(self, out, lse, own):
        return out, lse

    def grads(self, grads):
        return grads

    def forward(self, query, key, value, options):
        out, lse = RIGHT.forward(*widened(query, key, value), self.options(options))
        return out.to(query.dtype), self.lse(lse, query, key, options)

    def backward(self, grad_out, query, key, value, out, lse, options):
        out, lse = self.merged(out, lse, self.forward(query, key, value, options))
        tensors = widened(grad_out, query, key, value, out, lse)
        return self.grads(RIGHT.backward(*tensors, self.options(options)))


def widened(*tensors):
    return [each.to(RIGHT.working_dtype(each.dtype)) for each in tensors]


def smoothed(lse, query, key, options):
    """As if each shard's mean key had been subtracted."""
    mean = key.mean(1, keepdim=True).repeat_interleave(query.size(2) // key.size(2), 2)
    return lse - (query * mean).sum(-1).transpose(1, 2) * options.scale


def overwriting(lse, query, key, options):
    key.add_(1)
    return lse


def without(**dropped):
    return lambda options: replace(options, **dropped)


FAULTS = {
    "base 2": ({"lse": lambda lse, *_: lse / math.log(2)}, "LSE .* is off"),
    "all zeros": ({"lse": lambda lse, *_: torch.zeros_like(lse)}, "LSE .* is off"),
    "padded": ({"lse": lambda lse, *_: pad(lse, (0, -lse.size(2) % 32))}, r"shape \[2, 4, 32\]"),
    "offset per shard": ({"lse": smoothed}, "LSE .* is off"),
    "transposed": ({"lse": lambda lse, *_: lse.mT}, r"shape \[2, 19, 4\]"),
    "missing": ({"lse": lambda *_: None}, "LSE .* is missing"),
    "16 bits": ({"lse": lambda lse, *_: lse.half()}, "LSE is torch.float16"),
    "NaN": ({"lse": lambda lse, *_: lse * math.nan}, "off by nan"),
    "raises": ({"lse": lambda *_: 1 / 0}, "raised ZeroDivisionError"),
    "writes to the keys": ({"lse": overwriting}, "must not write to"),
    "default scale": ({"options": without(scale=0.25)}, "output is off"),
    "no causal": ({"options": without(causal=False)}, "causal mask, its output"),
    "no bias": ({"options": without(bias=None)}, "bias .*, its output"),
    "no softcap": ({"options": without(softcap=None)}, "output is off"),
    "no dropout": ({"options": without(dropout=None)}, "output is off"),
    "own LSE": ({"merged": lambda out, lse, own: (out, own[1])}, "dQ from a merged"),
    "own output": ({"merged": lambda out, lse, own: (own[0], lse)}, "dQ from a merged"),
    "hidden row": (
        {"merged": lambda out, lse, own: (out, lse + 0 * own[1])},
        "hides a row, its dQ",
    ),
    "swapped": ({"grads": lambda grads: (grads[0], grads[2], grads[1])}, "dK from a merged"),
}
FEATURES = {  # of a call that meets the fault
    "no causal": {"is_causal": True},
    "no bias": {"mask": causal(6)},
    "hidden row": {"mask": causal(6)},
    "no softcap": {"softcap": 30.0},
    "no dropout": {"dropout_p": 0.1},
}


def attend(dtype=torch.float32, backend="wrapped", **keywords):
    tensors = [each.requires_grad_() for each in inputs(6, size=16, dtype=dtype)]
    return sw.attention(*tensors, backend=backend, **keywords)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_at_first_use_with_the_reason(fault, dtype):
    faults, reason = FAULTS[fault]
    keywords = FEATURES.get(fault, {})
    with fresh_registry():
        sw.register_backend(Wrapped())
        assert attend(dtype, **keywords).isfinite().all()
        sw.register_backend(Wrapped(**faults))
        with pytest.raises(ValueError, match=f"failed its self-check.*{reason}") as refusal:
            attend(dtype, **keywords)
    assert "wrapped" not in str(refusal.value).partition("These can")[2]


@pytest.mark.parametrize("fault", FEATURES)
def test_a_fault_in_a_feature_does_not_refuse_a_call_without_it(fault):
    with fresh_registry():
        sw.register_backend(Wrapped(**FAULTS[fault][0]))
        tensors = inputs(6)
        out = sw.attention(*tensors, backend="wrapped")
    torch.testing.assert_close(out.double(), reference(*tensors)[0], atol=1e-5, rtol=1e-5)


@pytest.mark.ranks(2)
def test_a_kind_of_launch_that_the_mask_does_not_show_is_checked_before_it_runs():
    def wrong_for_one_key(lse, query, key, options):
        return lse + (key.size(1) == 1)

    ring = sw.ContextParallelConfig(ring_degree=2)
    cp, layout = sw.ContextParallel(ring, group=dist.new_group()), sw.Layout.contiguous(2, 2)
    with fresh_registry():
        sw.register_backend(Wrapped(lse=wrong_for_one_key))
        with pytest.raises((ValueError, sw.CommunicationError), match="one query and one key"):
            sw.attention(*inputs(1), cp=cp, layout=layout, backend="wrapped")


def test_a_subclass_of_a_built_in_backend_is_checked_too():
    def forward(self, *call):
        out, lse = Math.forward(self, *call)
        return out, lse + 1

    with fresh_registry(), pytest.raises(ValueError, match="failed its self-check"):
        sw.register_backend(type("Mine", (Math,), {"name": "mine", "forward": forward})())
        attend(backend="mine")


def test_a_window_anchored_top_left_is_refused_and_auto_goes_on_with_a_warning():
    def top_left(self, query, key, value, options):
        if options.window != (None, None) and not options.packing:
            key, value = key[:, : query.size(1)], value[:, : query.size(1)]
        return right(self, query, key, value, options)

    right = CudaFlash.attend
    with machine("cuda"), mock.patch.object(CudaFlash, "attend", top_left):
        with pytest.raises(ValueError, match="anchored bottom right, its output is off"):
            attend(torch.float16, "cuda_flash", is_causal=True)
        cp = sw.ContextParallel()
        with pytest.warns(match="passes over backend 'cuda_flash'"), cp.record() as record:
            attend(torch.float16, "auto", cp=cp, is_causal=True)
    assert [call.backend for call in record.kernel_calls] == ["efficient"]


def test_it_runs_once_whatever_the_scale_and_leaves_the_random_state_alone():
    def noisy(lse, query, *_):
        lengths.append(query.size(1))
        if query.size(1) != 6:
            torch.rand(1)
        return lse

    lengths, tensors = [], inputs(6)
    state = torch.get_rng_state()
    with fresh_registry():
        sw.register_backend(Wrapped(lse=noisy))
        sw.attention(*tensors, backend="wrapped")
        assert len(lengths) > 1 and torch.get_rng_state().equal(state)
        lengths.clear()
        sw.attention(*tensors, backend="wrapped", scale=0.9)
    assert lengths == [6]


def test_running_out_of_memory_is_not_held_against_a_backend():
    backend = Wrapped()
    with fresh_registry():
        sw.register_backend(backend)
        full = mock.patch.object(backend, "lse", side_effect=torch.OutOfMemoryError("full"))
        with full, pytest.raises(torch.OutOfMemoryError):
            attend()
        assert attend().isfinite().all()


@pytest.mark.ranks(3)
def test_a_fault_on_one_rank_is_refused_on_all_and_the_group_stays_usable():
    cp, layout = sw.ContextParallel(), sw.Layout.zigzag(18, 3)
    with fresh_registry():
        sw.register_backend(Wrapped(**FAULTS["base 2"][0] if dist.get_rank() == 2 else {}))
        with pytest.raises(ValueError, match=r"invalid on rank 2: .*failed its self-check"):
            attend(cp=cp)
    compare(cp, inputs(18), layout, is_causal=True, dense=causal(18))
