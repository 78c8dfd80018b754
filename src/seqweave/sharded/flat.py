"""Wrappers as a graph sees them: a form, on which it specialises, and numbers and plain tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.encoding import target_of
from seqweave.layouts.layout import Layout
from seqweave.masks.mask import Mask
from seqweave.ops.token_tiles import program_named
from seqweave.sharded.aliases import Gathered
from seqweave.sharded.deferred import Deferred, Input, Node, Origin, with_operands
from seqweave.sharded.lazy import Contents, Lazy
from seqweave.sharded.sharding import Owners, Part, Ranks, Sharding
from seqweave.sharded.tensor import Sharded, Wrapper, from_local, resized, spec_of, to_local, wrap

_FEW_RUNS = 32  # more are part of the form


class Flat(NamedTuple):
    form: tuple[Any, ...]
    numbers: tuple[int, ...]
    tensors: tuple[Tensor, ...]


def owners_of(tensor: Wrapper) -> Owners | None:
    if isinstance(tensor, Sharded):
        return tensor.spec.sharding.owners
    if isinstance(tensor, Deferred):
        return _as_term(tensor).sharding.owners
    sharding = tensor.contents.sharding if isinstance(tensor, Lazy) else None
    return None if sharding is None else sharding.owners


def flatten(tensor: Wrapper) -> Flat:
    """Without its owners. The numbers are its shape and its strides."""
    if isinstance(tensor, Sharded):
        spec = tensor.spec
        form = Sharded, spec.sharding.dim, int(bool(spec.offset != 0))
        return Flat(form, (*spec.shape, *spec.strides), (tensor.local,))
    numbers = *tensor.shape, *tensor.stride()
    if isinstance(tensor, Gathered):
        return Flat((Gathered,), numbers, (tensor.value,))
    if isinstance(tensor, Deferred):
        return _flatten_deferred(_as_term(tensor), numbers)
    if not isinstance(tensor, Lazy):
        raise ValueError(
            "a DTensor of sharded tokens cannot pass the edge of a compiled graph; give the "
            "tensor-parallel plan use_local_output=True there"
        )
    contents, mask = tensor.contents, tensor.structure
    dim = None if contents.sharding is None else contents.sharding.dim
    kinds, data = ("", ()) if mask is None else (mask.spec, mask.data)
    tensors = tensor.example, contents.handle, *data
    return Flat((Lazy, dim, kinds, contents.has_blind_rows), numbers, tensors)


def unflatten(flat: Flat, owners: Owners | None) -> Tensor:
    (kind, *form), numbers, tensors = flat
    shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    if kind is Gathered:
        return tensors[0]
    sharding = None if owners is None else owners.at(form[0])
    if kind is Sharded:
        assert sharding is not None
        return wrap(tensors[0], spec_of(sharding, shape, strides, form[1]))
    if kind is Deferred:
        assert sharding is not None
        return _unflatten_deferred(form, tensors, sharding, shape, strides)
    example, handle, *data = tensors

    def build() -> Tensor:
        if sharding is None:
            return _build_op(handle, example, shape)
        return from_local(
            _build_op(handle, example, resized(shape, sharding.dim, sharding.owned)), sharding
        )

    structure = Mask(form[1], tuple(data)) if form[1] else None
    return Lazy(shape, example, Contents(build, structure, form[2], sharding))


def _as_term(tensor: Deferred) -> Deferred:
    """One that has been computed is its value alone."""
    return tensor if tensor.is_pending else Deferred.of(tensor.unwrapped(), tensor.origin)  # type: ignore[arg-type]


def _flatten_deferred(tensor: Deferred, numbers: tuple[int, ...]) -> Flat:
    (program, inputs), origin = tensor.program(), tensor.origin
    form = Deferred, tensor.sharding.dim, program.name, origin.is_head, origin.saves_memory
    return Flat(form, numbers, (tensor.example.detach(), *map(to_local, inputs)))


def _unflatten_deferred(
    form: Any, tensors: Sequence[Tensor], sharding: Sharding, shape: Any, strides: Any
) -> Deferred:
    (_, name, is_head, saves_memory), (example, *inputs) = form, tensors
    program = program_named(name)
    inputs[: program.rows] = [from_local(each, sharding) for each in inputs[: program.rows]]
    terms: list[Any] = list(map(Input, inputs))
    for each in terms[program.rows :]:
        each.keep_sample()
    for step in program.steps:
        terms.append(Node(with_operands(step, lambda each: terms[each.number]), program.widest))
    tracked = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    origin = Origin(program.width, is_head, saves_memory=saves_memory)
    outline = torch.empty_strided(shape, strides, device="meta")
    example = example.new_empty(example.shape).requires_grad_(tracked)
    tensor = Deferred(terms[-1], origin, example, outline)
    tensor.is_bypassed = tensor.is_pending
    return tensor


@torch.library.custom_op(
    "seqweave::build_lazy", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _build_op(handle: Tensor, example: Tensor, shape: Sequence[int]) -> Tensor:
    return to_local(target_of(handle).value).clone(memory_format=torch.contiguous_format)


_build_op.register_fake(lambda handle, example, shape: example.new_empty(shape))


def flatten_owners(owners: Owners) -> Flat:
    if "flat" not in vars(owners):
        parts: list[Flat] = []
        seen: dict[Any, int] = {}
        for index, each in enumerate(owners.parts):
            # A graph cannot compare two layouts, so it is told which are the same.
            key = (each.spec, *map(id, each.data)) if isinstance(each, Layout) else index
            first = seen.setdefault(key, index)
            parts.append(_flatten_part(each) if first == index else Flat((first,), (), ()))
        numbers = tuple(each for part in parts for each in part.numbers)
        tensors = tuple(each for part in parts for each in part.tensors)
        vars(owners)["flat"] = Flat(tuple(part.form for part in parts), numbers, tensors)
    return vars(owners)["flat"]


def unflatten_owners(flat: Flat, ranks: Ranks) -> Owners:
    numbers, tensors = iter(flat.numbers), iter(flat.tensors)
    parts: list[Part] = []
    for form in flat.form:
        is_repeat = type(form[0]) is int
        parts.append(
            parts[form[0]] if is_repeat else _unflatten_part(form, numbers, tensors, ranks)
        )
    return ranks.owners(*parts)


def _flatten_part(part: Part) -> Flat:
    if isinstance(part, Layout):
        # The sizes of most kinds follow from the length.
        is_uneven = part.spec.startswith(("sizes", "striped")) or {",", "*"} & set(part.spec)
        sizes = part.sizes if is_uneven else ()
        form = Layout, part.spec, len(sizes), len(part.data)
        return Flat(form, (part.length, *sizes), part.data)
    if not isinstance(part, tuple):
        return Flat((int,), (part,), ())
    if len(part) > _FEW_RUNS and all(isinstance(count, int) for _, count in part):
        return Flat((None, part), (), ())
    return Flat((tuple, *[rank for rank, _ in part]), tuple(count for _, count in part), ())


def _unflatten_part(
    form: Any, numbers: Iterator[int], tensors: Iterator[Tensor], ranks: Ranks
) -> Part:
    kind, *rest = form
    if kind is Layout:
        spec, given, count = rest
        length = next(numbers)
        sizes = tuple(islice(numbers, given)) or tuple(ranks.owners(length).counts)
        return Layout(length, sizes, spec, tuple(islice(tensors, count)))
    if kind is tuple:
        return tuple((rank, next(numbers)) for rank in rest)
    return next(numbers) if kind is int else rest[0]
