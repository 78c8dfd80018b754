"""An `Accelerator` whose processes are context groups."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import accelerate.accelerator
import accelerate.scheduler
from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher
from torch import nn

from seqweave.integrations.trainers import GROUPED, refusals
from seqweave.integrations.trainers.overrides import StateView, inside, replaced, wrap
from seqweave.integrations.trainers.replicas import Replicas
from seqweave.models import contexts
from seqweave.models.blocks import find_blocks

_DEFAULT_TIMEOUT = 1800  # seconds, as accelerate's
_EARLIER = (
    "_seqweave_earlier"  # on a disabled accelerator, which one rank may enable again by itself
)


def install(
    accelerator: Any,
    cp: Any,
    enable: Callable[..., None],
    disable: Callable[[Any], None],
    undo: ExitStack,
) -> None:
    refusals.check_accelerator(accelerator)
    given, earlier, prepared = vars(accelerator).get(_EARLIER, (None, None, None))
    if earlier is None or given != cp or prepared != refusals.prepared_by(accelerator):
        refusals.check_unprepared(accelerator)
        handler = accelerator.init_handler
        timeout = handler.timeout.total_seconds() if handler else _DEFAULT_TIMEOUT
        earlier = Replicas(cp, accelerator.device, timeout)
    grouped = GroupedAccelerator(accelerator, earlier, enable, disable, undo)
    for model in accelerator._models:
        grouped.shard(model)
    undo.callback(
        lambda: vars(accelerator).update(
            {_EARLIER: (cp, earlier, refusals.prepared_by(accelerator))}
        )
    )


def shard_if_layered(
    enable: Callable[..., None], model: nn.Module, cp: Any, **options: Any
) -> None:
    """A head or a projection may be prepared beside the model. Left whole, it is still right."""
    if find_blocks(model):
        enable(model, cp, **options)
    else:
        warnings.warn(
            f"seqweave found no blocks in {type(model).__name__}, so each rank runs all of it",
            stacklevel=1,
        )


class GroupedAccelerator:
    """Changes `accelerator` in place, until `undo` is closed."""

    def __init__(
        self,
        accelerator: Any,
        replicas: Replicas,
        enable: Callable[..., None],
        disable: Callable[[Any], None],
        undo: ExitStack,
    ) -> None:
        self._accelerator, self._replicas, self._enable = accelerator, replicas, enable
        self._state = accelerator.state
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        undo.callback(self._restore_models, disable)

        # `is_main_process` and its kin still name one rank: the view passes them on.
        view = StateView(self._state, num_processes=replicas.count, process_index=replicas.index)
        self._view = view
        undo.enter_context(
            replaced(
                accelerator,
                state=view,
                gather=replicas.gather,
                reduce=replicas.reduce,
                split_between_processes=partial(PartialState.split_between_processes, view),
                _prepare_device_mesh=lambda: None,  # by it, a loader would count ranks again
            )
        )
        gathering = partial(replaced, accelerate.accelerator, gather_object=replicas.gather_object)
        wrap(
            accelerator,
            undo,
            prepare=self._prepare,
            prepare_model=self._prepare_model,
            prepare_data_loader=self._prepare_data_loader,
            prepare_scheduler=self._prepare_scheduler,
            skip_first_batches=self.skip_first_batches,
            gather_for_metrics=inside(gathering),
            save_state=inside(self.each_rank),
            load_state=self._load_state,
            _prepare_deepspeed=self._prepare_deepspeed,
        )

    def each_rank(self) -> AbstractContextManager[None]:
        """Ranks count as processes again. FSDP saves and loads a shard on each."""
        return replaced(self._accelerator, state=self._state)

    def shard(self, model: nn.Module) -> None:
        model = self._accelerator.unwrap_model(model, keep_torch_compile=False)
        if model not in self._models:
            self._enable(model, self._replicas.cp)
            self._models.add(model)
            contexts.of_trainers[model] = self._replicas.cp
            vars(model)[GROUPED] = True

    def _restore_models(self, disable: Callable[[Any], None]) -> None:
        for model in self._models:
            disable(model)
            del vars(model)[GROUPED]

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for each in args:  # under FSDP2 they do not pass through `prepare_model`
            if isinstance(each, nn.Module):
                self.shard(each)
        self._replicas.share_generators()
        return prepare(*args, **kwargs)

    def _prepare_model(
        self, prepare: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        self.shard(model)
        return prepare(model, *args, **kwargs)

    def _prepare_deepspeed(self, prepare: Callable[..., Any], *args: Any) -> Any:
        """DeepSpeed checks its batch size against the ranks, over all of which it averages."""

        def fill(process: Callable[..., Any], *given: Any, **values: Any) -> Any:
            if "train_batch_size" in values and "config" not in values:  # or it calls itself
                values["train_batch_size"] *= self._replicas.size
            return process(*given, **values)

        with ExitStack() as undo:
            wrap(self._accelerator.deepspeed_plugin, undo, deepspeed_config_process=fill)
            return prepare(*args)

    def _prepare_scheduler(self, prepare: Callable[..., Any], scheduler: Any) -> Any:
        """accelerate steps a scheduler once for each process in its global state."""
        prepared = prepare(scheduler)
        if prepared is not scheduler:
            counting = partial(replaced, accelerate.scheduler, AcceleratorState=lambda: self._view)
            prepared.step = partial(inside(counting), prepared.step)
        return prepared

    def _load_state(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.each_rank():
            load(*args, **kwargs)
        self._replicas.share_generators()

    def _prepare_data_loader(
        self, prepare: Callable[..., Any], data_loader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        prepared = prepare(data_loader, *args, **kwargs)
        if prepared is not data_loader and isinstance(prepared, DataLoaderDispatcher):
            refusals.check_dispatcher(prepared)
            # Rank 0 alone still reads, and it reads one batch for each replica.
            prepared.state = StateView(prepared.state, num_processes=self._replicas.count)
            prepared.slice_fn = partial(self._own_rows, prepared.slice_fn)
        return prepared

    def skip_first_batches(
        self, skip: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        rest = skip(dataloader, *args, **kwargs)
        if isinstance(rest, DataLoaderDispatcher):
            rest.state = dataloader.state
        return rest

    def _own_rows(
        self, take: Callable[..., Any], batch: Any, rows: slice, *, num_processes: int, **_: Any
    ) -> Any:
        """A dispatcher asks for this rank's rows, or for the first few, with which it pads."""
        index, count = self._replicas.index, self._replicas.count
        if num_processes != count:
            raise ValueError(
                "this data loader was rebuilt, and no longer knows the context groups; call "
                "accelerator.skip_first_batches, and not accelerate's function of that name"
            )
        self._replicas.share_generators()  # rank 0 may have drawn while it read
        if rows.start:
            size = rows.stop - rows.start
            rows = slice(index * size, (index + 1) * size)
        return take(batch, rows, process_index=index, num_processes=count)
