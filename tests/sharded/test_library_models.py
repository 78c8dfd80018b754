"""Models from diffusers and transformers that have no plan, or none for the call."""

import diffusers
import pytest
import torch
import transformers
from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import seqweave as sw
from tests.sharded.parity import check, run
from tests.sweep import diffusion as sweep
from tests.zoo import small_models
from tests.zoo.small_models import BATCH, TOKENS, WIDTH, build

on_three_ranks = pytest.mark.ranks(3)


def test_the_sweep_can_build_every_class():
    assert set(small_models.classes()) == set(small_models.MODELS)


@on_three_ranks
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("WanVACETransformer3DModel", "matches"),  # two stacks, and rotation in place
        ("HunyuanVideoTransformer3DModel", "matches"),  # a text refiner, and a joint mask
        ("ErnieImageTransformer2DModel", "matches"),  # sequence first
        ("LatteTransformer3DModel", "matches"),  # space and time in turn
        ("NucleusMoEImageTransformer2DModel", "matches"),  # experts choose tokens
        ("SanaTransformer2DModel", "matches"),  # linear attention, convolutions
    ],
)
def test_a_handful_of_the_sweep(name, verdict):
    assert sweep.compare(name, sw.ContextParallel()).verdict == verdict


@on_three_ranks
def test_the_sweep_notices_attention_that_stays_local():
    from seqweave.sharded.recipes import Recipe
    from seqweave.sharded.rulebook import RULES, Kind, Rule

    def on_own_shards(function, query, *args, **kwargs):
        return Recipe(query.sharding)

    with pytest.MonkeyPatch.context() as patch:
        sdpa = torch.nn.functional.scaled_dot_product_attention
        patch.setitem(RULES, sdpa, [Rule(on_own_shards, Kind.RECIPE, 0)])
        assert sweep.compare("DiTTransformer2DModel", sw.ContextParallel()).verdict == "WRONG"


@on_three_ranks
@pytest.mark.parametrize("checkpointing", [False, True])
def test_flux_with_controlnet_residuals(checkpointing):
    model, inputs = build("FluxTransformer2DModel")
    model._cp_plan = None
    if checkpointing:
        model.enable_gradient_checkpointing()
    for name in ("controlnet_block_samples", "controlnet_single_block_samples"):
        inputs[name] = [torch.randn(BATCH, TOKENS, WIDTH)]
    assert check(model, **inputs) == []


@on_three_ranks
def test_flux_with_an_ip_adapter():
    model, inputs = build("FluxTransformer2DModel")
    model._cp_plan = None
    for block in model.transformer_blocks:
        block.attn.set_processor(FluxIPAdapterAttnProcessor(WIDTH, 8, num_tokens=[2]))
    model.encoder_hid_proj = MultiIPAdapterImageProjection([ImageProjection(6, 8, 2)])
    inputs["joint_attention_kwargs"] = {"ip_adapter_image_embeds": [torch.randn(BATCH, 1, 6)]}
    assert check(model, **inputs) == []


@on_three_ranks
def test_a_call_that_the_plan_does_not_cover_is_taken_over():
    def then_a_planned_call(model):
        return lambda **uncovered: (model(**uncovered), model(**inputs))[0]

    model, inputs = build("LTX2VideoTransformer3DModel")
    model.enable_gradient_checkpointing()
    mask = torch.ones(BATCH, TOKENS, TOKENS).tril()
    assert check(model, then=then_a_planned_call, video_self_attention_mask=mask, **inputs) == []


@on_three_ranks
def test_a_cache_of_reference_tokens_is_taken_over():
    model, inputs = build("Flux2Transformer2DModel")
    rest = {name: inputs[name][..., 8:, :] for name in ("hidden_states", "img_ids")}

    @torch.no_grad()
    def two_steps():
        first = model(**inputs, kv_cache_mode="extract", num_ref_tokens=8)
        cached = {"kv_cache": first.kv_cache, "kv_cache_mode": "cached"}
        return first.sample, model(**inputs | rest | cached).sample

    expected, cp = two_steps(), sw.ContextParallel()
    sw.enable_parallelism(model, cp)
    with cp.record() as record:
        assert_close(two_steps(), expected)
    assert record.kernel_calls


@on_three_ranks
def test_a_backend_that_the_host_chose_is_honoured_or_refused():
    model, inputs = build("AnyFlowTransformer3DModel")
    cp = sw.ContextParallel()
    sw.enable_parallelism(model, cp)
    with cp.record() as record, diffusers.attention_backend("_native_math"):
        model(**inputs)
    assert {each.backend for each in record.kernel_calls} == {"math"}
    sw.set_attention_backend(model, "flash")
    with pytest.raises(ValueError, match="'flash' cannot run"):
        model(**inputs)


@on_three_ranks
def test_lora_checkpointing_autocast_and_fsdp_together():
    def sharded(model):
        for module in (*model.transformer_blocks, model):
            fully_shard(module)
        return model

    model, inputs = build("SD3Transformer2DModel")
    targets = ["to_q", "to_v", "to_out.0"]
    model.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model.enable_gradient_checkpointing()
    assert check(model, then=sharded, share=None, **inputs) == []


@on_three_ranks
def test_autocast():
    name = "SD3Transformer2DModel"
    model, inputs = build(name)
    exact = sweep.step(*build(name))
    sw.enable_parallelism(model)
    with torch.autocast("cpu", torch.bfloat16):
        single, ours = sweep.step(*build(name)), sweep.step(model, inputs)
    assert ours[0][0].dtype == single[0][0].dtype == torch.bfloat16
    for each in ours[1]:
        torch.distributed.all_reduce(each.div_(3))
    for part in (0, 1):  # the outputs, and the gradients
        errors = [sweep.largest_error(each[part], exact[part]) for each in (ours, single)]
        assert errors[0] < 2 * errors[1]


@pytest.mark.slow
@on_three_ranks
def test_a_compiled_diffusers_model():
    torch.compiler.reset()
    model, inputs = build("DiTTransformer2DModel", num_layers=1)
    then = torch.compile(model, backend="aot_eager")
    assert check(model, then=lambda _: then, share=None, **inputs) == []


def lfm2():
    config = transformers.Lfm2Config(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        layer_types=["conv", "full_attention", "conv"],
        block_multiple_of=8,
        initializer_range=0.3,
    )
    ids = torch.randint(3, 32, (2, 13))
    mask = (torch.arange(13) >= torch.tensor([[0], [4]])).long()
    return transformers.Lfm2ForCausalLM(config), {"input_ids": ids, "attention_mask": mask}


@on_three_ranks
def test_a_language_model_with_convolutions_trains():
    model, inputs = lfm2()
    assert check(model, labels=inputs["input_ids"], use_cache=False, **inputs) == []


@on_three_ranks
@pytest.mark.filterwarnings("ignore:seqweave gathers")
def test_a_language_model_with_convolutions_generates():
    model, inputs = lfm2()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.eval().generate(**inputs, **options)
    sw.enable_parallelism(model)
    got = model.generate(**inputs, **options)
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(got.logits, expected.logits, atol=1e-4, rtol=1e-4)


def compare_pretrained(model, inputs):
    cp = sw.ContextParallel()
    with torch.no_grad():
        expected = run(model, (), inputs)
        sw.enable_parallelism(model, cp)
        with cp.record() as record:
            got = run(model, (), inputs)
    assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert len(record.kernel_calls) >= model.config.num_hidden_layers
    assert sum(each.operation == "unshard" for each in record.transfers) <= len(got) + 1
    return got


@on_three_ranks
def test_pretrained_vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    compare_pretrained(model, {"pixel_values": torch.randn(1, 3, 224, 224)})


@on_three_ranks
def test_pretrained_bert():
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is [MASK].", "A longer line, so that the first one is padded."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    (logits,) = compare_pretrained(transformers.BertForMaskedLM.from_pretrained(name), dict(inputs))
    assert tokenizer.decode(logits[0, 6].argmax()) == "paris"


@on_three_ranks
def test_an_encoder_trains_and_reports_its_hidden_states():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, intermediate_size=32, **sizes)
    model = transformers.BertModel(config).eval()
    mask = torch.arange(13) < torch.tensor([[13], [9]])
    assert check(model, torch.randint(32, (2, 13)), mask, output_hidden_states=True) == []
