"""A user's own modules, with no plan."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave import scope
from tests.reference import contexts
from tests.sharded.parity import check, run

pytestmark = pytest.mark.ranks(3)
WIDTH, HEADS = 16, 2


def sdpa(query, key, value):
    heads_first = (each.transpose(1, 2) for each in (query, key, value))
    return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, mix=sdpa, after=None):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.mix, self.after = nn.Linear(WIDTH, WIDTH), mix, after or nn.Identity()

    def forward(self, x):
        heads = self.qkv(self.norm(x)).view(*x.shape[:2], 3, HEADS, -1).unbind(2)
        return self.after(x + self.out(self.mix(*heads).flatten(2)))


class Net(nn.Module):
    def __init__(self, block=Block, call=lambda block, x: block(x)):
        super().__init__()
        self.embed, self.head, self.call = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 4), call
        self.blocks = nn.ModuleList(block() for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def tokens(length=11, batch=2):
    return torch.randn(batch, length, 4)


def gathers(record):
    return [each.operation for each in record.transfers].count("unshard")


def after(function):
    return Net(lambda: Block(after=function))


def test_blocks_that_call_sdpa_match_under_every_strategy():
    for cp in contexts(3):
        with cp.record() as record:
            assert check(Net(), tokens(), cp=cp, share=None) == []
        assert gathers(record) == 2  # of the output, and of the first block's input's gradient
        assert any(each.operation == "forward" for each in record.transfers)


@pytest.mark.parametrize("rows, is_causal", [(0, False), (1, False), (11, False), (0, True)])
def test_attention_to_whole_keys_is_local_unless_the_rows_differ(rows, is_causal):
    def cross(query, *_):
        heads_first = query.transpose(1, 2)
        out = scaled_dot_product_attention(heads_first, text, text, mask, is_causal=is_causal)
        return out.transpose(1, 2)

    cp, text = sw.ContextParallel(), torch.randn(2, HEADS, 5, WIDTH // HEADS)
    mask = torch.randn(2, 1, rows, 5) if rows else None
    with cp.record() as record:
        assert check(Net(lambda: Block(cross)), tokens(), cp=cp, share=None) == []
    assert bool(record.kernel_calls) == (rows > 1 or is_causal)


def test_blocks_that_call_seqweave_match():
    assert check(Net(lambda: Block(sw.Attention(causal=True))), tokens()) == []
    cp = sw.ContextParallel()
    net, x = Net(lambda: Block(sw.attention)), tokens()
    expected = net(x)
    for block in net.blocks:
        block.mix = sw.Attention(cp=cp)
    sw.enable_parallelism(net, cp)
    assert_close(net(x), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_a_chosen_backend_runs_in_either_order_and_stays_in_the_model(order):
    net, cp, x = Net(), sw.ContextParallel(), tokens()
    expected = net(x)
    steps = partial(sw.set_attention_backend, net, "math"), partial(sw.enable_parallelism, net, cp)
    for step in steps[::order]:
        step()
    with cp.record() as record:
        assert_close(net(x), expected)
    assert {each.backend for each in record.kernel_calls} == {"math"}
    net.blocks[0](net.embed(x))
    assert scope.state.scope == scope.Scope()


def test_a_layout_of_the_models_own_is_refused():
    layout = sw.Layout.zigzag(11, 3)
    net = Net(lambda: Block(lambda *heads: sw.attention(*heads, layout=layout)))
    sw.enable_parallelism(net)
    with pytest.raises(ValueError, match="its own cp or layout"):
        net(tokens())


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_matches_in_training_and_on_its_fast_path(batch_first):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    x = torch.randn((2, 11, WIDTH) if batch_first else (11, 2, WIDTH))
    padding = torch.arange(11) >= torch.tensor([[11], [7]])
    assert check(copy.deepcopy(encoder), x, src_key_padding_mask=padding) == []
    with torch.no_grad():
        assert check(encoder.eval(), x, src_key_padding_mask=padding, share=None) == []


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (1, 3), (7, 2)])
def test_few_tokens_match(shape):
    assert check(Net(), torch.randn(*shape, 4), share=None) == []


def test_dropout_draws_one_devices_mask():
    assert check(after(nn.Dropout(0.5)), tokens()) == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_replay_does_not_depend_on_later_calls(reentrant):
    def twice(block, x):
        inner = lambda x: checkpoint(block, x, use_reentrant=reentrant)  # noqa: E731
        return checkpoint(inner, x, use_reentrant=reentrant)

    def with_another_call(net):
        return lambda x: (net(x), net(x[:, :5]))[0]

    assert check(Net(call=twice), tokens(), then=with_another_call) == []


def test_checkpoints_with_offloading_match():
    def offloaded(reentrant):
        def call(block, x):
            with saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
                return checkpoint(block, x, use_reentrant=reentrant)

        return Net(call=call)

    assert check(offloaded(False), tokens(12)) == []
    assert check(offloaded(True), tokens(12)) == []


def test_ddp_and_fsdp_give_one_devices_gradients():
    def sharded(net):
        for module in (*net.blocks, net):
            fully_shard(module)
        return net

    assert check(Net(), tokens(), then=nn.parallel.DistributedDataParallel, share=None) == []
    for call in (lambda block, x: block(x), partial(checkpoint, use_reentrant=False)):
        assert check(Net(call=call), tokens(), then=sharded, share=None) == []


class Smooth(nn.Module):
    def forward(self, x):
        return x.cumsum(1) / 4


def test_a_forced_gather_warns_once_and_is_recorded():
    cp = sw.ContextParallel()
    with cp.record() as record:
        (warning,) = check(after(Smooth()), tokens(), cp=cp, share=None)
    assert "cumsum in blocks.0.after (Smooth)" in warning
    assert gathers(record) == 4  # in each block, and of its input's gradient


@dataclasses.dataclass(slots=True)
class Result:
    states: dict
    last: torch.Tensor


class Reporting(Net):
    def forward(self, x):
        last = self.blocks[0](self.embed(x))
        return Result({"all": [last, (last * 2,)]}, last)


def test_the_caller_gets_ordinary_tensors_whatever_holds_them():
    net, x = Reporting(), tokens()
    expected = net(x).last
    sw.enable_parallelism(net)
    result = net(x)
    first, (second,) = result.states["all"]
    assert result.last is first and type(first) is type(second) is torch.Tensor
    assert_close((first, second), (expected, 2 * expected))


class InPlace(Block):
    def forward(self, x):
        x += super().forward(x)


def test_a_block_that_changes_its_input_in_place_changes_the_whole():
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            net = Net(InPlace, lambda block, x: (block(x), x)[1])
            (warning,) = check(net, tokens(), share=None)
        assert "in place" in warning


def write_through_view(x):
    x[:, 1].mul_(2)
    return x


def write_under_view(x):
    view = x[:, 0]
    x.mul_(2)
    return x + view[:, None]


def write_to_a_reshaped_copy(x):
    x.mT.reshape(2, -1)[:, 3].mul_(2)
    return x


def test_writes_reach_the_views_of_one_process():
    for function in (write_through_view, write_under_view, write_to_a_reshaped_copy):
        check(after(function), tokens(), share=None)
        with torch.inference_mode():
            check(after(function), tokens(), share=None)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


TORCHS_OWN = [flex_attention]


def flex(x):
    return TORCHS_OWN[0](*[x[:, None]] * 3)[:, 0]


@torch.no_grad()
def test_flex_attention_runs_on_shards_through_any_reference():
    assert check(after(flex), tokens(), share=None) == []


def test_no_place_to_shard_says_how_to_name_one():
    with pytest.raises(ValueError, match=r"no place to shard Block.*plan=\{"):
        sw.enable_parallelism(Block())
    net = Net(call=lambda block, x: x)
    sw.enable_parallelism(net)
    with pytest.raises(ValueError, match=r"no block was called.*plan=\{"):
        net(tokens())


def test_inputs_that_differ_between_ranks_are_refused():
    net = Net()
    sw.enable_parallelism(net)
    with pytest.raises(sw.RankMismatchError, match=r"\bx\b"):
        net(tokens() + dist.get_rank())


def test_a_copy_of_a_block_leaves_the_other_parts_alone():
    net, x, copied = Net(), torch.randn(2, 11, WIDTH), {}
    expected = net.blocks[0](x)
    sw.enable_parallelism(net)
    assert torch.allclose(copy.deepcopy(net.blocks[0], copied)(x), expected, atol=1e-5)
    assert id(net.head.weight) not in copied


def test_a_copy_stays_parallel_and_disabling_restores_the_model():
    net, x, cp = Net(), tokens(), sw.ContextParallel()
    expected = net(x)
    sw.enable_parallelism(net, cp)
    twin = copy.deepcopy(net)
    sw.disable_parallelism(net)
    with cp.record() as record:
        assert torch.equal(net(x), expected) and not record.transfers
        assert_close(run(twin, [x], {}), [expected])
    assert record.transfers
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in net.modules())
