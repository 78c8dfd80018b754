"""Ways to a tensor's data, and writes through aliases: one device's result, or a clear error."""

import copy

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.models.models import twins
from tests.sharded.parity import check
from tests.sharded.test_route import Block, Net, after, tokens

pytestmark = [
    pytest.mark.ranks(3),
    pytest.mark.filterwarnings("ignore:seqweave gathers", "ignore:To copy construct"),
]


def after_writing(write):
    return lambda x: (write(x), x)[1]


def two_views(x):
    one, other = x[:, 0], x[:, 0]
    one.add_(1)
    other.mul_(2)
    return x + one[:, None]


def forgotten_strides(x):
    transposed = x.mT.contiguous().mT
    gathered = transposed.flip(1)  # which one device lays out as its operand
    gathered.reshape(2, -1).add_(1)  # so this is a copy
    return gathered


RIGHT = {
    "tensor": lambda x: x + torch.tensor(x),
    "new_tensor": lambda x: x + torch.ones(1).new_tensor(x),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64).float(),
    "asarray": lambda x: torch.asarray(x, copy=True),
    "from numpy": lambda x: torch.from_numpy(numpy.asarray(x)).flip(1),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "deepcopy": copy.deepcopy,
    "dlpack": lambda x: torch.from_dlpack(x).flip(1),
    "write to data": after_writing(lambda x: x.data[:, 1].mul_(2)),
    "write to a row's data": after_writing(lambda x: x[:, 1].data.mul_(2)),
    "write to numpy": after_writing(lambda x: x.numpy()[:, ::2].fill(0)),
    "write to a row's numpy": after_writing(lambda x: x[:, 3].numpy().fill(0)),
    "a list of views": after_writing(lambda x: torch._foreach_add_([x[:, 0], x[:, :2]], 1.0)),
    "two views of a row": two_views,
    "NumPy's integers": lambda x: (
        torch.cat([x[:, numpy.int64(4) :], x[:, : numpy.int64(4)]], 1) + x
    ),
    "strides": forgotten_strides,
    "group norm of two tokens": lambda x: x + F.group_norm(x[:, :2].mT, 2).mean(2)[:, None],
}
REFUSED = {
    "Tensor": torch.Tensor,
    "data": after_writing(lambda x: setattr(x, "data", x * 2)),
    "another's data": lambda x: after_writing(lambda y: setattr(y, "data", x))(torch.ones(x.shape)),
    "to_dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_these_give_one_devices_result(mode):
    for name, function in RIGHT.items():
        (model, alone), x = twins(after(function)), tokens()
        with mode():
            assert_close(model(x), alone(x), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("name", REFUSED)
@torch.no_grad()
def test_these_are_refused_and_later_calls_work(name):
    with pytest.raises((ValueError, TypeError, RuntimeError, BufferError)):
        twins(after(REFUSED[name]))[0](tokens())
    check(Net(), tokens(), share=None)


@pytest.mark.parametrize("index", [(), (0, 2)])
@torch.no_grad()
def test_a_collective_on_a_hidden_state(index):
    check(after(after_writing(lambda x: dist.all_reduce(x[index]))), tokens(), share=None)


def test_a_write_under_no_grad_in_training():
    def write(x):
        with torch.no_grad():
            x[:, 0].mul_(3)

    check(after(after_writing(write)), tokens(), share=None)


class Aliased(Block):
    def forward(self, x, alias):
        alias.mul_(2)
        x.add_(1)
        return super().forward(x) + alias[:, None]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_alias_across_a_blocks_entrance(mode):
    with mode():
        check(Net(Aliased, lambda block, x: block(x, x[:, 0]) + x), tokens(), share=None)


@torch.no_grad()
def test_an_alias_across_a_graphs_edge_is_refused():
    def function(x):
        row = x[:, 0]
        torch._dynamo.graph_break()
        row.mul_(2)
        return x

    torch.compiler.reset()
    with pytest.raises(ValueError, match="passes the edge of a compiled graph"):
        torch.compile(twins(after(function))[0], backend="aot_eager")(tokens())


def test_batch_norms_running_statistics_along_the_tokens():
    for norm in (nn.BatchNorm1d(11), nn.InstanceNorm1d(11, track_running_stats=True)):
        (model, alone), x = twins(after(norm)), tokens()
        assert_close(model(x), alone(x))
        assert_close(model.state_dict(), alone.state_dict())
        assert norm.running_mean.any()
