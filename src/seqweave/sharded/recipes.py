"""What a rule has decided for one signature, in a form that is quick to replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from seqweave import _torch
from seqweave.context import ContextParallel
from seqweave.masks.mask import Mask
from seqweave.nested import find, replace
from seqweave.sharded import aliases, gradients
from seqweave.sharded.redistribute import align, own_rows
from seqweave.sharded.rulebook import Function
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import (
    Sharded,
    Spec,
    data_of,
    dry_run,
    from_local,
    memory_order,
    spec_of,
    wrap,
)

_Step = Callable[[Any], Any]
_LOCAL = attrgetter("local")
_PLAIN = frozenset((Tensor, nn.Parameter))
_CONSTANTS = frozenset(
    (int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout)
)


class Recipe:
    """Call a function on each rank's part of its operands, and wrap the result.

    Args:
        sharding: The result's, or a function that finds it from the result's shard. None if the
            result is whole.
        part: Gives the sharding that an operand must have, or None for all of it. By default each
            is taken as it is.
        run: Is called with the first operand's shard, in place of the function and its arguments.
        view: The whole result from a dry run, if the shard's strides do not tell the whole's.
        writes: The function changes its first operand in place.
        instead: Is called with all the operands' parts, in place of the function.
    """

    def __init__(
        self,
        sharding: Sharding | Callable[[Tensor], Sharding] | None,
        part: Callable[[Tensor], Sharding | None] | None = None,
        run: Callable[[Tensor], Any] | None = None,
        view: Tensor | Sequence[Tensor] | None = None,
        writes: bool = False,
        instead: Function | None = None,
    ) -> None:
        self.sharding, self.part, self.run, self.view = sharding, part, run, view
        self.writes, self.instead = writes, instead
        self.spec: Spec | None = None  # of a view
        self.specs: dict[Any, Spec] = {}  # of a new tensor, by its shard's shape and strides
        self.shape: torch.Size | None = None  # of a contiguous shard, the usual case
        self.dense: Any = None  # and its spec

    def bind(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Decide what each argument needs."""
        sharded = find((args, kwargs), Sharded)
        self.function, self.cp = self.instead or function, sharded[0].sharding.cp
        self.is_thin = any(each.sharding.owners.is_thin for each in sharded)
        self.steps = self._steps(enumerate(args))
        self.named_steps = self._steps(kwargs.items())
        self.part = None  # which may hold the operands

    def once(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For a rule that has decided by more than the signature."""
        self.bind(function, args, kwargs)
        return self(args, kwargs)

    def _steps(self, operands: Iterable[tuple[Any, Any]]) -> list[tuple[Any, _Step]]:
        """By its place, what each operand needs that is not taken as it is."""
        return [(at, step) for at, each in operands if (step := self._step(each))]

    def _step(self, operand: Any) -> _Step | None:
        if type(operand) in (list, tuple):
            steps = self._steps(enumerate(operand))
            return partial(_each, steps) if steps else None
        if not isinstance(operand, Tensor):
            return None
        if not isinstance(operand, Sharded):
            wanted = self.part(operand) if self.part else None
            self.is_thin |= wanted is not None and wanted.owners.is_thin
            return _as_whole(self.cp) if wanted is None else _as_rows(wanted)
        wanted = self.part(operand) if self.part else operand.sharding
        if wanted is not None and wanted.same_as(operand.sharding):
            return _LOCAL
        return partial(align, sharding=wanted, function=self.function)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first: Any = args[0] if args else None
        if self.run is not None:
            result = self.run(first.local)
        else:
            given = [*args]
            for at, step in self.steps:
                given[at] = step(given[at])
            named = kwargs
            if self.named_steps:
                named = {**kwargs}
                for name, step in self.named_steps:
                    named[name] = step(named[name])
            result = self.function(*given, **named) if named else self.function(*given)
        if self.sharding is None:
            return result
        if self.writes:
            aliases.note_write(first)
            return None if result is None else first
        if self.spec is not None:
            return wrap(result, self.spec)
        if self.view is not None:
            return self._views(result)
        if not isinstance(result, Tensor):
            return replace(result, Tensor, partial(self._new, args=args, kwargs=kwargs))
        if type(first) is Sharded and result is first.local:
            return first
        if result.shape == self.shape and result.is_contiguous():
            return wrap(result, self.dense)
        if self.specs and (spec := self.specs.get((result.shape, result.stride()))):
            return wrap(result, spec)
        return self._new(result, args, kwargs)

    def _views(self, result: Any) -> Any:
        assert self.view is not None
        if isinstance(self.view, Tensor):
            self.spec = self._view_spec(result, self.view)
            return wrap(result, self.spec)
        if not self.specs:
            self.specs = dict(enumerate(map(self._view_spec, result, self.view)))
        return tuple(map(wrap, result, self.specs.values()))

    def _view_spec(self, local: Tensor, whole: Tensor) -> Spec:
        return spec_of(self._sharding(local), whole.shape, whole.stride(), whole.storage_offset())

    def _new(self, local: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        sharding = self._sharding(local)
        thin = (self.is_thin or sharding.owners.is_thin) and self.instead is None
        result = from_local(local, sharding, self._order(local, args, kwargs) if thin else None)
        in_graph = sharding.owners.ranks.in_graph
        if isinstance(result, Sharded) and result.local is local and not in_graph:
            self.specs[local.shape, local.stride()] = result.spec
            if not thin and local.is_contiguous():
                self.shape, self.dense = local.shape, result.spec
        return result

    def _sharding(self, local: Tensor) -> Sharding:
        assert self.sharding is not None
        return self.sharding if isinstance(self.sharding, Sharding) else self.sharding(local)

    def _order(self, local: Tensor, args: Any, kwargs: dict[str, Any]) -> Sequence[int]:
        """One device's order in memory, where a shard is too thin to show it."""

        def on_meta(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = replace((args, kwargs), Tensor, lambda each: each.detach().to("meta"))
            return find(self.function(*args, **kwargs), Tensor)[0]

        try:
            return memory_order(dry_run(on_meta, *args, **(kwargs or {})))
        except (NotImplementedError, RuntimeError):  # it needs data; the real call has been judged
            return range(local.ndim)


def _each(steps: list[tuple[int, _Step]], values: Any) -> Any:
    changed = [*values]
    for at, step in steps:
        changed[at] = step(changed[at])
    return changed if type(values) is list else tuple(changed)


def _as_whole(cp: ContextParallel) -> _Step:
    return lambda whole: gradients.replicated(whole, cp) if torch.is_grad_enabled() else whole


def _as_rows(sharding: Sharding) -> _Step:
    """`own_rows`, which need not look for this rank's runs again where they are one or two."""
    if sharding.owners.ranks.in_graph or sharding.runs is None:
        return partial(own_rows, sharding=sharding)
    ends, dim = accumulate([count for _, count in sharding.runs]), sharding.dim
    found = zip(sharding.runs, ends, strict=True)
    own = [(dim, end - n, n) for (rank, n), end in found if rank == sharding.cp.rank]
    first, *rest = own or [(dim, 0, 0)]

    def rows(whole: Tensor) -> Tensor:
        if len(rest) > 1 or (whole.requires_grad and torch.is_grad_enabled()):
            return own_rows(whole, sharding)
        piece = whole.narrow(*first)
        return torch.cat((piece, whole.narrow(*rest[0])), dim) if rest else piece

    return rows


def signature(values: Any, key: list[Any]) -> Any:
    """Add to `key` all that a recipe may depend on. Gives a sharded operand, or None.

    Gives False if the call must take the long way: it has another kind of argument, or a link.
    """
    lead = None
    for each in values:
        kind = type(each)
        if kind is Sharded:
            if aliases.links and id(data_of(each).untyped_storage()) in aliases.links:
                return False
            key.append(each.spec)
            lead = each
        elif kind in _PLAIN:
            key.append(each.shape)
        elif kind in _CONSTANTS:
            key.append(each)
        elif kind is float:
            key.append(float)
        elif kind is bool:
            key.append(_TRUE if each else _FALSE)  # which must not equal 1 or 0
        elif kind is tuple or kind is list or kind is torch.Size or kind is slice:
            key.append(kind)
            inner = signature((each.start, each.stop, each.step) if kind is slice else each, key)
            if inner is False:
                return False
            key.append(_END)
            lead = lead if inner is None else inner
        elif isinstance(each, Tensor) and not _torch.dispatch.has_own_dispatch(kind):
            key.append(each.shape)
        elif isinstance(each, Mask) and _PLAIN.issuperset(map(type, each.data)):
            key.append(Mask)
        else:
            return False
    return lead


_TRUE, _FALSE, _END = object(), object(), object()
