"""Compare a parallel model with a copy of it on one device."""

import copy
import warnings

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import seqweave as sw
from seqweave.sharded.deferred import Deferred
from tests.reference import gradient
from tests.sweep.diffusion import BlockProducts

FLOAT32 = {"atol": 2e-4, "rtol": 2e-4}


def run(model, args, kwargs):
    torch.manual_seed(1)
    output = model(*args, **kwargs)
    outputs = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
    assert outputs and all(type(each) in (Tensor, Deferred) for each in outputs)
    if torch.is_grad_enabled():
        sum((each * torch.randn(each.shape)).sum() for each in outputs).backward()
    return outputs


def whole_gradient(parameter):
    found = gradient(parameter)
    return found.full_tensor() if isinstance(found, DTensor) else found


def check(model, *args, cp=None, then=None, close=FLOAT32, share=0.5, **kwargs):
    """Outputs, gradients and the share of the work. Gives the warnings about gathers.

    `then` takes the parallel model and gives what to call. `share=None` leaves the work uncounted.
    """
    cp, single = cp or sw.ContextParallel(), copy.deepcopy(model)
    keys = list(model.state_dict())
    sw.enable_parallelism(model, cp)
    assert list(model.state_dict()) == keys
    models = (then(model) if then else model), single
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, expected = (run(each, args, kwargs) for each in models)
        assert_close(got, expected, **close)
        for (name, ours), theirs in zip(model.named_parameters(), single.parameters(), strict=True):
            assert_close(
                whole_gradient(ours),
                gradient(theirs),
                **close,
                msg=lambda m, n=name: f"{n}: {m}",
            )
        if share:
            assert 0 < products(model, args, kwargs) < share * products(single, args, kwargs)
    return [str(each.message) for each in caught if "seqweave gathers" in str(each.message)]


def products(model, args, kwargs):
    counter = BlockProducts(model)
    with counter.counting():
        model(*args, **kwargs)
    return counter.flops
