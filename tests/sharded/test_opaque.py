"""Code that seqweave cannot see into."""

import collections
import copy
import ctypes
import inspect
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from tests.models.models import twins
from tests.sharded.parity import check
from tests.sharded.test_route import WIDTH, Block, Doubled, Net, after, tokens

pytestmark = pytest.mark.ranks(3)
LENGTH = 29


def fused(forward, backward=None):
    """A `Function` that, like a kernel, takes only ordinary tensors. It notes their lengths."""

    class Kernel(torch.autograd.Function):
        lengths = set()  # noqa: RUF012

        @staticmethod
        def forward(ctx, *args):
            assert all(type(each) in (torch.Tensor, nn.Parameter, int) for each in args)
            Kernel.lengths.add(args[0].size(1))
            ctx.args = [each.detach() if torch.is_tensor(each) else each for each in args]
            return forward(*args)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                wanted = zip(ctx.args, ctx.needs_input_grad, strict=True)
                leaves = [each.requires_grad_() for each, needed in wanted if needed]
                grads = iter(torch.autograd.grad(forward(*ctx.args), leaves, grad))
            finish = backward or (lambda grad: grad)
            return tuple(finish(next(grads)) if each else None for each in ctx.needs_input_grad)

    return Kernel


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.weight, self.call = nn.Parameter(torch.zeros(WIDTH)), call

    def forward(self, x):
        return self.call(x, self.weight)


def table(x):
    return torch.arange(x.size(1)).cos()[None, :, None]


# The kernel's function, and how the model calls it.
TOKEN_WISE = {
    "norm": (lambda x, w: F.rms_norm(x, (WIDTH,), 1 + w), lambda f, x, w: f(x, w)),
    "table": (lambda x, cos: x * cos, lambda f, x, w: f(x, table(x))),
}
MIXING = {
    "shift": lambda x, w: x.roll(1, 1),
    "shift by a weight that is still zero": lambda x, w: x + w * x.roll(1, 1),
    "largest value": lambda x, w: x / x.abs().max(),
    "length": lambda x, w: x / x.size(1),
    "tokens 16 apart": lambda x, w: x + x.roll(16, 1),
    "position": lambda x, w: x * table(x),
    "outliers": lambda x, w: x * (1 + (x.abs() > 40).any(1, keepdim=True)),
    "late position": lambda x, w: x * (1 + (torch.arange(x.size(1)) > 7))[:, None],
}


def net_of(call):
    return Net(lambda: Block(after=Calling(call)))


def sharded_lengths(kernel, call):
    net = net_of(call)
    sw.enable_parallelism(net)
    kernel.lengths.clear()
    net(tokens(LENGTH))
    return kernel.lengths


@pytest.mark.parametrize("name", TOKEN_WISE)
def test_a_declared_function_never_sees_the_whole_sequence(name):
    function, call = TOKEN_WISE[name]
    kernel = sw.token_wise(fused(function))
    apply = kernel.apply
    assert check(net_of(lambda *a: call(apply, *a)), tokens(LENGTH), share=None) == []
    assert max(sharded_lengths(kernel, lambda *a: call(apply, *a))) <= 10


def test_any_other_function_gets_all_the_tokens():
    for name, function in MIXING.items():
        kernel = fused(lambda x, w, function=function: function(x, w) + w)
        (warning,) = check(net_of(kernel.apply), tokens(LENGTH), share=None)
        assert "Kernel in blocks.0.after" in warning, name
        assert "write seqweave.token_wise(Kernel)" in warning


@pytest.mark.parametrize("change", ["clip", "normalise"])
def test_a_backward_that_is_not_linear_gets_the_true_gradient(change):
    changes = {"clip": lambda g: g.clamp(-0.1, 0.1), "normalise": lambda g: g / g.norm()}
    kernel = fused(lambda x: x * 2, changes[change])
    assert len(check(after(kernel.apply), tokens(LENGTH), share=None)) == 1


def test_a_function_that_is_told_the_length_or_draws_is_never_handed_a_shard():
    kernel = fused(lambda x, length: x.view(2, length, WIDTH) * 2)
    with pytest.warns(UserWarning, match="gathers"):
        assert sharded_lengths(kernel, lambda x, w: kernel.apply(x, x.size(1))) == {LENGTH}
    noisy = fused(lambda x: x + 1e-9 * torch.randn(x.shape))
    with torch.no_grad():
        assert len(check(after(noisy.apply), tokens(LENGTH), share=None)) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_declared_function_in_a_checkpoint(reentrant):
    kernel = sw.token_wise(fused(TOKEN_WISE["norm"][0]))
    net = net_of(kernel.apply)
    net.call = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
    assert check(net, tokens(LENGTH), share=None) == []


class Raw(nn.Module):
    """Reads and writes by address and size, as a Triton kernel does."""

    def __init__(self, backwards):
        super().__init__()
        self.backwards = backwards

    def forward(self, x):
        out, rows, size = torch.empty_like(x), x.numel() // WIDTH, 4 * WIDTH
        for row in range(rows):
            source = rows - 1 - row if self.backwards else row
            ctypes.memmove(out.data_ptr() + row * size, x.data_ptr() + source * size, size)
        return out


@pytest.mark.parametrize("backwards", [False, True])
def test_a_module_that_launches_a_kernel_itself(backwards):
    with torch.no_grad():
        (warning,) = check(after(Raw(backwards)), tokens(LENGTH), share=None)
        assert "write seqweave.token_wise(Raw)" in warning
        assert check(after(sw.token_wise(Raw(False))), tokens(LENGTH), share=None) == []


def test_what_comes_before_a_kernel_runs_once():
    class Normed(Raw):
        def forward(self, x):
            return super().forward(self.norm(x.mul_(2).mT).mT.contiguous())

    (module := Normed(backwards=False)).norm = nn.BatchNorm1d(WIDTH)
    net, alone = twins(after(module))
    with torch.no_grad(), pytest.warns(UserWarning, match="gathers"):
        torch.testing.assert_close(net(x := tokens(LENGTH)), alone(x))
    torch.testing.assert_close(net.state_dict(), alone.state_dict())


def centred(x):
    return x - x.mean(1, keepdim=True)


def test_torchscript_and_transforms_get_all_the_tokens():
    def total(x):
        return centred(x).sin().sum()

    scripts = []
    if hasattr(torch.jit, "script"):
        scripts = [torch.jit.script(centred), torch.jit.trace(nn.Softmax(1), tokens())]
    for function in (
        *[lambda x, script=script: script(x) for script in scripts],
        torch.vmap(lambda row: row.roll(1, 0)),
        torch.func.grad(total),
        lambda x: torch.func.vjp(centred, x)[0],
        lambda x: torch.func.jvp(centred, (x,), (x,))[1],
    ):
        assert len(check(after(function), tokens(LENGTH), share=None)) == 1
    sw.enable_parallelism(net := after(lambda x: torch.vmap(lambda n: n * x)(torch.ones(2))[0]))
    with pytest.raises(ValueError, match="under vmap"):
        net(tokens(LENGTH))


class CountingExperts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.register_buffer("load", torch.zeros(()))
        self.total, self.log, self.count = torch.zeros(()), [], count

    def forward(self, x):
        self.count(self, x.detach().square().mean())
        return x


def test_a_module_that_keeps_statistics_keeps_one_processs():
    from accelerate.hooks import ModelHook, add_hook_to_module

    for count in (
        lambda experts, value: experts.load.add_(value),
        lambda experts, value: experts.total.add_(value),
        lambda experts, value: experts.log.append(value),
        lambda experts, value: vars(experts).setdefault("first", value),
    ):
        net, x = after(CountingExperts(count)), tokens(LENGTH)
        single = copy.deepcopy(net)
        add_hook_to_module(net.blocks[0].after, ModelHook())  # as offloading does
        sw.enable_parallelism(net)
        net(x), single(x)
        kept = [each.blocks[0].after for each in (net, single)]
        torch.testing.assert_close(*[(e.load, e.total, e.log, vars(e).get("first")) for e in kept])


class CappedExperts(nn.Linear):
    """Drops the tokens past its capacity, so each one's result depends on the others."""

    def forward(self, x):
        chosen = (x[..., 0] > 0).flatten()
        kept = chosen & (chosen.cumsum(0) <= 12)
        return x + super().forward(x) * kept.view(*x.shape[:2], 1)


def test_a_class_is_not_trusted_for_its_name():
    check(after(CappedExperts(WIDTH, WIDTH)), tokens(LENGTH), share=None)


def test_a_function_is_not_trusted_for_its_first_batch():
    kernel = fused(lambda x: x.roll(1, 1) if x.abs().max() > 50 else x * 2)
    net, alone = twins(after(kernel.apply))
    with pytest.warns(UserWarning, match="gathers"):
        for x in (tokens(LENGTH), 1000 * tokens(LENGTH)):
            torch.testing.assert_close(net(x), alone(x), atol=1e-2, rtol=1e-4)


class Recomputed(torch.autograd.Function):
    """Its backward calls `backward`, as tiled layers and offloading checkpoints do."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            torch.autograd.backward(ctx.function(ctx.x.requires_grad_()), grad)
        return None, ctx.x.grad


class Tiled(nn.Linear):
    def forward(self, x):
        return Recomputed.apply(super().forward, x)


def test_a_function_that_adds_to_the_weights_gradients_itself():
    assert len(check(after(Tiled(WIDTH, WIDTH)), tokens(LENGTH), share=None)) == 1
    with pytest.raises(ValueError, match="drop its token_wise declaration"):
        check(after(sw.token_wise(Tiled(WIDTH, WIDTH))), tokens(LENGTH), share=None)


@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_checkpoint_of_the_users_own():
    check(Net(call=Recomputed.apply), tokens(LENGTH), share=None)


class Experts(nn.Module):
    def forward(self, x):
        return x, int((x > 0).sum())


def test_a_number_among_the_results_is_the_wholes():
    net = Net(lambda: Block(after=Experts()), lambda block, x: torch.div(*block(x)))
    check(net, tokens(LENGTH), share=None)


def test_a_mapping_among_the_arguments_is_left_as_it_was():
    def call(kind, x):
        given = kind(x=x)
        return sw.token_wise(lambda given: given["x"] * 2)(given) + given["x"]

    for kind in (collections.OrderedDict, collections.UserDict):
        assert check(after(partial(call, kind)), tokens(LENGTH), share=None) == []


def test_a_custom_op_gathers_until_it_is_declared():
    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_autograd(lambda ctx, grad: grad * 2)
    (warning,) = check(after(lambda x: doubled(x)), tokens(LENGTH), share=None)
    assert "write seqweave.token_wise(torch.ops.tests.doubled)" in warning
    sw.token_wise(torch.ops.tests.doubled)
    assert check(after(lambda x: doubled(x)), tokens(LENGTH), share=None) == []


KEPT = [Doubled.apply]


@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_hidden_reference_to_apply_from_before_enabling_is_right_or_refused():
    is_built_in = inspect.isbuiltin(KEPT[0])
    with pytest.raises(ValueError, match="did not see") if is_built_in else nullcontext():
        check(after(lambda x: KEPT[0](x)), tokens(LENGTH), share=None)


def test_declared_code_gets_plain_shards():
    def doubled(x, w):
        seen.append((type(x), x.size(1)))
        return x * 2 + w

    class Own(Calling):
        pass

    kernel, rank = fused(doubled), torch.distributed.get_rank()
    for module in (
        Calling(sw.token_wise(doubled)),
        Calling(sw.token_wise(kernel).apply),
        sw.token_wise(Calling(doubled)),
        sw.token_wise(Own)(doubled),
    ):
        seen, net, x = [], after(module), tokens(LENGTH)
        expected = net(x)
        sw.enable_parallelism(net)
        torch.testing.assert_close(net(x), expected)
        assert seen[2:] == [(torch.Tensor, [10, 10, 9][rank])] * 2
    net = after(sw.token_wise(lambda x: x.sum()))
    sw.enable_parallelism(net)
    with pytest.raises(ValueError, match="declared token_wise"):
        net(x)
    with pytest.raises(ValueError, match="takes a module"):
        sw.token_wise(3)


@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_declaration_that_does_not_hold_is_gathered_or_refused():
    def block():
        return Block(after=sw.token_wise(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3))))

    check(Net(block), tokens(LENGTH), share=None)
    swapped = sw.token_wise(lambda x: x.transpose(0, 1) * 2)  # with as many tokens as samples
    check(after(lambda x: swapped(x).transpose(0, 1)), tokens(6), share=None)
    with pytest.raises(ValueError, match="draws random numbers"):
        check(after(sw.token_wise(lambda x: F.dropout(x, 0.3))), tokens(LENGTH), share=None)

    torch.manual_seed(0)

    class Declared(Recomputed):
        pass

    class Inner(nn.Linear):
        def forward(self, x):
            return sw.token_wise(Declared).apply(super().forward, x)

    with pytest.raises(ValueError, match="drop its token_wise declaration"):
        check(after(Inner(WIDTH, WIDTH)), tokens(LENGTH), share=None)
