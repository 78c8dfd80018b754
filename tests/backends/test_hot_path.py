"""What a call does to a device, seen on meta tensors: they hold no values for the host to read."""

import contextlib
import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqweave as sw
from seqweave.backends import graphs, hardware, launches, registry
from seqweave.backends.kernels import flex
from seqweave.comm import transport
from seqweave.ops.attention import one_direction, op
from seqweave.schedule import planner
from tests.backends.stand_ins.machine import machine

LENGTH = 48
MASKS = {
    "none": None,
    "causal": sw.Causal(),
    "documents": sw.Documents([9, 2, 14, 5, 18]) & sw.SlidingWindow(6),
    "padding": sw.KeyPadding(torch.arange(2 * LENGTH).view(2, -1) % 7 > 1),
}


class Uploads(TorchDispatchMode):
    """Counts the host tensors that are copied to the device."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [t for t in tree_leaves([args, result]) if isinstance(t, torch.Tensor)]
        self.count += len({each.device.type for each in tensors}) > 1
        return result


def both_ways(arguments):
    """The custom op's two bodies; the op itself would answer meta tensors with its fake."""
    arguments = arguments._replace(gradients=True, may_keep=True)
    out, lse, number, kept = one_direction.forward(arguments)
    grads = one_direction.backward(arguments, out, kept or [out, lse], number)
    assert [grad.shape for grad in grads] == [each.shape for each in arguments.shards]
    return out, lse


@contextlib.contextmanager
def on_meta():
    nowhere = mock.Mock(post=lambda sends, receives: [], device=torch.device("meta"))
    with (
        machine("cuda"),
        mock.patch.object(registry, "failure", lambda backend, request: None),
        mock.patch.object(op, "run", both_ways),
        mock.patch.object(transport, "carried_devices", lambda group: {"meta"}),
        mock.patch.object(transport, "open_device_channel", lambda *_: nowhere),
    ):
        planner.make_schedule.cache_clear()
        yield


def capturing():
    return mock.patch.object(hardware, "is_capturing", lambda device: True)


def attend(cp, **keywords):
    """The number of uploads that a forward and a backward make."""
    layout = sw.Layout.zigzag(LENGTH, cp.size)
    shapes = [(2, layout.sizes[cp.rank], heads, 16) for heads in (6, 3, 3)]
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    with Uploads() as uploads:
        sw.attention(*tensors, cp=cp, layout=layout, **keywords)
    return uploads.count


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["cuda_flash", "cudnn", "efficient", "math"])
def test_a_structured_call_never_reads_the_device_and_uploads_only_the_first_time(backend):
    first = 0
    with on_meta():
        for degree in ("ring_degree", "ulysses_degree"):
            cp = sw.ContextParallel(sw.ContextParallelConfig(**{degree: 3}), check=False)
            for mask in MASKS.values():
                first += attend(cp, mask=mask, backend=backend)
                assert attend(cp, mask=mask, backend=backend) == 0
    assert first


@pytest.mark.ranks(3)
@pytest.mark.parametrize("own_rows", [False, True])
def test_new_blocks_on_the_device_are_never_read_and_upload_nothing(own_rows):
    def shapes_only(query, key, value, *_, **__):
        out = query * (key.sum() + value.sum())
        return out, SimpleNamespace(lse=out[..., 0].float())

    with on_meta(), mock.patch.object(flex.flex, "flex_attention", shapes_only):
        for degree in ("ring_degree", "ulysses_degree"):
            cp = sw.ContextParallel(sw.ContextParallelConfig(**{degree: 3}), check=False)
            uploads = []
            for _ in range(2):
                blocks = torch.empty(6, 4 if own_rows else 12, 12, dtype=torch.bool, device="meta")
                with cp.record() as record:
                    uploads.append(attend(cp, mask=sw.BlockSparse(blocks, 4) & sw.Causal()))
            assert uploads[0] and not uploads[1]
            assert {call.backend for call in record.kernel_calls} == {"flex"}


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("rows", "waits"), [(LENGTH, 2), (1, 0)])
def test_a_tensor_mask_is_read_once_in_each_direction_and_a_padding_mask_never(rows, waits):
    def tolist(tensor):
        if not tensor.is_meta:
            return real(tensor)
        reads.append(tensor)
        return [2] * len(tensor)

    mask = torch.empty(rows, LENGTH, dtype=torch.bool, device="meta").expand(LENGTH, -1)
    real, reads = torch.Tensor.tolist, []
    with (
        on_meta(),
        mock.patch.multiple(launches, _SMALL=0, _BLOCK_SIDES={"meta": 4}),
        mock.patch.object(torch.Tensor, "tolist", tolist),
    ):
        attend(sw.ContextParallel(sw.ContextParallelConfig(ring_degree=3), check=False), mask=mask)
    assert len(reads) == waits


def test_dropout_and_dense_masks_can_be_captured_after_one_call():
    cp = sw.ContextParallel(check=False)
    mask = torch.empty(LENGTH, LENGTH, dtype=torch.bool, device="meta")
    keywords = {"mask": mask & sw.Causal(), "dropout_p": 0.1, "backend": "math"}
    with on_meta():
        assert attend(cp, **keywords)
        with capturing():
            assert attend(cp, **keywords) == 0


def test_a_first_call_cannot_be_captured():
    with on_meta(), capturing(), pytest.raises(ValueError, match="once, just before capturing"):
        attend(sw.ContextParallel(check=False), mask=MASKS["documents"])
    with machine("cuda"), capturing(), pytest.raises(ValueError, match="just before capturing"):
        registry.choose("auto", registry.Request(torch.device("cpu"), torch.float16, 8, 8))


@pytest.mark.parametrize("captured", [False, True])
def test_index_tensors_outlive_their_plan_only_under_a_graph(captured):
    def remember(self, query, key, value, options):
        offsets.append(weakref.ref(options.packing.query_offsets))
        return forward(self, query, key, value, options)

    offsets, forward, cp = [], registry.CudaFlash.forward, sw.ContextParallel(check=False)
    mask = sw.Documents([9, 39])
    with (
        on_meta(),
        mock.patch.object(registry.CudaFlash, "forward", remember),
        mock.patch.object(graphs, "_captured", set()),
    ):
        attend(cp, mask=mask)
        with capturing() if captured else contextlib.nullcontext():
            attend(cp, mask=mask)
        planner.make_schedule.cache_clear()
        gc.collect()
        assert [each() is not None for each in offsets] == [captured] * 2
