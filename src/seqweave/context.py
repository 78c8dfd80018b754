"""The ranks that share a sequence."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from seqweave import _torch
from seqweave.comm import process_groups
from seqweave.comm.cp_group import CPGroup
from seqweave.comm.record import Record
from seqweave.comm.transport import Transport, carried_devices
from seqweave.config import ContextParallelConfig
from seqweave.encoding import handle_of, integers
from seqweave.host_copies import upload
from seqweave.layouts.layout import Layout
from seqweave.ops.boundary import forward_boundary_op
from seqweave.ops.tangents import tangent_error
from seqweave.ops.unshard import all_gather, check_dim, positions_op, unshard_op
from seqweave.schedule.clusters import Cluster, as_cluster

_LONGEST_TIMEOUT = 10**6  # seconds


class ContextParallel:
    """The ranks that share a sequence. All of them build it together.

    Under `torchrun` it starts the process group, if the caller has not. It selects the rank's
    device, if no rank has. In a lone process it has one rank.

    Args:
        config: the strategy. Without one, it is chosen for each call.
        group: the ranks; by default the world.
        mesh: a 1-D mesh, or one with dimensions named "ring" and "ulysses", in place of `group`.
        timeout: seconds that bound every wait for another rank.
        check: whether the ranks compare each call. A fake group needs False, as does a CUDA graph
            that you capture by hand.
        cluster: the hardware to plan for, whatever the tensors' device: "8xH100", "8xA100",
            "cpu" or a `Cluster`. By default it is detected.

    Raises:
        ValueError: an argument is wrong, or the config does not fit the ranks.
        CommunicationError: a rank did not arrive within the timeout.
    """

    def __init__(
        self,
        config: ContextParallelConfig | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        mesh: DeviceMesh | None = None,
        timeout: float = 600,
        check: bool = True,
        cluster: Cluster | str | None = None,
    ) -> None:
        cluster = None if cluster is None else as_cluster(cluster)
        if config is not None and not isinstance(config, ContextParallelConfig):
            raise ValueError(f"config must be a seqweave.ContextParallelConfig, got {config!r}")
        if not isinstance(timeout, (int, float)) or not 0.001 <= timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout must be 0.001 to {_LONGEST_TIMEOUT:,} s, got {timeout!r}")
        if group is not None and mesh is not None:
            raise ValueError("pass group or mesh, not both")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group must be a ProcessGroup that this rank is in, got {group!r}")
        shape = None
        if mesh is not None:
            group, members, shape = process_groups.from_mesh(mesh)
        else:
            group = process_groups.world() if group is None else group
            members = tuple(range(1 if group is None else group.size()))
        if config is None and shape:
            config = ContextParallelConfig(ring_degree=shape[0], ulysses_degree=shape[1])
        if config and config.size != len(members):
            raise ValueError(
                f"the degrees of {config} multiply to {config.size}, but there are {len(members)} "
                f"ranks; change the degrees, or launch with torchrun --nproc-per-node {config.size}"
            )
        if config and shape and config.mesh_shape != shape:
            raise ValueError(
                f"the mesh's (ring, ulysses) shape is {shape}, not {config.mesh_shape}"
            )
        transport = Transport(group, members, float(timeout))
        if transport.fake and check:
            raise ValueError("a fake process group has no ranks to compare with; pass check=False")
        if group is not None and transport.channel:
            process_groups.select_devices(transport.channel, carried_devices(group))
        self._cp_group = CPGroup(transport, config, bool(check), cluster)
        self._handle = handle_of(self._cp_group)
        self.rank, self.size = self._cp_group.rank, self._cp_group.size
        self.check, self._planning = self._cp_group.check, (config, cluster)
        self._saves_memory = False
        self._branch: ContextParallel | None = None  # this rank's half, under `cfg_degree=2`
        self._global_ranks = process_groups.in_world(group, members)

    @classmethod
    def _stand_in(cls, handle: Tensor, like: ContextParallel | None = None) -> ContextParallel:
        """For a graph, in which the handle is an input. By default it has one rank."""
        self = cls.__new__(cls)
        self._handle, self._saves_memory = handle, like is not None and like._saves_memory
        self.rank, self.size, self._planning, self._global_ranks = (
            (0, 1, (None, None), ())
            if like is None
            else (like.rank, like.size, like._planning, like._global_ranks)
        )
        return self

    def __repr__(self) -> str:
        return f"ContextParallel({self._cp_group.config}, rank={self.rank}, size={self.size})"

    def __deepcopy__(self, memo: object) -> ContextParallel:
        return self  # a copy of a model runs on the same ranks

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a ContextParallel cannot be pickled; to save a parallel model, save its "
            "state_dict(), or call disable_parallelism(model) first"
        )

    def __copy__(self) -> ContextParallel:
        return self

    def positions(self, layout: Layout) -> Tensor:
        """The global positions of this rank's tokens, as int64 `[local length]` on the CPU.

        Raises:
            ValueError: the layout is for another number of ranks.
        """
        if not isinstance(layout, Layout) or layout.ranks != self.size:
            raise ValueError(f"expected a Layout for {self.size} ranks, got {layout!r}")
        return positions_op(layout.spec, list(layout.data), self.rank, layout.sizes[self.rank])

    def shard(self, tensor: Tensor, layout: Layout | None = None, *, dim: int = 1) -> Tensor:
        """This rank's part of a whole tensor. No rank waits for another.

        Args:
            tensor: all tokens.
            layout: who holds which; contiguous by default.
            dim: the dimension of the tokens.

        Returns:
            A copy of this rank's tokens, in order of position.

        Raises:
            ValueError: the layout does not fit the tensor or the ranks.
        """
        check_dim(tensor, dim)
        if layout is None:
            layout = Layout.contiguous(tensor.size(dim), self.size)
        positions = self.positions(layout)
        if tensor.size(dim) != layout.length:
            raise ValueError(
                f"the tensor has {tensor.size(dim)} tokens in dimension {dim}, "
                f"but {layout} is for {layout.length}"
            )
        return tensor.index_select(dim, upload(positions, tensor.device))

    def unshard(self, tensor: Tensor, layout: Layout | None = None, *, dim: int = 1) -> Tensor:
        """The whole tensor, on every rank. Its backward sums over the ranks.

        Args:
            tensor: this rank's shard.
            layout: who holds which. Without one, shards of any lengths join in rank order.
            dim: the dimension of the tokens.

        Raises:
            ValueError: a shard does not fit the layout, on any rank.
            RankMismatchError: the ranks' shapes, dtypes or layouts differ.
        """
        gradients = torch.is_grad_enabled() and tensor.requires_grad
        deferred_error = tangent_error([tensor])
        if isinstance(layout, Layout):
            encoding = list(layout.data), layout.spec, dim, layout.length, gradients, deferred_error
            return unshard_op(tensor, self._handle, *encoding)[0]
        if layout is not None:
            deferred_error = f"layout must be a Layout, got {type(layout).__name__}"
        length = 0
        if torch.compiler.is_compiling() and -tensor.dim() <= dim < tensor.dim():
            # The compiler needs the result's length beforehand.
            length = int(self._all_gather(integers([tensor.size(dim)])).sum())
            _torch.dispatch.check(length >= 0)
        return unshard_op(tensor, self._handle, [], "", dim, length, gradients, deferred_error)[0]

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return all_gather(self._handle, self.size, tensor)

    def _save_memory(self, change: int) -> None:
        """Count a model in or out for whose sake attention takes the schedule that holds least."""
        group = self._cp_group
        group.saving_memory = max(group.saving_memory + change, 0)
        self._saves_memory = group.saving_memory > 0
        group.plans.clear()
        group.repeats.clear()

    def _open_forward(self) -> None:
        """Begin the outermost call of a model. `_close_forward` or `_fail_forward` ends it."""
        if torch.compiler.is_compiling():
            forward_boundary_op(self._handle, True)
        else:
            self._cp_group.open_forward()

    def _close_forward(self) -> None:
        """Raise if another rank's forward has failed."""
        if torch.compiler.is_compiling():
            forward_boundary_op(self._handle, False)
        else:
            self._cp_group.close_forward()

    def _fail_forward(self, error: BaseException) -> None:
        """Make the peers raise too, naming this rank and its error. It does not wait for them."""
        self._cp_group.fail_forward(error)

    @contextlib.contextmanager
    def record(self) -> Iterator[Record]:
        """List the transfers and kernel calls that this rank makes inside the block.

        Returns:
            A context manager whose record has `bytes_sent`, `bytes_received`, `transfers` (with
            `operation`, `contents`, `method`, `sent`, `received` and `held`) and `kernel_calls`
            (with `operation`, `backend`, `tiles` and `pairs`).
        """
        record, records = Record(), self._cp_group.transport.records
        records.append(record)
        try:
            yield record
        finally:
            records[:] = [each for each in records if each is not record]
