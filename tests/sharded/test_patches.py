"""What enabling changes in torch and transformers lasts as long as a parallel model does."""

import gc
import sys
from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils

import seqweave as sw
from tests.models.transformers.models import tiny, tokens
from tests.sharded import test_route


def members():
    """Each function and class of these libraries, and each member of those classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "transformers", "accelerate", "trl"):
            for key, value in list(vars(module).items()):
                if callable(value):
                    found[name, key] = value
                if isinstance(value, type):
                    own = vars(value).items()
                    found |= {(name, key, n): m for n, m in own if hasattr(type(m), "__get__")}
    tables = transformers.AttentionInterface, transformers.AttentionMaskInterface
    return found | {(each, key): value for each in tables for key, value in each().items()}


def changed(before, after):
    return [key for key in {*before, *after} if before.get(key) is not after.get(key)]


def use(model):
    sw.enable_parallelism(model)
    model(tokens(11), use_cache=False)


def on_new_ranks():
    first, second, third = (tiny(num_hidden_layers=1) for _ in range(3))
    clean = members()
    use(first)  # which imports what it needs
    sw.disable_parallelism(first)
    before = members()
    assert changed(clean, {key: before.get(key) for key in clean}) == []
    use(second), use(third)
    sw.disable_parallelism(second)
    assert changed(before, members())
    del third
    gc.collect()
    assert changed(before, members()) == []


def test_every_patch_is_undone_with_the_last_model(pool):
    pool.stop()
    pool.run(2, on_new_ranks, {})


@pytest.mark.ranks(2)
def test_a_function_may_take_anything_while_a_model_is_parallel():
    class Options(dict):
        __getattr__ = dict.get

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, options: x * options.scale)

    sw.enable_parallelism(model := test_route.Net())
    assert Scaled.apply(torch.ones(()), Options(scale=3)) == 3
    sw.disable_parallelism(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("early", [True, False])
def test_a_users_patch_of_transformers_masks_stays(early):
    name, model = "_preprocess_mask_arguments", tiny(num_hidden_layers=1)
    early or use(model)
    with mock.patch.object(masking_utils, name, wraps=getattr(masking_utils, name)) as own:
        use(model) if early else model(tokens(11), use_cache=False)
        assert own.called
        sw.disable_parallelism(model)
        own.reset_mock()
        model(tokens(11), use_cache=False)
        assert own.called
