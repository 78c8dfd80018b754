"""Each rank scores its own tokens in TRL's fused head, and holds its share of the activations."""

import contextlib
from unittest import mock

import pytest

import seqweave as sw
from tests.models.trainers.runs import launched


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("name", "compact"), [("SFT", False), ("DPO", False), ("DPO", True)])
def test_shares(tmp_path, name, compact):
    from benchmarks.trainers import SLACK, measure

    # On a GPU the head first drops the tokens that have no label.
    as_on_a_gpu = mock.patch("trl.trainer.utils._use_triton", return_value=True)
    with launched(), as_on_a_gpu if compact else contextlib.nullcontext():
        shape = {"tokens": 128, "vocabulary": 500, "width": 16}
        whole = measure(lambda _: None, tmp_path, name, **shape)
        own = measure(sw.enable_parallelism, tmp_path, name, **shape)
    assert all(0 < ours <= SLACK / 4 * theirs for ours, theirs in zip(own, whole, strict=True))
