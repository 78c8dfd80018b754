"""The head and the loss in tiles, and logits that are computed at their first use."""

import copy

import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import seqweave as sw
from seqweave.models.costs import StepCost, peak_memory
from tests import usage
from tests.models.transformers.models import CLOSE, assert_same_gradients, tiny, tokens, whole
from tests.zoo.gpt import GPT

pytestmark = pytest.mark.ranks(3)
LENGTH, VOCABULARY = 600, 2000
LOGITS = LENGTH // 3 * VOCABULARY * 4  # bytes, on one rank


def step(model, **inputs):
    cost = StepCost()
    with peak_memory(cost, torch.device("cpu")):
        torch.manual_seed(1)
        (output := model.train()(**inputs, use_cache=False)).loss.backward()
    return output, cost.memory


def assert_tiled(alone, then=lambda model: model, most=1.5 * LOGITS, warm=False, **inputs):
    """Without tiles, a rank holds its logits three times over."""
    sw.enable_parallelism(model := copy.deepcopy(alone))
    ids, run = tokens(LENGTH, 1), then(model)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids < 9, -100), **inputs}
    if warm:
        step(run, **inputs), model.zero_grad()
    (got, memory), (expected, _) = step(run, **inputs), step(alone, **inputs)
    assert_close(got.loss, expected.loss, **CLOSE)
    assert_same_gradients(model, alone, whole)
    assert memory < most
    assert_close(got.logits.cpu().numpy(force=True), expected.logits.detach().numpy(), **CLOSE)


def model_of(kind="llama", **settings):
    return tiny(kind, vocab_size=VOCABULARY, num_hidden_layers=1, **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma3_text", {"final_logit_softcapping": 2.0, "layer_types": ["full_attention"]}),
        ("cohere", {}),
        ("granite", {"logits_scaling": 3.0}),
        ("phi", {}),
    ],
)
def test_the_logits_never_exist_at_once(kind, settings):
    assert_tiled(model_of(kind, **settings))


def test_shift_labels_and_a_count_of_items():
    assert_tiled(model_of(), shift_labels=tokens(LENGTH, 1), num_items_in_batch=torch.tensor(777))


def test_lora_on_the_head():
    config = peft.LoraConfig(target_modules=["lm_head"], lora_dropout=0.3, init_lora_weights=False)
    assert_tiled(peft.get_peft_model(model_of(), config))


def test_autocast():
    alone, ids = model_of().train(), tokens(90, 1)
    sw.enable_parallelism(model := copy.deepcopy(alone))
    with torch.autocast("cpu"):
        got, expected = (each(ids, labels=ids) for each in (model, alone))
    (got.loss + expected.loss).backward()
    assert got.logits.dtype == torch.bfloat16 and got.logits.is_pending
    assert_close(got.loss, expected.loss, atol=0.02, rtol=0)
    assert_same_gradients(model, alone, close={"atol": 0.02, "rtol": 0.05})


@pytest.mark.parametrize("head_apart", [False, True])
def test_fsdp(head_apart):
    def shard(model):
        for each in (*model.model.layers, *[model.lm_head] * head_apart, model):
            fully_shard(each)
        return model

    assert_tiled(model_of(), shard, most=2.2 * LOGITS)  # with its buffers


def test_ddp_that_looks_for_unused_parameters():
    assert_tiled(
        model_of(), lambda each: DistributedDataParallel(each, find_unused_parameters=True)
    )


@pytest.mark.parametrize("broken", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled(broken):
    def compiled(model):
        if broken:
            loss = model.loss_function
            model.loss_function = lambda **given: torch._dynamo.graph_break() or loss(**given)
        return torch.compile(model, backend="aot_eager", fullgraph=not broken)

    alone = model_of()
    assert_tiled(alone, compiled, most=3 * LOGITS, warm=True)  # with a dense mask


def test_a_head_with_a_hook_is_right_without_tiles():
    alone = model_of()
    alone.lm_head.register_forward_hook(lambda _, __, logits: logits.roll(1, -1))
    assert_tiled(alone, most=6 * LOGITS)


def test_logits_may_join_the_loss_be_changed_in_place_and_have_views():
    alone, ids, found = model_of().train(), tokens(23, 1), []
    sw.enable_parallelism(model := copy.deepcopy(alone))
    for each in (model, alone):
        output = each(ids, labels=ids)
        view, later = output.logits[:, 1:].view(-1, VOCABULARY), output.logits * 2
        copied = output.logits[:, ::2].contiguous()
        output.logits.mul_(3)
        tokenwise = functional.cross_entropy(later[0], ids[0], reduction="none")
        found.append(output.loss + view.square().mean() + copied.mean() + tokenwise[3:].mean())
        found[-1].backward()
    assert_close(*found, **CLOSE)
    assert_same_gradients(model, alone)


@pytest.mark.parametrize("fused", [False, True])
def test_logits_say_so_if_the_head_has_changed(fused):
    sw.enable_parallelism(model := model_of().train())
    ids, optimizer = tokens(23, 1), torch.optim.Adam(model.parameters(), fused=fused)
    (output := model(ids, labels=ids)).loss.backward()
    optimizer.step()
    with pytest.raises(ValueError, match="weights that a tensor is computed from have changed"):
        output.logits.argmax(-1)


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="from torch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_linear_cross_entropy_runs_on_shards(reduction):
    alone, ids, weights = GPT(), tokens(100), torch.rand(50)
    alone.head, head = None, torch.nn.Linear(32, 50)
    sw.enable_parallelism(
        model := copy.deepcopy(alone), cp := sw.ContextParallel(), sharded_outputs=True
    )
    options = {
        "linear_bias": head.bias,
        "weight": weights,
        "label_smoothing": 0.1,
        "ignore_index": 7,
    }

    def loss(each):
        rows, targets = each(ids).flatten(0, 1), ids.flatten()
        return functional.linear_cross_entropy(
            rows, head.weight, targets, reduction=reduction, **options
        )

    found = [
        torch.autograd.grad(loss(each).square().sum(), [*head.parameters(), each.embed.weight])
        for each in (model, alone)
    ]
    assert_close(*found, atol=1e-2, rtol=1e-3)
    flops = [usage.flops(cp, lambda each=each: loss(each)) for each in (model, alone)]
    assert flops[0] < 1.1 * flops[1] / 3


def twins(kind="llama", **settings):
    sw.enable_parallelism(model := copy.deepcopy(alone := model_of(kind, **settings).train()))
    return model, alone


def test_a_batch_with_no_label_leaves_no_nan_in_the_gradients():
    models, ids = twins(), tokens(23, 1)
    for each in models:
        each(ids, labels=torch.full_like(ids, -100)).loss.backward()
    assert_same_gradients(*models)


def test_the_logits_own_gradient_is_refused():
    output = twins()[0](ids := tokens(23, 1), labels=ids)
    with pytest.raises(ValueError, match="used in tiles"):
        output.logits.register_hook(lambda gradient: gradient / 2)


def test_late_logits_mind_only_their_own_weights():
    (model, alone), ids = twins(), tokens(23, 1)
    outputs = [model(ids, labels=ids) for _ in range(2)]
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()
    model.requires_grad_(False)
    assert outputs[0].logits.clone().requires_grad
    assert_close(outputs[0].logits.sum(), alone(ids).logits.sum(), atol=1e-3, rtol=1e-4)
    model.lm_head.weight.data += 1
    with pytest.raises(ValueError, match="have changed"):
        outputs[1].logits[:, 1:].sum()


def test_a_head_that_is_new_or_has_a_bias_for_all_tokens_is_tiled():
    (model, _), ids = twins(), tokens(23, 1)
    model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    model.lm_head = torch.nn.Linear(32, VOCABULARY + 8)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 50}
    bart = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))
    sw.enable_parallelism(bart)
    assert all(each.train()(ids, labels=ids).logits.is_pending for each in (model, bart))


def test_float16_waits_for_the_scale_of_the_loss():
    models, ids = twins(), tokens(300, 1)
    for each in models:
        each.model.norm.weight.data *= 9000
        each.lm_head.weight.data /= 9000
        with torch.autocast("cpu", torch.float16):
            (each(ids * 0 + 1, labels=ids * 0 + 2).loss / 2**8).backward()
    assert_close(*[each.lm_head.weight.grad for each in models], atol=0.05, rtol=0.02)
