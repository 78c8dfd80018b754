import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import seqweave as sw
from tests.models.models import (
    PLAN,
    WIDTH,
    OwnAttention,
    SdpaAttention,
    Stack,
    assert_same_gradients,
    assert_twins,
    lengths_seen,
    tokens,
    twins,
)
from tests.reference import EXACT, configs

KINDS = pytest.mark.parametrize("kind", [SdpaAttention, OwnAttention])


@pytest.mark.ranks(3)
@KINDS
def test_a_plan_gives_the_one_device_result_from_a_share_of_the_tokens(kind):
    for config in configs(3):
        model, alone = twins(Stack(kind), config, plan=PLAN)
        seen = lengths_seen(model.blocks[1].mlp)
        assert_twins(model, alone, tokens(11), tokens(6))
        assert seen == [[4, 4, 3][torch.distributed.get_rank()]]


@pytest.mark.ranks(3)
@KINDS
@pytest.mark.parametrize("check", [True, False])
def test_masks_and_layouts(kind, check):
    cp, layout = sw.ContextParallel(check=check), sw.Layout.zigzag(11, 3)
    model, alone = twins(Stack(kind, causal=False), cp, plan=PLAN, layout=layout)
    assert_twins(model, alone, tokens(11), tokens(6), mask=torch.rand(2, 1, 11, 11) > 0.3)
    assert_twins(model, alone, tokens(11), mask=torch.rand(2, 1, 1, 11) > 0.3)
    with pytest.raises(ValueError, match="fits none of the split lengths"):
        model(tokens(12))


@pytest.mark.ranks(3)
@KINDS
def test_whole_keys_may_have_the_length_of_a_shard(kind):
    model, alone = twins(Stack(kind), plan=PLAN)
    for length, context in [(12, 4), (12, 8), (13, 4), (13, 5), (13, 13), (2, 1)]:
        assert_twins(model, alone, tokens(length), tokens(context))


@pytest.mark.ranks(3)
def test_whole_keys_of_a_shards_length_are_not_counted_for_each_rank():
    class Sinking(SdpaAttention):
        def attend(self, query, key, value, mask):
            return sw.attention(query, key, value, sinks=query.new_ones(query.size(2)))

    assert_twins(*twins(Stack(Sinking), plan=PLAN), tokens(12), tokens(4))


@pytest.mark.ranks(3)
def test_a_key_mask_may_be_split_with_its_tokens():
    plan = {"": {"x": sw.Split(1), "mask": sw.Split(-1)}, "norm": sw.Gather(1)}
    model, alone = twins(Stack(causal=False), plan=plan)
    assert_twins(model, alone, tokens(11), mask=torch.rand(2, 1, 1, 11) > 0.3)


class Joined(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.attention = SdpaAttention(causal).double()

    def forward(self, text, image):
        both = torch.cat([text, image], 1)
        return self.attention(both, both).split([text.size(1), image.size(1)], 1)


@pytest.mark.ranks(3)
def test_joined_sequences_are_right_or_refused():
    both = {"": {"text": sw.Split(1), "image": sw.Split(1), 0: sw.Gather(1), 1: sw.Gather(1)}}
    model, alone = twins(Joined(causal=False), plan=both)
    for lengths in [(5, 10), (7, 7), (7, 8)]:
        assert_twins(model, alone, *map(tokens, lengths))
    for causal, plan in [(True, both), (False, {"": {"image": sw.Split(1), 1: sw.Gather(1)}})]:
        model, _ = twins(Joined(causal), plan=plan)
        with pytest.raises(sw.RankMismatchError, match="key of attention in layer attention"):
            model(tokens(6), tokens(15))


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Stack(causal=False).blocks[0], Stack().blocks[0]

    def forward(self, source, target):
        return self.decoder(target, self.encoder(source))


@pytest.mark.ranks(3)
def test_whole_queries_attend_to_split_keys():
    model, alone = twins(EncoderDecoder(), plan={"encoder": {"x": sw.Split(1)}})
    for lengths in [(11, 6), (13, 4), (12, 4)]:
        assert_twins(model, alone, *map(tokens, lengths))


class Tables(nn.Module):
    def forward(self, x):
        position = torch.arange(x.size(1), dtype=x.dtype)[:, None]
        return {"cos": position.cos(), "sin": (position.sin(), None)}


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.first, self.stack = Tables(), nn.Identity(), Stack()

    def forward(self, x, gains):
        tables, x = self.tables(x), self.first(x)
        return self.stack((x * gains[0] + gains[1]) * tables["cos"] + tables["sin"][0])


@pytest.mark.ranks(3)
def test_entries_reach_into_results_and_lists():
    plan = {
        "tables": {"cos": sw.Split(0, output=True), "sin": sw.Split(0, output=True)},
        "fir*": sw.Split(1, output=True),
        "": {"gains": sw.Split(1, expected_dims=3)},
        "stack.head": {"input": sw.Gather(1)},
    }
    model, alone = twins(Positioned(), plan=plan)
    assert_twins(model, alone, tokens(7), [tokens(7), torch.randn(WIDTH)])


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"blocks.7": sw.Gather(1)}, "'blocks.7' matches no module"),
        ({"*.*.*.*.*": sw.Gather(1)}, "matches no module"),
        ({0: sw.Gather(1)}, "module paths"),
        ({"blocks.*": {"y": sw.Split(1)}}, r"names 'y'.*\['x', 'context', 'mask'\]"),
        ({"norm": sw.Split(1)}, "output=True"),
        ({"norm": 1}, "no Split or Gather"),
        ({}, "a plan maps"),
    ],
)
def test_a_wrong_plan_is_refused_and_leaves_no_trace(plan, message):
    model = Stack()
    with pytest.raises(ValueError, match=message):
        sw.enable_parallelism(model, plan=plan and {"blocks.0": {"x": sw.Split(1)}, **plan})
    assert_untouched(model)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"": {"x": sw.Split(3)}}, r"does not fit its value, \[2, 7, 16\]"),
        ({"": {"x": sw.Split(1)}, "head": sw.Gather(2)}, "got 5 tokens in dimension 2"),
        ({"": {"x": sw.Split(1)}, "head": {1: sw.Gather(1)}}, "names 1 at 'head'"),
    ],
)
def test_an_entry_that_does_not_fit_raises_in_forward(plan, message):
    model, _ = twins(Stack(), plan=plan)
    with pytest.raises(ValueError, match=message):
        model(tokens(7))
    assert sw.scope.state.scope == sw.scope.Scope() and not torch._C._len_torch_function_stack()


def assert_untouched(model):
    for module, fresh in zip(model.modules(), Stack().modules(), strict=True):
        assert not module._forward_hooks and not module._forward_pre_hooks
        assert vars(module).keys() == vars(fresh).keys()


@pytest.mark.ranks(3)
def test_enabling_is_undone_and_never_doubled():
    model, alone = twins(Stack().float(), plan=PLAN)
    model.double(), alone.double()
    assert model.state_dict().keys() == alone.state_dict().keys()
    for again in (model, nn.Sequential(model)):
        with pytest.raises(ValueError, match="parallel already"):
            sw.enable_parallelism(again, plan=PLAN)
    with pytest.raises(ValueError, match="outside a call of the model"):
        model.forward(tokens(7))

    duplicate = copy.deepcopy(model)
    assert_twins(duplicate, alone, tokens(7))
    sw.disable_parallelism(nn.Sequential(duplicate))
    assert_untouched(duplicate)
    seen = lengths_seen(model.norm)
    assert_twins(model, alone, tokens(6))
    sw.disable_parallelism(model)
    sw.disable_parallelism(model)
    assert_twins(model, alone, tokens(6))
    assert seen == [2, 6]


@pytest.mark.ranks(3)
def test_the_callers_tensor_is_not_sharded_in_place():
    model, alone = twins(Stack(), plan={"": {"x": sw.Split(1)}, "head": sw.Gather(1)})
    ours = tokens(7).requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    given = 2 * ours
    model(given).square().sum().backward()
    alone(2 * theirs).square().sum().backward()
    assert torch.equal(given, 2 * ours)
    assert_close(ours.grad, theirs.grad, **EXACT)


@pytest.mark.ranks(3)
@KINDS
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_its_own_call(kind, reentrant):
    model, alone = twins(Stack(kind, reentrant=reentrant), plan=PLAN)
    first, second = (tokens(11), tokens(6)), (tokens(17), tokens(4))
    for each in (model, alone):
        early, late = each(*first).square().sum(), each(*second).square().sum()
        with torch.no_grad():
            each(tokens(5))
        (early + late).backward()
    assert_same_gradients(model, alone)


@pytest.mark.ranks(3)
def test_inputs_that_differ_are_named():
    model, alone = twins(Stack(), plan=PLAN)
    x, context = tokens(7), tokens(5)
    with pytest.raises(sw.RankMismatchError, match="argument context"):
        model(x, context + torch.distributed.get_rank())
    assert_twins(model, alone, x, context)


@pytest.mark.ranks(3)
def test_a_rank_that_skips_a_block_is_told_the_layers():
    model, _ = twins(Stack(), plan={"": {"x": sw.Split(1)}, "norm": sw.Gather(1)})
    if torch.distributed.get_rank() == 1:
        model.blocks[0].forward = lambda x, *_, **__: x
    with pytest.raises(sw.RankMismatchError, match=r"blocks.0.own on ranks 0, 2; blocks.1.own on"):
        model(tokens(6))


class Unreachable(SdpaAttention):
    def attend(self, query, key, value, mask):
        with torch._C.DisableTorchFunction():  # as a kernel of some other package
            return super().attend(query, key, value, mask)


class UnreachableAttention(Unreachable):
    pass


class Manual(SdpaAttention):
    def attend(self, query, key, value, mask):
        weights = torch.einsum("bihd,bjhd->bhij", query, key).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, value)


@pytest.mark.ranks(3)
def test_attention_that_stays_local_raises():
    for kind, message in [
        (UnreachableAttention, r"layer blocks.1.own \(UnreachableAttention\) ran without"),
        (Manual, "softmax over attention scores in layer blocks.1.own ran without"),
    ]:
        model = Stack()
        model.blocks[1].own = kind(True).double()
        sw.enable_parallelism(model, plan=PLAN)
        with pytest.raises(ValueError, match=message):
            model(tokens(7))
    for keywords in ({"plan": PLAN}, {"sharded_inputs": True}):
        model, _ = twins(Stack(Unreachable), **keywords)
        with pytest.raises(ValueError, match="all of Stack ran without"):
            model(tokens(7))


@pytest.mark.ranks(3)
def test_the_scope_ends_with_the_forward():
    model, _ = twins(Stack(), plan=PLAN)
    x = torch.randn(1, 2, 4, 8) + torch.distributed.get_rank()
    before = scaled_dot_product_attention(x, x, x)
    model(tokens(12))
    assert torch.equal(scaled_dot_product_attention(x, x, x), before)
