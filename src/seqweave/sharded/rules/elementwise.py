"""Rules for operations that treat each token alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from seqweave.sharded.recipes import Recipe
from seqweave.sharded.rulebook import Function, decomposition, recipe
from seqweave.sharded.sharding import Sharding
from seqweave.sharded.tensor import Sharded, dry_run, view_of

_ARITHMETIC = """
    abs add addcdiv addcmul atan bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max
    clamp_min clip cos div erf exp exp2 expm1 floor floor_divide fmod leaky_relu lerp log log10
    log1p log2 logical_and logical_not logical_or masked_fill mul nan_to_num neg pow reciprocal relu
    remainder round rsqrt sigmoid sign sin sqrt square sub tanh true_divide trunc
"""


@recipe(_ARITHMETIC, "elu gelu hardswish hardtanh logsigmoid mish relu6 silu softplus")
@recipe("eq ge gt le lt ne isfinite isinf isnan maximum minimum complex polar")
@recipe("__eq__ __invert__ __and__ __or__ __xor__ __floordiv__ __pow__ __rdiv__ __rpow__ __rsub__")
def pointwise(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Operands broadcast, so each that has the tokens' dimension gives this rank's part of it."""
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    sharded = [each for each in operands if isinstance(each, Sharded)]
    if not sharded or (len(args) == 2 and isinstance(args[1], (str, type(None)))):
        return NotImplemented
    lead = next((each for each in sharded if each.sharding.length != 1), sharded[-1])
    back = lead.sharding.dim - lead.ndim  # counted from the end, as broadcasting does
    if not broadcasts(operands, lead.sharding, back):
        return NotImplemented
    sharding = lead.sharding.at(max(each.ndim for each in operands) + back)
    part = partial(broadcast_part, sharding=sharding, back=back)
    return Recipe(sharding, part, writes=bool(kwargs.get("inplace")))


@recipe("where")
def where(function: Function, first: Tensor, second: Any, *args: Any, **kwargs: Any) -> Any:
    """With one argument it gives positions."""
    return pointwise(function, first, second, *args, **kwargs)


@recipe(" ".join(f"{name}_" for name in _ARITHMETIC.split()), "copy_ fill_ zero_ __iand__ __ior__")
def in_place(function: Function, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, Sharded):
        return NotImplemented
    sharding, back = target.sharding, target.sharding.dim - target.ndim
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if not broadcasts(others, sharding, back):
        return NotImplemented
    return Recipe(sharding, partial(broadcast_part, sharding=sharding, back=back), writes=True)


def broadcasts(operands: Iterable[Tensor], sharding: Sharding, back: int) -> bool:
    """Whether each operand has all the tokens at `back`, or one entry for all."""
    return all(each.ndim < -back or each.shape[back] in (1, sharding.length) for each in operands)


def broadcast_part(operand: Tensor, sharding: Sharding, back: int) -> Sharding | None:
    spans = operand.ndim >= -back and operand.shape[back] == sharding.length
    return sharding.at(operand.ndim + back) if spans else None


@recipe("bfloat16 bool double float half int long cpu cuda to type resolve_conj")
@recipe("clone empty_like full_like ones_like zeros_like")
def convert(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if (
        not isinstance(tensor, Sharded)
        or others
        or (function is Tensor.type and not (args or kwargs))
    ):
        return NotImplemented
    return Recipe(tensor.sharding)


@decomposition("to type_as")
def convert_like(function: Function, tensor: Tensor, other: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(other, Tensor):
        return NotImplemented
    return tensor.to(other.device, other.dtype, *args, **kwargs)


@decomposition("type")
def name_of_type(function: Function, tensor: Sharded) -> Any:
    return tensor.local.type()


@recipe("data detach")
def alias(function: Function, tensor: Sharded) -> Any:
    return Recipe(tensor.sharding, view=dry_run(lambda whole: whole, tensor))


@decomposition("real imag conj view_as_real view_as_complex")
def complex_view(function: Function, tensor: Sharded) -> Any:
    """Their strides depend on the dtype, which is no part of a recipe's signature."""
    whole = dry_run(function, tensor)
    if tensor.sharding.dim >= whole.ndim:
        return NotImplemented
    if whole.ndim < tensor.ndim and tensor.sharding.owners.is_thin:  # torch checks unused strides
        steps = [
            step if size > 1 else 2
            for size, step in zip(tensor.local.shape, tensor.local.stride(), strict=True)
        ]
        local = tensor.local.as_strided(tensor.local.shape, (*steps[:-1], 1))
        return view_of(function(local), tensor.sharding, whole)
    local = function(tensor.local)
    return tensor if local is tensor.local else view_of(local, tensor.sharding, whole)


def on_last(features: int, tensor: Tensor, *others: Any) -> Any:
    """For an operation on so many last dimensions of its first operand."""
    if not isinstance(tensor, Sharded) or tensor.sharding.dim >= tensor.ndim - features:
        return NotImplemented
    return NotImplemented if Sharded in map(type, others) else Recipe(tensor.sharding)


@recipe("linear")
def linear(function: Function, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return (
        NotImplemented if bias is not None and bias.ndim > 1 else on_last(1, tensor, weight, bias)
    )


@recipe("layer_norm rms_norm")
def normalization(
    function: Function, tensor: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Any:
    return on_last(len(normalized_shape), tensor, *args, *kwargs.values())


@recipe("nn.functional.embedding")
def lookup(
    function: Function,
    indices: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """An embedding, unless its options make rows depend on which other tokens are there."""
    independent = max_norm is None and not scale_grad_by_freq
    return on_last(0, indices, weight) if independent else NotImplemented


def along(position: int, default: int | None = None, **options: Any) -> Function:
    """A rule for work along `dim`, which follows `position` other arguments, and may remove it.

    With `view=True` the result is a view.
    """

    def rule(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, Sharded) or Sharded in map(type, (*args, *kwargs.values())):
            return NotImplemented
        given = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("dims"))
        dims, old = dimensions(default if given is None else given, tensor.ndim), tensor.sharding
        if not dims or old.dim in dims:
            return NotImplemented
        ndim, fewer = tensor.ndim, old.at(old.dim - len([dim for dim in dims if dim < old.dim]))
        whole = None
        if options.get("view"):
            if any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
                return NotImplemented
            whole = dry_run(function, tensor, *args, **kwargs)
        writes = options.get("writes", False)
        return Recipe(lambda local: fewer if local.ndim < ndim else old, view=whole, writes=writes)

    return rule


def dimensions(given: Any, ndim: int) -> list[int]:
    """Empty unless `given` is one or more valid dimensions."""
    dims = []
    for dim in given if isinstance(given, (list, tuple)) else (given,):
        if type(dim) is not int or not -ndim <= dim < ndim:
            return []
        dims.append(dim % ndim)
    return dims


recipe("all amax amin any argmax argmin cumsum index_select log_softmax logsumexp")(along(0))
recipe("mean prod softmax std sum var")(along(0))
recipe("cumsum_")(along(0, writes=True))
recipe("select unbind")(along(0, default=0, view=True))
recipe("argsort glu sort")(along(0, default=-1))
recipe("norm repeat_interleave roll vector_norm")(along(1))
recipe("normalize")(along(1, default=1))
recipe("topk")(along(1, default=-1))
recipe("chunk split split_with_sizes tensor_split")(along(1, default=0, view=True))


@recipe("max min")
def max_or_min(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """They compare two tensors, or reduce along a dimension with indices."""
    compares = "other" in kwargs or (args and isinstance(args[0], Tensor))
    return (pointwise if compares else along(0))(function, tensor, *args, **kwargs)
