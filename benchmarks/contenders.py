"""The floor, seqweave and its peers.

Each takes the whole query, key, value and upstream gradient, and returns its layout and a function
that runs once and gives this rank's output and gradients. Sharding is not timed.
"""

from functools import partial

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental._context_parallel import _attention as torch_ring

import seqweave as sw
from benchmarks.workloads import BACKWARD, FORWARD, local_backward, local_forward


def floor(work, tensors):
    """Half of the heads, with no communication."""
    *inputs, upstream = (
        t[:, :, : t.size(2) // 2].transpose(1, 2).float().contiguous() for t in tensors
    )
    calls = work.calls(torch.float32)

    def run():
        out, lse = local_forward(calls, *inputs)
        return (
            [out, *local_backward(calls, upstream, *inputs, out, lse)] if work.backward else [out]
        )

    return None, run


def seqweave(work, tensors, config=None):
    cp, mask = sw.ContextParallel(config), work.mask()
    layout = sw.Layout.balanced(work.length, cp.size, mask)

    def attend(*inputs):
        return sw.attention(*inputs, cp=cp, layout=layout, mask=mask)

    return layout, _with_autograd(work, attend, _shards(tensors, layout))


def diffusers_ulysses(work, tensors):
    config = ContextParallelConfig(ulysses_degree=2)
    mesh = init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    parallel = ParallelConfig(context_parallel_config=config)
    parallel.setup(dist.get_rank(), 2, torch.device("cpu"), mesh=mesh)
    layout = sw.Layout.contiguous(work.length, 2)

    attend = partial(dispatch_attention_fn, parallel_config=parallel)
    return layout, _with_autograd(work, attend, _shards(tensors, layout))


def pytorch_ring(work, tensors, method):
    layout = (sw.Layout.zigzag if work.causal else sw.Layout.contiguous)(work.length, 2)
    *inputs, upstream = (shard.transpose(1, 2).contiguous() for shard in _shards(tensors, layout))

    def run():
        torch_ring._cp_options.enable_load_balance = work.causal
        torch_ring._cp_options.rotate_method = torch_ring._RotateMethod[method]
        ring = dist.group.WORLD, 2
        out, lse = torch_ring._templated_ring_attention(*ring, FORWARD, *inputs, work.causal)
        grads = ()
        if work.backward:
            saved = *inputs, out, lse, work.causal
            grads = torch_ring._templated_ring_attention_backward(
                *ring, BACKWARD, upstream, "grad_out", *saved, dropout_p=0.0
            )
        return [each.transpose(1, 2) for each in (out, *grads)]

    return layout, run


def plain_ulysses(work, tensors):
    """Four blocking all-to-alls each way, around a local kernel that skips what the mask hides."""
    layout, calls = sw.Layout.contiguous(work.length, 2), work.calls(work.dtype)
    *shards, upstream = _shards(tensors, layout)

    def swapped(parts):
        parts = parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(parts), parts)
        return received

    def to_heads(shard):
        return (
            swapped(shard[0].unflatten(1, (2, -1)).transpose(0, 1))
            .flatten(0, 1)
            .transpose(0, 1)[None]
        )

    def to_tokens(heads):
        return (
            swapped(heads[0].transpose(0, 1).unflatten(0, (2, -1)))
            .transpose(0, 1)
            .flatten(1, 2)[None]
        )

    def run():
        inputs = [to_heads(shard) for shard in shards]
        out, lse = local_forward(calls, *inputs)
        results = [to_tokens(out)]
        if work.backward:
            results += map(to_tokens, local_backward(calls, to_heads(upstream), *inputs, out, lse))
        return results

    return layout, run


def peers(work, tensors):
    found = {}
    if not work.causal:  # it refuses causal calls
        found["diffusers Ulysses"] = diffusers_ulysses(work, tensors)
    if work.ulysses:
        return found
    if not work.documents and not work.window:  # it takes no such masks
        found["PyTorch ring, all-to-all"] = pytorch_ring(work, tensors, "ALL_TO_ALL")
        found["PyTorch ring, all-gather"] = pytorch_ring(work, tensors, "ALL_GATHER")
    return found | {"plain Ulysses": plain_ulysses(work, tensors)}


def _shards(tensors, layout):
    return [sw.ContextParallel().shard(tensor, layout) for tensor in tensors]


def _with_autograd(work, attend, shards):
    inputs = [shard.requires_grad_(work.backward) for shard in shards[:3]]

    def run():
        out = attend(*inputs)
        return [out, *torch.autograd.grad(out, inputs, shards[3])] if work.backward else [out]

    return run
