import pytest
import torch
from torch.testing import assert_close

from examples.wan_top_k import use_top_k
from tests.sharded.parity import check
from tests.zoo.small_models import build


def test_keeping_every_block_is_wan_itself_and_keeping_few_is_not():
    model, inputs = build("WanTransformer3DModel")
    expected = model(**inputs).sample
    use_top_k(model, share=1.0, block_size=8)
    assert_close(model(**inputs).sample, expected, atol=1e-4, rtol=1e-4)
    use_top_k(model, share=0.25, block_size=8)
    assert not torch.allclose(model(**inputs).sample, expected, atol=1e-2)


@pytest.mark.ranks(3)
def test_it_matches_one_process_and_gathers_no_tokens():
    model, inputs = build("WanTransformer3DModel")
    use_top_k(model, block_size=20)
    inputs["hidden_states"] = (
        inputs["hidden_states"].repeat(1, 1, 1, 2, 2).cumsum(-1).cumsum(-2) / 9
    )
    assert check(model, **inputs) == []
