import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqweave as sw
from seqweave.models.inputs import check_same_inputs
from seqweave.ops.digests import digests


def arguments():
    torch.manual_seed(0)
    return {
        "latents": torch.randn(2, 4096, 8),
        "half": torch.randn(2, 4096, 8).bfloat16(),
        "ids": torch.randint(100, (2, 50)),
        "mask": torch.rand(300, 300) < 0.5,
        "steps": torch.arange(3),
        "bias": torch.tensor([0, -torch.inf, torch.nan, torch.finfo().min]),
        "rotary": torch.randn(5, dtype=torch.complex64),
        "empty": torch.empty(0, 3),
        "extras": {"scale": 0.5, "shapes": [(1, 2, 3)], "mode": "a", "other": object()},
    }


CHANGES = [
    ("latents", lambda given: given["latents"][1, 77].neg_()),
    ("latents", lambda given: given.update(latents=given["latents"].flip(1))),
    ("latents", lambda given: given.update(latents=given["latents"][:, 1:])),
    ("latents", lambda given: given.pop("latents")),
    ("half", lambda given: given["half"][1, 77].neg_()),
    ("ids", lambda given: given["ids"][1, 7].add_(1)),
    ("mask", lambda given: given["mask"][7, 7].logical_not_()),
    ("steps", lambda given: given["steps"].add_(1)),
    ("bias", lambda given: given["bias"][0].fill_(torch.nan)),
    ("rotary", lambda given: given["rotary"].imag.neg_()),
    ("extras", lambda given: given["extras"].update(scale=0.6)),
    ("extras", lambda given: given["extras"].update(shapes=[(1, 3, 2)])),
    ("extras", lambda given: given["extras"].update(mode="b")),
]


@pytest.mark.ranks(3)
def test_a_difference_raises_on_all_ranks_and_names_the_argument():
    cp = sw.ContextParallel()
    for name, change in CHANGES:
        given = arguments()
        if cp.rank == 1:
            change(given)
        with pytest.raises(sw.RankMismatchError, match=f"(?s){name}.*rank 1"):
            check_same_inputs(cp, given)
        check_same_inputs(sw.ContextParallel(check=False), given)


@pytest.mark.ranks(3)
def test_rounding_passes_and_the_random_state_is_untouched():
    cp, given = sw.ContextParallel(), arguments()
    torch.manual_seed(cp.rank)
    for name in ("latents", "half"):
        steps = torch.randint(-1, 2, given[name].shape)
        given[name] *= 1 + torch.finfo(given[name].dtype).eps * steps
    state = torch.get_rng_state()
    check_same_inputs(cp, given)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.ranks(3)
def test_the_check_survives_compilation():
    cp = sw.ContextParallel()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def doubled(x, steps):
        check_same_inputs(cp, {"x": x, "steps": steps, "flag": None})
        return 2 * x

    assert doubled(torch.ones(3, requires_grad=True), 1).sum() == 6
    with pytest.raises(sw.RankMismatchError, match="argument x"):
        doubled(torch.full((3,), float(cp.rank), requires_grad=True), 1)
    with pytest.raises(sw.RankMismatchError, match="argument steps"):
        doubled(torch.ones(3), cp.rank)


class Work(TorchDispatchMode):
    """The bytes that operators other than views read and write."""

    read = written = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.read += sum(getattr(each, "nbytes", 0) for each in tree_leaves(args))
            self.written += sum(getattr(each, "nbytes", 0) for each in tree_leaves(result))
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_tensor_is_read_once_until_it_changes(dtype):
    cache = torch.randn(2, 8, 4096, 32).to(dtype).transpose(1, 2)
    digests([torch.zeros_like(cache)])  # which makes the weights
    for reads in 1, 0, 1:
        with Work() as work:
            digests([cache.detach()])
        assert work.read / cache.nbytes == pytest.approx(reads, abs=0.05)
        assert work.written / cache.nbytes < 0.05
        if not reads:
            cache[1, 5].neg_()


@pytest.mark.ranks(3)
def test_a_buffer_that_a_collective_fills_anew_is_not_taken_to_differ():
    cp, buffer = sw.ContextParallel(), torch.empty(2**14)
    for _ in range(2):
        latents = torch.randn(2**14) if cp.rank == 0 else buffer
        dist.broadcast(latents, 0)
        check_same_inputs(cp, {"latents": latents})
    with pytest.raises(sw.RankMismatchError, match="argument latents"):
        check_same_inputs(cp, {"latents": latents.add_(cp.rank)})


@pytest.mark.ranks(3)
def test_a_write_that_no_version_counts_is_noticed():
    cp, cache = sw.ContextParallel(), torch.zeros(2, 8, 500, 32)
    check_same_inputs(cp, {"cache": cache})
    cache.data[1].add_(cp.rank)
    with pytest.raises(sw.RankMismatchError, match="argument cache"):
        check_same_inputs(cp, {"cache": cache})


@pytest.mark.ranks(3)
def test_extras_travel_with_the_inputs_and_the_first_must_be_equal():
    cp, messages = sw.ContextParallel(), ["the weights differ", "the seeds differ"]
    calls = cp._cp_group.calls
    seen = check_same_inputs(cp, {}, False, torch.tensor([5, 6, cp.rank]), messages)
    assert seen.tolist() == [[5, 6, rank] for rank in range(3)]
    assert cp._cp_group.calls == calls + 1
    with pytest.raises(sw.RankMismatchError, match=r"the seeds differ \(rank 2 against rank 0"):
        check_same_inputs(cp, {}, False, torch.tensor([5, cp.rank // 2]), messages)
