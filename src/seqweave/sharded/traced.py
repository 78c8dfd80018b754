"""What the tracer sees of a wrapper: the whole shape, and operations that give plain tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave import _torch, scope
from seqweave.nested import replace
from seqweave.sharded import flat
from seqweave.sharded.sharding import Owners
from seqweave.sharded.tensor import Wrapper

_PART = "seqweave_part_"  # the tracer reads each inner tensor as an attribute


class Traced(Tensor):
    """Only fake tensors are inside."""

    __torch_function__ = _torch.dispatch.no_torch_function

    part_names: list[str]
    form: Any

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self.part_names, self.form

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], form: Any, shape: Any, strides: Any
    ) -> Tensor:
        first = next(iter(inner.values()))
        self = _torch.dispatch.make_wrapper(
            Traced, shape, strides, dtype=first.dtype, device=first.device
        )
        vars(self).update(inner, part_names=list(inner), form=form)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given, named = replace((args, kwargs or {}), Traced, Traced.whole)
        result = op(*given, **named)
        if (
            op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default)
            and not _torch.compiler.is_finding_shapes()
        ):
            # The tracer is still making its input.
            inner = {name: getattr(args[0], name) for name in args[0].part_names}
            return Traced.__tensor_unflatten__(inner, args[0].form, args[0].shape, args[0].stride())
        return args[0] if args and result is given[0] else result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)})"

    def whole(self) -> Tensor:
        return getattr(self, self.part_names[0]).new_empty_strided(self.shape, self.stride())

    def numbers(self, count: int) -> tuple[int, ...]:
        """The owners' numbers, which may be symbols."""
        carriers = [getattr(self, name) for name in self.part_names[len(self.part_names) - count :]]
        return tuple(each.size(0) for each in carriers)


def _inner_tensors(tensor: Wrapper) -> tuple[list[Tensor], Any]:
    own, owners = flat.flatten(tensor), flat.owners_of(tensor)
    if owners is None:
        return list(own.tensors), own.form
    shared = flat.flatten_owners(owners)
    return [*own.tensors, *shared.tensors, *_carriers(owners)], (
        own.form,
        shared.form,
        owners.ranks,
    )


def _carriers(owners: Owners) -> list[Tensor]:
    """Each number as an empty tensor's size, which the tracer makes symbolic once it changes."""
    if "carriers" not in vars(owners):
        with torch.inference_mode(False), _torch.dispatch.without_dispatch_modes():
            numbers = flat.flatten_owners(owners).numbers
            vars(owners)["carriers"] = [torch.empty(n, 0, device="cpu") for n in numbers]
    return vars(owners)["carriers"]


def _tensor_flatten(tensor: Wrapper) -> tuple[list[str], Any]:
    """The backend is part of the form, since the graph pass builds the chosen one in."""
    names, form = _parts(tensor)
    return names, (form, scope.state.scope.backend)


def _parts(tensor: Wrapper) -> tuple[list[str], Any]:
    tensors, form = _inner_tensors(tensor)
    names = [f"{_PART}{index}" for index in range(len(tensors))]
    vars(tensor).update(zip(names, tensors, strict=True))
    return names, form


def _getattr(tensor: Wrapper, name: str) -> Any:
    """A guard may read an inner tensor before it has flattened the wrapper."""
    if name.startswith(_PART) and name in _parts(tensor)[0]:
        return vars(tensor)[name]
    raise AttributeError(f"'Tensor' object has no attribute {name!r}")


# They are in place only with the graph pass, since no backend could make sense of `Traced`.
PROTOCOL = {
    "__tensor_flatten__": _tensor_flatten,
    "__tensor_unflatten__": staticmethod(Traced.__tensor_unflatten__),
    "__getattr__": _getattr,
}


def _on_wholes(op: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = replace((args, dict(kwargs)), Traced, Traced.whole)
    return op(*args, **kwargs)


if _flex := _torch.kernels.flex_attention_op:  # a higher-order op skips `__torch_dispatch__`
    _flex.py_impl(Traced)(partial(_on_wholes, _flex))
