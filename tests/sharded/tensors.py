"""Make sharded tensors by hand, and read them back, without the code that does so in a model."""

import contextlib

import torch
import torch.distributed as dist

from seqweave import call
from seqweave.sharded import runs
from seqweave.sharded.aliases import pull
from seqweave.sharded.sharding import Ranks
from seqweave.sharded.tensor import Sharded, Wrapper, from_local


class SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        if dist.is_initialized():
            dist.all_reduce(torch.view_as_real(gradient) if gradient.is_complex() else gradient)
        return gradient


class Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local, dim, ranks):
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, local.detach().resolve_conj().resolve_neg().clone())
        ctx.dim, ctx.own = dim, (ranks == dist.get_rank()).nonzero()[:, 0]
        return torch.cat(parts, dim).index_select(dim, ranks.argsort(stable=True).argsort())

    @staticmethod
    def backward(ctx, gradient):
        return gradient.index_select(ctx.dim, ctx.own), None, None


def shard(whole, cp, dim, owners):
    """`owners` has a rank for each token. The whole tensor is taken to be contiguous."""
    mine = torch.tensor([at for at, owner in enumerate(owners) if owner == cp.rank]).long()
    sharding = Ranks.of(cp).owners(runs.join((each, 1) for each in owners)).at(dim)
    return from_local(SummedGradient.apply(whole).index_select(dim, mine).contiguous(), sharding)


def unshard(tensor):
    while isinstance(tensor, Wrapper) and not isinstance(tensor, Sharded):
        tensor = tensor.unwrapped()
    if not isinstance(tensor, Sharded):
        return tensor
    pull(tensor)
    ranks = torch.tensor([rank for rank, count in tensor.sharding.runs for _ in range(count)])
    assert tensor.size(tensor.sharding.dim) == len(ranks)
    dist.all_gather_object(strides := [None] * dist.get_world_size(), tensor.stride())
    assert len(set(strides)) == 1, f"the ranks lay it out differently: {strides}"
    return Joined.apply(tensor.local, tensor.sharding.dim, ranks)


@contextlib.contextmanager
def listening():
    """Gives the list of the operations that gather."""
    gathers = []
    with call.entered(call.Call(lambda each: gathers.append(each.operation))):
        yield gathers
