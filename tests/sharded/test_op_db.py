"""PyTorch's own database of operators, on tensors that are sharded along each dimension.

A call may raise, if it does so on every rank. It may not give another result, gradient or aliasing.
"""

import collections
import itertools
import random
import warnings

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import seqweave as sw
from seqweave.models.model_steps import Step
from tests.sharded.tensors import listening, shard, unshard

PARTS = 8
# Their results are uninitialised memory.
UNDEFINED = "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"
UNDEFINED += "new_empty_strided", "resize_", "resize_as_"


def copied(value, original):
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return value
    leaf = value.detach().clone(memory_format=torch.contiguous_format)
    original.append(leaf.requires_grad_(value.requires_grad))
    return leaf.clone()


def outcome(op, sample, place):
    """The results, the gradients, and the first operand after a write to the results."""
    leaves = []
    given = sample.input, sample.args, sample.kwargs
    first, args, kwargs = tree_map(lambda each: copied(each, leaves), given)
    shape = leaves[0].shape
    first, args = tree_map(
        lambda x: place(x) if isinstance(x, Tensor) and x.shape == shape else x, (first, args)
    )
    torch.manual_seed(0)
    outputs = tree_leaves(op(first, *args, **kwargs))
    results = [unshard(each) for each in outputs]
    dense = [r for r in results if isinstance(r, Tensor) and r.layout is torch.strided]
    weighed = [(r * torch.randn(r.shape)).sum().real for r in dense if r.requires_grad]
    trained = [each for each in leaves if each.requires_grad]
    found = torch.autograd.grad(sum(weighed), trained, materialize_grads=True) if weighed else ()
    results = tree_map(lambda r: r.detach().clone() if isinstance(r, Tensor) else r, results)
    with torch.no_grad():
        for each in outputs:
            is_dense = isinstance(each, Tensor) and each.layout is torch.strided
            if is_dense and each.is_floating_point():
                each.detach().fill_(7)
    return results, found, unshard(tree_leaves(first)[0]).detach()


def compare(op, sample, cp, draw):
    """Yields what happened along each dimension."""
    try:
        expected = outcome(op, sample, lambda each: each)
    except Exception:
        return
    for dim, size in enumerate(tree_leaves(sample.input)[0].shape):
        owners = sorted(draw.randrange(cp.size) for _ in range(size))
        try:
            with listening() as gathers, Step(cp):
                found = outcome(op, sample, lambda x, d=dim, o=owners: shard(x, cp, d, o))
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            assert not isinstance(error, sw.CommunicationError), f"{op.name} on {sample}"
            yield f"raised: {op.name}: {str(error)[:100]}"
            continue
        where = f"{op.name} along {dim}, owners {owners}, on {sample}"
        assert_close(
            found,
            expected,
            atol=1e-6,
            rtol=1e-6,
            equal_nan=True,
            msg=lambda m, w=where: f"{w}: {m}",
        )
        yield "gathered" if gathers else "on shards"


def run(choose, samples):
    from torch.testing._internal.common_methods_invocations import op_db

    cp, draw, tally = sw.ContextParallel(timeout=60), random.Random(0), collections.Counter()
    for op in choose([each for each in op_db if each.name not in UNDEFINED]):
        dtypes = [d for d in (torch.float64, torch.int64) if d in op.supported_dtypes("cpu")]
        if not dtypes:
            continue
        trains = dtypes[0] is torch.float64 and op.supports_autograd
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            every = op.sample_inputs("cpu", dtypes[0], requires_grad=trains)
            usable = [each for each in itertools.islice(every, 100) if is_usable(each)]
            for sample in draw.sample(usable, min(samples, len(usable))):
                tally.update(compare(op, sample, cp, draw))
    raised = sum(count for key, count in tally.items() if key.startswith("raised"))
    if cp.rank == 0:
        print(*sorted(tally.items()), sep="\n")
    assert tally["on shards"] > 0 and raised < 0.03 * tally.total(), tally


def is_usable(sample):
    first = (tree_leaves(sample.input) or [None])[0]
    is_dense = isinstance(first, Tensor) and first.layout is torch.strided and first.numel() > 0
    return is_dense and not sample.kwargs.get("dropout_p")  # attention draws its own pattern


@pytest.mark.ranks(2)
def test_a_slice_of_the_operators():
    run(lambda ops: random.Random(0).sample(ops, 100), samples=2)


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("part", range(PARTS))
def test_all_the_operators(part):
    run(lambda ops: ops[part::PARTS], samples=8)
