"""Each `eager_attention_forward` that seqweave replaces computes what `seqweave.attention` does."""

import ast
import hashlib
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import repeat_kv
from transformers.utils.generic import maybe_autocast

import seqweave as sw
from seqweave.integrations.transformers.eager_functions import KNOWN


def definitions():
    """One of each known digest, read from the files, since importing them all takes minutes."""
    found = {}
    for file in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"):
        _, start, rest = file.read_text().partition("\ndef eager_attention_forward(")
        body, last, _ = rest.partition("    return attn_output, attn_weights\n")
        if last and "\ndef " not in body and "\nclass " not in body:
            (definition,) = ast.parse(start + body + last).body
            statements = "\n".join(map(ast.unparse, definition.body))
            found[hashlib.sha256(statements.encode()).hexdigest()[:12]] = start + body + last
    return {digest: source for digest, source in found.items() if digest in KNOWN}


def test_the_known_functions():
    found, query, key, value = definitions(), *torch.randn(3, 2, 4, 7, 8)
    mask, sinks = torch.randn(2, 1, 7, 7), torch.randn(4)
    layer = SimpleNamespace(num_key_value_groups=1, head_dim=8, training=False, sinks=sinks)
    assert len(found) > len(KNOWN) / 2
    for digest, source in found.items():
        names = {"torch": torch, "nn": nn, "F": nn.functional, "repeat_kv": repeat_kv}
        names["maybe_autocast"] = maybe_autocast
        bias = (
            {"position_bias": torch.randn(1, 4, 7, 7)} if "position_bias" in KNOWN[digest] else {}
        )
        exec(f"from __future__ import annotations{source}", names)
        out, _ = names["eager_attention_forward"](
            layer,
            query,
            key,
            value,
            mask,
            scaling=0.3,
            dropout=0.0,
            softcap=0.7,
            s_aux=sinks,
            **bias,
        )
        read = {name: {"softcap": 0.7, "sinks": sinks}[name] for name in {*KNOWN[digest]} - {*bias}}
        read["mask"] = mask + bias.get("position_bias", 0)
        heads_last = [each.transpose(1, 2) for each in (query, key, value)]
        assert_close(sw.attention(*heads_last, scale=0.3, **read), out, msg=digest)
