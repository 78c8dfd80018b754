"""Run one launch on a backend: gather its rows, and make the bias and dropout that it needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from seqweave.backends import hardware, registry
from seqweave.backends.block_launches import BlockLauncher
from seqweave.backends.block_sparsity import BlockSparsity
from seqweave.backends.classify import Classifier
from seqweave.backends.dropout import dropout_factors, launch_seed
from seqweave.backends.graphs import kept
from seqweave.backends.launches import Launch, launches_of
from seqweave.backends.protocol import Backend, Form, Options, at_least_float32
from seqweave.backends.selections import Picked, Selection, Sliced
from seqweave.host_copies import upload
from seqweave.masks.bands import Band
from seqweave.masks.expressions import additive, split_blocks
from seqweave.masks.patterns import Extent, Grid, Pattern, corner_grid
from seqweave.schedule.stages import Buffer, Job

SM_MARGIN = 4  # 3% of an H100. A persistent kernel would otherwise leave NCCL's kernels no SM.


@dataclass
class Kernel:
    """A backend with one call's settings. Here an LSE is [batch, tokens, heads, 1]."""

    backend: Backend
    device: torch.device
    dtype: torch.dtype  # the working one
    scale: float
    softcap: float | None
    extent: Extent
    residual: Pattern | None  # what the tiles leave of the mask
    mask_data: Sequence[Tensor]
    dropout_p: float
    seed: Tensor | None
    _classified: dict[Job, list[Launch]] = field(default_factory=dict, init=False)
    _head_copies: tuple[Job, range, list[Tensor]] | None = field(default=None, init=False)

    def classify(self, jobs: Sequence[Job]) -> None:
        """Look at a tensor mask or function for all of a call's jobs, with at most one wait."""
        if self.residual is None or not self.backend.has_lse or self._block_launcher:
            return
        corners = self.residual.evaluate(corner_grid(self.extent, self.mask_data, self.device))
        varies = [size > 1 for size in _as_4d(corners).shape[:3]]
        classifier = Classifier(self.backend, self.device, self._mask, varies, self._has_factors)
        self._classified.update(classifier.launches(jobs))

    def launches(self, job: Job) -> Iterable[Launch]:
        """With a residual they depend on this call's mask. Otherwise they are always the same."""
        if self.residual is None or not self.backend.has_lse:
            per_pair = self.residual is not None or self._has_factors
            return launches_of(job, self.backend, self.device, per_pair)
        if self._block_launcher:
            return self._block_launcher.launches(job, self.mask_data)
        if job not in self._classified:
            self.classify([job])
        return self._classified[job]

    def forward(
        self,
        job: Job,
        launch: Launch,
        queries: Sequence[Tensor],
        keys: Sequence[Tensor],
        overlapped: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The output and LSE. `overlapped` says that a transfer is in flight."""
        options = self.options(job, launch, overlapped)
        (query,), (key, value) = self._take(launch.rows, queries), self._keys(job, launch, keys)
        self._check(query, value, options, gradients=False)
        out, lse = self.backend.forward(query, key, value, options)
        if self.dropout_p == 1:  # fused kernels refuse it, so they ran with none
            out.zero_()
        if lse is None:
            lse = out.new_zeros(*out.shape[:3], 1, dtype=at_least_float32(self.dtype))
        else:
            lse = lse.mT[..., None]
        if launch.masked and self.residual and options.bias is not None:
            # Kernels differ in what they return for a row that sees nothing; 0 is a legal LSE.
            hidden = (options.bias.amax(-1, keepdim=True) == -math.inf).transpose(1, 2)
            return out.masked_fill_(hidden, 0), lse.masked_fill_(hidden, -math.inf)
        return out, lse

    def backward(
        self,
        job: Job,
        launch: Launch,
        queries: Sequence[Tensor],
        keys: Sequence[Tensor],
        overlapped: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`queries` are the query, the upstream gradient, and the merged output and LSE."""
        query, grad_out, out = self._take(launch.rows, queries[:3])
        key, value = self._keys(job, launch, keys)
        if self.dropout_p == 1:
            return torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value)
        lse = launch.rows.take(queries[3])[..., 0].mT.contiguous()
        options = self.options(job, launch, overlapped)
        self._check(query, value, options, gradients=True)
        return self.backend.backward(grad_out, query, key, value, out, lse, options)

    def _check(self, query: Tensor, value: Tensor, options: Options, gradients: bool) -> None:
        """The backend was chosen for the forms of the mask, but a plan's tiles may have others."""
        (_, queries, heads, size), (_, keys, kv_heads, value_size) = query.shape, value.shape
        form = _form(options, single=queries == 1 or keys == 1)
        registry.require(
            self.backend,
            *(self.device, self.dtype, size, value_size, self.scale, gradients),
            softcap=self.softcap is not None,
            dropout=self.seed is not None,
            blocks=form is Form.BLOCKS,
            grouped=kv_heads < heads,
            forms=form,
        )

    @property
    def _has_factors(self) -> bool:
        return self.seed is not None and not self.backend.draws_dropout

    @cached_property
    def _block_launcher(self) -> BlockLauncher | None:
        usable = self.backend.takes_blocks or hardware.of(self.device).platform == "cpu"
        if self.residual is None or not usable or not (parts := split_blocks(self.residual)):
            return None
        return BlockLauncher(self.backend, self.device, self.extent, *parts, self._has_factors)

    @cached_property
    def _flags(self) -> Tensor:
        assert self._block_launcher is not None
        return self.mask_data[self._block_launcher.blocks.slot].to(self.device)

    def _keys(self, job: Job, launch: Launch, keys: Sequence[Tensor]) -> list[Tensor]:
        columns = launch.columns
        if not launch.gathered:
            return self._take(columns, keys)
        # A head's rows lie far apart, so they are gathered from a copy that fits the cache.
        assert isinstance(columns, Picked)
        heads = columns.heads
        if self._head_copies is None or self._head_copies[:2] != (job, heads):
            own = [each[:, :, heads.start : heads.stop] for each in keys]
            self._head_copies = job, heads, [each.to(self.dtype).contiguous() for each in own]
        return self._take(replace(columns, heads=range(len(heads))), self._head_copies[2])

    def _take(self, selection: Selection, buffers: Sequence[Tensor]) -> list[Tensor]:
        return [self.readable(selection.take(buffer)) for buffer in buffers]

    def readable(self, tensor: Tensor) -> Tensor:
        """As the backend takes it."""
        if tensor.dtype != self.dtype:
            tensor = tensor.to(self.dtype)
        if tensor.stride(-1) != 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return tensor

    def options(self, job: Job, launch: Launch, overlapped: bool) -> Options:
        options = Options(
            self.scale,
            launch.causal,
            launch.window,
            launch.packing,
            self.softcap,
            self._bias(job, launch) if launch.is_biased else None,
            sm_margin=SM_MARGIN if overlapped else 0,
            blocks=self._sparsity(job, launch) if launch.blocks else None,
        )
        return options if self.seed is None else self._with_dropout(options, job, launch, self.seed)

    def _bias(self, job: Job, launch: Launch) -> Tensor | None:
        dtype, outline, bias = at_least_float32(self.dtype), launch.outline, None
        if launch.key_padding is not None:
            return additive(~launch.key_padding[:, None, None], dtype)
        if isinstance(outline, Tensor):
            rows, columns = (
                each.indices(self.device)[1].size(1) for each in (launch.rows, launch.columns)
            )
            bias = _band_bias(outline, rows, columns, dtype, self.device)
        elif outline:
            # A captured CUDA graph would go on reading a tensor that the cache has dropped.
            cached = self.device.type == "cpu" and outline.rows * outline.columns <= 2**20
            make = _cached_band_bias if cached else _band_bias
            bias = make(outline, outline.rows, outline.columns, dtype, self.device)
        if not (launch.masked and self.residual):
            return bias
        mask = additive(self._mask(job, launch), dtype)
        return mask if bias is None else torch.where(bias == 0, mask, bias)

    def _mask(self, job: Job, launch: Launch) -> Tensor:
        assert self.residual is not None
        return _as_4d(self.residual.evaluate(self._grid(job, launch)))

    def _sparsity(self, job: Job, launch: Launch) -> BlockSparsity:
        assert launch.blocks is not None and isinstance(launch.rows, Sliced)
        flags, (samples, _, heads) = self._flags, launch.rows
        if flags.size(0) > 1:
            flags = flags[samples.start : samples.stop]
        if flags.size(1) > 1:
            flags = flags.narrow(1, job.query.heads.start + heads.start, len(heads))
        return BlockSparsity(flags, launch.blocks)

    def _with_dropout(self, options: Options, job: Job, launch: Launch, seed: Tensor) -> Options:
        if not self.backend.draws_dropout:
            factors = dropout_factors(self._grid(job, launch), seed, self.dropout_p, self.dtype)
            return replace(options, dropout=factors)
        if hardware.is_capturing(self.device):
            raise ValueError(
                f"dropout on backend {self.backend.name!r} cannot be captured in a CUDA graph, "
                "which would repeat one pattern; pass backend='math'"
            )
        probability = self.dropout_p if self.dropout_p < 1 else 0.0
        return replace(options, dropout_p=probability, seed=launch_seed(int(seed), job, launch))

    def _grid(self, job: Job, launch: Launch) -> Grid:
        samples, rows = launch.rows.indices(self.device)
        _, columns = launch.columns.indices(self.device)
        first = job.query.heads.start + launch.rows.heads.start
        heads = range(first, first + len(launch.rows.heads))
        return Grid(
            samples[:, :, None, None],
            torch.arange(heads.start, heads.stop, device=self.device)[None, :, None, None],
            self._positions(job.query)[rows][:, None, :, None],
            self._positions(job.key)[columns][:, None, None, :],
            self.extent,
            self.mask_data,
            _ranges(job, launch, heads),
        )

    def _positions(self, buffer: Buffer) -> Tensor:
        device = self.device
        return kept(buffer, "positions", device, lambda: upload(buffer.tokens.positions(), device))


def _form(options: Options, single: bool) -> Form:
    if options.blocks:
        return Form.BLOCKS
    if options.packing:
        return Form.PACKED
    if options.bias is not None:
        return Form.BIAS
    if options.causal or options.window == (None, 0):
        return Form.CAUSAL
    if options.window != (None, None):
        return Form.WINDOW
    return Form.SINGLE if single else Form.FULL


def _ranges(job: Job, launch: Launch, heads: range) -> tuple[range, ...] | None:
    """A launch's global samples, heads, queries and keys, if each is one range."""
    rows, columns = launch.rows, launch.columns
    if not (isinstance(rows, Sliced) and isinstance(columns, Sliced)):
        return None
    queries, keys = job.query.tokens.select([rows.tokens]), job.key.tokens.select([columns.tokens])
    if len(queries.runs) > 1 or len(keys.runs) > 1:
        return None
    return rows.samples, heads, queries.runs[0].positions, keys.runs[0].positions


def _as_4d(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.dim())]


def _band_bias(
    outline: Band | Tensor, rows: int, columns: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    _, bottom, _, right, low, high = outline
    i = torch.arange(rows, device=device)[None, None, :, None]
    j = torch.arange(columns, device=device)
    return additive((j >= i + low) & (j <= i + high) & (i < bottom) & (j < right), dtype)


_cached_band_bias = lru_cache(maxsize=16)(_band_bias)
