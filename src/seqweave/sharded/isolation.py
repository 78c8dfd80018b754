"""Keep a probe's calls from leaving a trace, and notice code that keeps one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from seqweave import _torch
from seqweave.models import generators
from seqweave.sharded.settings import Settings

SMALL = 2**20  # elements of a tensor that may be a statistic
_STATISTICS = Tensor, float, list, tuple  # an integer is taken for a count of calls
_state = threading.local()


def is_probing() -> bool:
    return not is_dynamo_compiling() and getattr(_state, "probing", False)


@contextlib.contextmanager
def isolated(settings: Settings) -> Iterator[Callable[[], bool]]:
    """Hidden from checkpoints and counters. Gives a test for effects, which are then undone."""
    owned = [vars(each) for each in settings.modules]
    values = [
        own[name] for own in owned for name in own if name != _torch.modules.MODULE_PARAMETERS
    ]
    dicts = [(own, dict(own)) for own in (*owned, *values) if type(own) is dict]
    lists = [(own, list(own)) for own in values if type(own) is list]
    states = generators.default_states()
    # A backward that calls `backward()` itself, as a tiled layer's does, would add to their grads.
    parameters = [own for each in settings.modules for own in each.parameters(False)]
    trained = [each for each in parameters + settings.parameters if _is_trained(each)]

    def has_effects() -> bool:
        stored = (new for own, old in dicts for k, new in own.items() if old.get(k) is not new)
        logged = (new for own, old in lists for new in own[len(old) :])
        return (
            any(isinstance(each, _STATISTICS) for each in stored)
            or any(isinstance(each, (Tensor, float)) for each in logged)
            or any(not each.equal(old) for each, old in tensors)
            or any(not each.get_state().equal(old) for each, old in states)
        )

    with (
        _torch.dispatch.without_dispatch_modes(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        held = [each for own, _ in dicts for each in own.values() if _is_small(each)]
        tensors = [(each, each.detach().clone()) for each in held]
        try:
            _state.probing = True
            for each in trained:
                each.requires_grad_(False)
            yield has_effects
        finally:
            _state.probing = False
            for each in trained:
                each.requires_grad_(True)
            generators.give_back(states)
            for each, copy in tensors:
                if not each.equal(copy):
                    each.data.copy_(copy)
            for items, earlier in lists:
                items[:] = earlier
            for own, old in dicts:
                for key in [key for key in own.keys() - old if isinstance(own[key], _STATISTICS)]:
                    del own[key]
                own.update({key: each for key, each in old.items() if own.get(key) is not each})


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.is_leaf and torch.is_grad_enabled()


def _is_small(value: Any) -> bool:
    dense = type(value) is Tensor and not value.is_meta and value.layout == torch.strided
    return dense and value.numel() <= SMALL
