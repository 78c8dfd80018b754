"""A loop of one's own, under an Accelerator."""

import warnings

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import seqweave as sw
from tests.models.trainers.parts import VOCABULARY, collate, language_model, samples
from tests.models.trainers.runs import assert_same_run, each_split, launched
from tests.models.trainers.test_trainer import Stream


def prepared(enable, data, **options):
    torch.manual_seed(0)
    accelerator = accelerate.Accelerator(cpu=True, **options)
    enable(accelerator)
    model = language_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(data, 2, shuffle=isinstance(data, list), collate_fn=collate)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, loader)


def loop(enable, folder):
    accelerator, model, optimizer, scheduler, loader = prepared(
        enable, samples(7), gradient_accumulation_steps=2
    )
    steps = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        tokens = accelerator.reduce(batch["attention_mask"].sum())
        steps.append([accelerator.reduce(loss.detach(), "mean"), tokens, *scheduler.get_last_lr()])
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    drawn = torch.rand(())
    accelerator.load_state(folder)
    assert torch.rand(()) == drawn

    firsts, lengths = [], []
    for batch in accelerator.prepare(DataLoader(samples(5, seed=1), 2, collate_fn=collate)):
        with torch.no_grad():
            logits = model(batch["input_ids"], batch["attention_mask"]).logits
        firsts += accelerator.gather_for_metrics(logits[:, 8])
        lengths += accelerator.gather_for_metrics(batch["attention_mask"].sum(1).tolist())
    with accelerator.split_between_processes(["a", "b", "c"]) as own:
        place = own, accelerator.process_index, accelerator.num_processes
    assert accelerator.is_main_process == (dist.get_rank() == 0)
    weights = accelerator.unwrap_model(model).state_dict()
    return {"steps": steps, "firsts": firsts, "lengths": lengths, "place": place, **weights}


@each_split
def test_a_loop(pool, replicas):
    seen = assert_same_run(pool, replicas, loop)
    assert seen["lengths"] == [len(row["labels"]) for row in samples(5, seed=1)]


def train_with_a_head(enable, folder):
    accelerator, model, _, _, loader = prepared(enable, samples(4))
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        head = accelerator.prepare(torch.nn.Linear(VOCABULARY, 1))
    assert any("runs all of it" in str(each.message) for each in caught) == (
        dist.get_world_size() == 4
    )
    (batch,) = loader
    accelerator.backward(head(model(batch["input_ids"]).logits).square().mean())
    return [each.grad for each in (*model.parameters(), *head.parameters())]


def test_a_module_with_no_blocks_stays_whole(pool):
    assert_same_run(pool, 2, train_with_a_head)


def skip(enable, folder):
    accelerator, *_, loader = prepared(enable, Stream(11))
    return [batch["input_ids"] for batch in accelerator.skip_first_batches(loader, 1)]


def test_skipping_dispatched_batches(pool):
    assert len(assert_same_run(pool, 2, skip)) == 2


@pytest.mark.ranks(2)
def test_a_loader_that_forgot_the_groups_is_refused():
    with launched():
        *_, loader = prepared(sw.enable_parallelism, Stream(11))
        with pytest.raises(ValueError, match=r"accelerator\.skip_first_batches"):
            list(accelerate.skip_first_batches(loader, 1))


@pytest.mark.ranks(4)
def test_groups_of_ones_own_need_not_be_neighbours():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    with launched():
        accelerator = accelerate.Accelerator(cpu=True)
        sw.enable_parallelism(accelerator, sw.ContextParallel(group=group))
        torch.manual_seed(dist.get_rank())
        (batch,) = accelerator.prepare(DataLoader(range(2)))
        assert batch.item() == accelerator.process_index == dist.get_rank() % 2
        assert accelerator.gather(batch).tolist() == [0, 1]
        assert torch.initial_seed() == dist.get_rank() % 2


@pytest.mark.ranks(2)
def test_groups_of_one_rank_are_data_parallelism():
    with launched():
        enable = lambda target: sw.enable_parallelism(target, sw.ContextParallelConfig())  # noqa: E731
        accelerator, model, *_, loader = prepared(enable, samples(4))
        (batch,) = loader
        losses = accelerator.gather(model(**batch).loss.detach())
        assert len(losses.unique()) == accelerator.num_processes == 2


@pytest.mark.ranks(4)
@pytest.mark.parametrize("target", ["accelerator", "model"])
def test_the_main_process_may_disable_validate_and_enable_by_itself(target):
    with launched():
        accelerator, config = accelerate.Accelerator(cpu=True), sw.ContextParallelConfig(2)
        sw.enable_parallelism(accelerator, config)
        ids, alone = torch.arange(1, 20)[None], language_model()
        model = accelerator.unwrap_model(accelerator.prepare(language_model()))
        for _ in range(2):
            torch.testing.assert_close(model(ids).logits, alone(ids).logits)
            if accelerator.is_main_process:
                own = accelerator if target == "accelerator" else model
                sw.disable_parallelism(own)
                model(ids[:, :5])
                sw.enable_parallelism(own, config)
            accelerator.wait_for_everyone()
