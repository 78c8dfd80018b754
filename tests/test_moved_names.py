"""A private name that torch has moved costs only the feature that needs it."""

import pkgutil
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.pool import Pool

FILES = (Path(__file__).parent.parent / "src" / "seqweave" / "_torch").glob("*.py")
NAMES = sorted(
    {name for f in FILES for name in re.findall(r'"(torch[\w.]*:[\w.]+)"', f.read_text())}
)
QUICK = "_make_wrapper_subclass", "_SingleLevelFunction", "_flash_attention_for_cpu"


def attend(sw):
    cp, whole = sw.ContextParallel(), torch.randn(3, 1, 10, 2, 8, dtype=torch.float64)
    layout = sw.Layout.zigzag(10, cp.size)
    shards = [cp.shard(each, layout).requires_grad_() for each in whole]
    out = sw.attention(*shards, cp=cp, layout=layout, is_causal=True)
    expected = scaled_dot_product_attention(*whole.requires_grad_().transpose(2, 3), is_causal=True)
    out.square().sum().backward(), expected.square().sum().backward()
    assert_close(out, cp.shard(expected.transpose(1, 2), layout))
    assert_close(shards[1].grad, cp.shard(whole.grad[1], layout))


def hidden_from_seqweave(name):
    def resolve(path, original=pkgutil.resolve_name):
        if path == name:
            raise AttributeError(name)
        return original(path)

    assert "seqweave" not in sys.modules
    with mock.patch("pkgutil.resolve_name", resolve), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import seqweave as sw
        from tests.sharded.parity import check
        from tests.sharded.test_route import Doubled, Net, after, tokens

        attend(sw)
        for model in (
            Net(call=lambda block, x: checkpoint(block, x, use_reentrant=False)),
            after(Doubled.apply),
            after(torch.vmap(lambda row: row.roll(1, 0))),
        ):
            try:
                check(model, tokens(), share=None)
            except ValueError as error:
                assert re.search("has moved|did not see|past seqweave's rules", str(error)), error


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n.endswith(QUICK) else pytest.mark.slow) for n in NAMES]
)
def test_attention_is_right_and_a_model_is_right_or_names_the_cause(name):
    pool = Pool()
    try:
        pool.run(2, hidden_from_seqweave, {"name": name})
    finally:
        pool.stop()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["_prepare_for_training", "_save_rng_state"])
def test_a_trainer_that_lacks_a_method_is_refused_and_left_as_it_was(name, tmp_path):
    import transformers

    import seqweave as sw
    from tests.models.trainers.runs import launched
    from tests.models.trainers.test_trainer import build

    with launched(), pytest.MonkeyPatch.context() as patch:
        trainer = build(tmp_path)
        patch.delattr(transformers.Trainer, name)
        with pytest.raises(ValueError, match=f"needs {name} of this Trainer"):
            sw.enable_parallelism(trainer)
        assert trainer.accelerator.num_processes == 2
