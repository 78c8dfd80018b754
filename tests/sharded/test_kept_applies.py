"""References to `Function.apply` that are older than the first parallel model of a process."""

import torch
from torch import nn

from tests.sharded.parity import check
from tests.sharded.test_route import Block, Net, tokens


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, flips):
        ctx.flips = flips
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return 2 * (grad.flip(1) if ctx.flips else grad), None


doubled = Doubled.apply


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def on_new_ranks():
    hidden = [Doubled.apply]
    assert check(net(lambda x: doubled(x, False)), tokens(29), share=None) == []
    assert len(check(net(lambda x: doubled(x, True)), tokens(29), share=None)) == 1
    assert len(check(net(lambda x: hidden[0](x, True)), tokens(29), share=None)) == 1


def net(call):
    return Net(lambda: Block(after=Calling(call)))


def test_they_give_the_gradients_of_one_process(pool):
    pool.stop()
    pool.run(3, on_new_ranks, {})
