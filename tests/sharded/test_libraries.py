"""Users' libraries in a model. `make test-slow` installs them, and has Triton interpret kernels."""

import copy
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import seqweave as sw
from tests.models.models import assert_same_gradients, twins
from tests.models.transformers.models import tiny, tokens
from tests.sharded.test_route import Net
from tests.usage import no_gathers
from tests.zoo import denoisers

pytestmark = [pytest.mark.slow, pytest.mark.ranks(3)]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("build", [denoisers.wan, denoisers.qwen_image])
@torch.no_grad()
def test_cache_dit_skips_the_steps_that_one_process_skips(build, early):
    import cache_dit

    original, call = build(num_layers=3)
    name, pattern = (
        ("blocks", "Pattern_2") if build is denoisers.wan else ("transformer_blocks", "Pattern_1")
    )
    call.pop("controlnet_block_samples", None)  # cache-dit runs the blocks as one
    steps = [{**call, "timestep": call["timestep"] + each} for each in (0, 1e-4, 2e-4, 3, 3.0001)]
    steps[2]["hidden_states"] = call["hidden_states"].clone()
    steps[2]["hidden_states"].flatten(1)[:, :2] += 3  # in the first rank's tokens alone

    def run(threshold, parallel):
        model, ran, outputs = copy.deepcopy(original).eval(), [], []
        blocks = getattr(model, name)
        blocks[-1].register_forward_hook(lambda *_: ran.append(len(outputs)))
        if parallel and early:
            sw.enable_parallelism(model)
        adapter = cache_dit.BlockAdapter(
            transformer=model, blocks=blocks, forward_pattern=cache_dit.ForwardPattern[pattern]
        )
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1,
            max_warmup_steps=1,
            num_inference_steps=len(steps),
            residual_diff_threshold=threshold,
        )
        cache_dit.enable_cache(adapter, cache_config=config)
        if parallel and not early:
            sw.enable_parallelism(model)
        for step in steps:
            outputs.append(model(**step).sample)
        return ran, outputs

    patterns = set()
    for threshold in (0.003, 0.03, 0.3):
        ran, outputs = run(threshold, True)
        assert_close((ran, outputs), run(threshold, False), **denoisers.CLOSE)
        patterns.add(tuple(ran))
    assert len(patterns) > 1, patterns


def checked(model, training=True):
    ids = tokens(47)
    report = sw.check_model(model.train(training), None, input_ids=ids, labels=ids, use_cache=False)
    assert report.right, report
    return report


def quantised(folder, **options):
    """A Llama with LoRA adapters, as for QLoRA."""
    tiny(hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(folder)
    torch.distributed.barrier()
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    torch.manual_seed(0)
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_runs_on_shards(bits, tmp_path):
    report = checked(quantised(tmp_path, **{bits: True}, llm_int8_threshold=0.0))
    assert not report.gathers and max(report.arithmetic) < 1.35 / 3


def test_int8_outliers_are_picked_over_all_tokens(tmp_path):
    model = quantised(tmp_path, load_in_8bit=True)  # in training, a CPU does not use int8
    assert any("MatMul8bitLt" in str(each) for each in checked(model, training=False).gathers)


class KernelFloat(float):
    def to(self, dtype):
        return float(self)


@pytest.mark.parametrize("fused_head", [False, True])
def test_liger_runs_on_shards(fused_head):
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from triton import language

    with (
        mock.patch.dict(vars(transformers.models.llama.modeling_llama)),
        mock.patch.dict(vars(torch.nn.functional)),
        # Triton's interpreter has no libdevice, and leaves a float argument as Python's.
        mock.patch("liger_kernel.ops.swiglu.float", KernelFloat, create=True),
        mock.patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: language.rsqrt(x)),
    ):
        model = tiny(num_hidden_layers=1)
        apply_liger_kernel_to_llama(
            model=model, cross_entropy=not fused_head, fused_linear_cross_entropy=fused_head
        )
        report = checked(model)
    assert not report.gathers and max(report.arithmetic) < 1.35 / 3, report


def test_a_declared_triton_launch_runs_on_shards():
    import triton
    from triton import language as tl

    @triton.jit
    def normalise(source, target, width: tl.constexpr):
        row = tl.program_id(0) * width + tl.arange(0, width)
        values = tl.load(source + row)
        tl.store(target + row, values / tl.sqrt(tl.sum(values * values)))

    @sw.token_wise
    class Norm(torch.nn.Module):
        def forward(self, x):
            x, out = x.contiguous(), torch.empty_like(x, memory_format=torch.contiguous_format)
            normalise[(x.numel() // x.size(-1),)](x, out, x.size(-1))
            return out

    model = tiny(num_hidden_layers=1)
    model.model.layers[0].input_layernorm = Norm()
    with torch.no_grad():
        assert not checked(model).gathers


@torch.no_grad()
def test_torchaos_activations_have_one_devices_scale():
    from torchao import quantization

    for config in (
        quantization.Float8DynamicActivationFloat8WeightConfig(),  # one scale for the tensor
        quantization.Int8DynamicActivationInt8WeightConfig(granularity=quantization.PerTensor()),
        quantization.Int8DynamicActivationInt8WeightConfig(granularity=quantization.PerRow()),
    ):
        layers = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(2)])
        with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
            quantization.quantize_(layers, config)
        x = torch.randn(2, 29, 16) * torch.arange(1, 30)[:, None]  # each rank has another range
        expected, cp = layers(x), sw.ContextParallel()
        sw.enable_parallelism(model := torch.nn.Sequential(layers), cp)
        with cp.record() as record, warnings.catch_warnings():
            warnings.filterwarnings("error", "seqweave gathers")
            assert_close(model(x), expected)
        assert record.transfers


def test_deepspeeds_tiled_loss_leaves_one_devices_gradients():
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

    def loss(net, x, y):
        return torch.nn.functional.cross_entropy(net.head(x), y, reduction="sum")

    class Tiled(Net):
        def forward(self, x, y):
            x = self.blocks[0](self.embed(x))
            weights = list(self.head.parameters())
            return TiledFusedLogitsLoss.apply(loss, self, x, y, None, 2, weights, "sum")

    models, given = twins(Tiled()), (torch.randn(2, 29, 4), torch.randint(4, (2, 29)))
    with pytest.warns(UserWarning, match="TiledFusedLogitsLoss"):
        for each in models:
            each(*given).backward()
    assert_same_gradients(*models, denoisers.CLOSE)


@pytest.mark.parametrize("attention", ["flex", "varlen"])
def test_torchtitans_llama_keeps_its_documents_and_the_strategy(attention):
    from torchtitan.models.llama3 import llama3_configs

    def build(attention):
        config = llama3_configs["debugmodel"](attention)
        config.layers = config.layers[:2]
        torch.manual_seed(0)
        (model := config.build()).init_states()
        return model

    positions = torch.cat([torch.arange(n) for n in (150, 31, 203)])[None]
    ids, (alone, model) = torch.randint(2048, positions.shape), map(build, ("flex", attention))
    sw.enable_parallelism(model, cp := sw.ContextParallel(sw.ContextParallelConfig(ring_degree=3)))
    with torch.no_grad(), cp.record() as record, no_gathers():
        got, expected = (
            m(ids, positions, m.get_attention_masks(positions)) for m in (model, alone)
        )
    close = {"atol": 1e-4 if attention == "flex" else 0.1, "rtol": 0}  # it casts varlen to bfloat16
    assert_close(got, expected, **close)
    sent = {each.contents for each in record.transfers if each.operation == "forward"}
    assert sent == {"key and value"}
