"""Steps of models with their real depth and next to no width, which show what the host does."""

from unittest import mock

import diffusers
import torch
import transformers

from seqweave.comm.host_channel import HostChannel

HEADS, HEAD_SIZE = 8, 8
IMAGE, TEXT, FRAMES = 64, 16, 81


def flux(parallelise, compiled=False):
    """This and the next three give a function that runs one step."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=19,
        num_single_layers=38,
        attention_head_dim=HEAD_SIZE,
        num_attention_heads=HEADS,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    parallelise(model.eval())
    if compiled:
        model.compile_repeated_blocks(backend="aot_eager")
    arguments = {
        "hidden_states": torch.randn(1, IMAGE, 4),
        "encoder_hidden_states": torch.randn(1, TEXT, 8),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.ones(1),
        "img_ids": torch.rand(IMAGE, 3),
        "txt_ids": torch.zeros(TEXT, 3),
    }
    return torch.no_grad()(lambda: model(**arguments, return_dict=False))


def llama(parallelise):
    width = HEADS * HEAD_SIZE
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=32,
        num_attention_heads=HEADS,
    )
    parallelise(model := transformers.LlamaForCausalLM(config))
    return model


def training(parallelise, tokens=IMAGE):
    model, ids = llama(parallelise).train(), torch.randint(64, (1, tokens))

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def decoding(parallelise, tokens=IMAGE):
    """The cache grows, so each step has a new length."""
    model, ids = llama(parallelise).eval(), torch.randint(64, (1, tokens))
    with torch.no_grad():
        cache = model(ids).cache
    return torch.no_grad()(lambda: model(ids[:, :1], cache=cache))


def autoencoder(parallelise, frames=FRAMES):
    model = diffusers.AutoencoderKLWan(base_dim=2, z_dim=2, latents_mean=[0, 0], latents_std=[1, 1])
    parallelise(model.eval())
    latents = torch.randn(1, 2, 1 + frames // 4, 8, 2)
    return torch.no_grad()(lambda: model.decode(latents))


def host_collectives(step):
    """Of the third step. On CPUs the tensors travel over gloo too, and are not counted."""
    step(), step()
    start = HostChannel.start_all_gather
    with mock.patch.object(HostChannel, "start_all_gather", autospec=True) as counter:
        counter.side_effect = start
        step()
    return counter.call_count
