"""In training with labels, some architectures return no logits by default, and so gather none.

This list keeps that promise. It decides nothing else, and `sharded_outputs=True` needs no list.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from seqweave import _torch

MODEL_TYPES = frozenset(
    """
    afmoe apertus arcee axk1 beam bitnet cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3
    diffllama ergo ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo flint gemma gemma2 gemma3_text
    glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2
    jetmoe kolibri1 laguna llama mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral
    ministral3 mistral mixtral nanochat olmo olmo2 olmo3 olmoe persimmon phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe seed_oss smollm3 solar_open starcoder2 vaultgemma youtu
    """.split()  # noqa: SIM905
)

_LIBRARIES = "torch.", "transformers.", "peft.", "seqweave."


def were_dropped(model: Any) -> bool:
    """For a listed causal model with its language head, and no layer of the user's own."""
    config, head = model.config, type(model).forward.__qualname__
    return (
        config.model_type in MODEL_TYPES
        and head.endswith(("ForCausalLM.forward", "LMHeadModel.forward"))
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and not getattr(config, "add_cross_attention", False)
        and all(
            isinstance(each, (nn.Linear, nn.Embedding))
            or getattr(each.forward, "__module__", "").startswith(_LIBRARIES)
            for each in model.modules()
        )
    )


@partial(_torch.compiler.never_compiled, callees=False)
def drop(
    model: Any, forward: Callable[..., Any], names: tuple[str, ...], /, *args: Any, **kwargs: Any
) -> Any:
    at = names.index("labels") if "labels" in names else len(args)
    if not model.training or (args[at] if at < len(args) else kwargs.get("labels")) is None:
        return forward(*args, **kwargs)
    as_dict = kwargs.pop("return_dict", None)
    return _without_logits(forward(*args, **kwargs, return_dict=True), model, as_dict)


@_torch.compiler.never_compiled
def _without_logits(output: Any, model: Any, as_dict: bool | None) -> Any:
    output = type(output)(**{name: each for name, each in output.items() if name != "logits"})
    as_dict = model.config.return_dict if as_dict is None else as_dict
    return output if as_dict else output.to_tuple()
