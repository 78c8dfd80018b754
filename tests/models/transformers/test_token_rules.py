"""The rules that language models need, against the operation on whole tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import seqweave as sw
from tests.reference import EXACT, gradient
from tests.sharded.tensors import listening, shard, unshard

_random = torch.Generator().manual_seed(0)
LABELS = torch.randint(5, (2, 7), generator=_random)
IGNORED = LABELS.masked_fill(torch.arange(7) % 3 == 0, -100)
WEIGHTS = torch.rand(5, generator=_random, dtype=torch.float64)
PICKED = LABELS > 1
ROWS = torch.randn(int(PICKED.sum()), 5, generator=_random, dtype=torch.float64)


def assigned(x, index, value):
    x = x.clone()
    x[index] = value(x)
    return x


ON_SHARDS = {
    "mean loss": lambda x: F.cross_entropy(x.flatten(0, 1), IGNORED.flatten()),
    "weighted": lambda x: F.cross_entropy(x.mT, IGNORED, WEIGHTS, label_smoothing=0.1),
    "summed": lambda x: F.cross_entropy(x.mT, LABELS, ignore_index=2, reduction="sum"),
    "each loss": lambda x: F.cross_entropy(x[:, :-1].mT, IGNORED[:, 1:], reduction="none"),
    "probabilities": lambda x: F.cross_entropy(x.mT, x.sin().softmax(-1).mT, WEIGHTS),
    "sharded target": lambda x: F.nll_loss(x.log_softmax(-1).mT, x.argmax(-1), WEIGHTS),
    "gather": lambda x: torch.gather(x, dim=-1, index=LABELS[..., None]),
    "take_along_dim": lambda x: x.take_along_dim(x.topk(2).indices, 2),
    "scatter": lambda x: x.scatter(2, LABELS[..., None], 3.0),
    "scatter_": lambda x: torch.zeros_like(x).scatter_(2, *x.topk(2)[::-1]),
    "scatter_add": lambda x: torch.ones(2, 7, 5).double().scatter_add(2, *x.topk(2)[::-1]),
    "one_hot": lambda x: x * F.one_hot(x.argmax(-1), num_classes=5),
    "some features": lambda x: x[..., torch.tensor([4, 0, 4])] + x[:, :, [1, 2, 3]],
    "banned features": lambda x: assigned(x, (..., [1, 3]), lambda x: -9.0),
    "new_empty": lambda x: x.new_empty(2, 7, 3).copy_(x[..., :3]),
    "searchsorted": lambda x: x * torch.searchsorted(WEIGHTS.sort()[0], x, right=True),
    "pick": lambda x: x[PICKED],
    "pick features": lambda x: x[PICKED[..., None].expand_as(x)],
    "set picked": lambda x: assigned(x, (PICKED, slice(None)), lambda x: x[PICKED, :] * ROWS),
    "set whole rows": lambda x: assigned(x, PICKED, lambda x: ROWS),
    "fill picked": lambda x: assigned(x, PICKED, lambda x: ROWS[0]),
    "masked_scatter": lambda x: x.masked_scatter(PICKED[..., None], ROWS),
    "from other owners": lambda x: x.masked_scatter(
        PICKED[..., None].expand_as(x), x.flatten(0, 1)[: len(ROWS)]
    ),
    "append": lambda x: torch.cat([torch.cat([x, ROWS[:2, None]], 1), ROWS[2:4, None]], -2),
}
GATHERED = {
    "classes are tokens": lambda x: F.cross_entropy(x, LABELS[:, :5]),
    "gather tokens": lambda x: x.gather(1, LABELS[..., None]),
    "short index": lambda x: x.gather(2, LABELS[:, :3, None]),
    "inferred classes": lambda x: x.sum() * F.one_hot(x.argmax(-1)),
    "pick by value": lambda x: x[x > 0],
    "pick none": lambda x: x[LABELS > 9].sum() + x,
    "spare source": lambda x: x.masked_scatter(PICKED[..., None], torch.cat([ROWS, ROWS])),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("owners", [[0, 1, 2, 2, 1, 0, 0], [2, 2, 2, 2, 0, 0, 0]])
def test_results_and_gradients(owners):
    cp = sw.ContextParallel()
    for name, operation in {**ON_SHARDS, **GATHERED}.items():
        values = torch.randn(2, 7, 5, dtype=torch.float64)
        ours, theirs = values.clone().requires_grad_(), values.clone().requires_grad_()
        with listening() as gathers:
            found, expected = unshard(operation(shard(ours, cp, 1, owners))), operation(theirs)
        assert_close(found, expected, **EXACT, msg=lambda text, name=name: f"{name}: {text}")
        assert bool(gathers) == (name in GATHERED), (name, gathers)
        upstream = torch.randn_like(expected)
        found.backward(upstream)
        expected.backward(upstream)
        assert_close(gradient(ours), theirs.grad, **EXACT, msg=name)
