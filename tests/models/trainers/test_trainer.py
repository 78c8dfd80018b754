"""transformers' Trainer on context groups equals the run with one process for each group."""

import random

import peft
import pytest
import torch
import transformers

import seqweave as sw
from tests.models.trainers.parts import (
    VOCABULARY,
    collate,
    language_model,
    outcome,
    samples,
    settings,
)
from tests.models.trainers.runs import assert_same_run, each_split


def accuracy(prediction):
    logits = prediction.predictions
    right = logits[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]
    return {"accuracy": right.mean(), "samples": len(logits)}


def build(folder, model=None, data=None, collator=collate, **changes):
    return transformers.Trainer(
        model or language_model(),
        transformers.TrainingArguments(**settings(folder, **changes)),
        data_collator=collator,
        train_dataset=data or samples(7),
        eval_dataset=samples(5, seed=1),
    )


def train_and_predict(enable, folder):
    trainer = build(
        folder, gradient_accumulation_steps=2, num_train_epochs=2, eval_strategy="epoch"
    )
    trainer.compute_metrics = accuracy
    enable(trainer)
    trainer.train()
    predicted = trainer.predict(samples(5, seed=2))
    batch_size = trainer.get_total_train_batch_size(trainer.args)
    return outcome(trainer, predicted=tuple(predicted), batch_size=batch_size)


@each_split
def test_training_evaluation_and_prediction(pool, replicas):
    seen = assert_same_run(pool, replicas, train_and_predict)
    assert len(seen["predicted"][0]) == seen["logs"][-2]["eval_samples"] == 5
    assert seen["counts"][0] == 4 // replicas


def train(enable, folder, kind="llama", lora=False, **changes):
    model = language_model(kind)
    if lora:
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapter)
    trainer = build(folder, model, **changes)
    enable(trainer)
    trainer.train()
    return outcome(trainer, evaluated=trainer.evaluate())


@each_split
def test_an_auxiliary_loss_counts_once(pool, replicas):
    assert_same_run(pool, replicas, train, kind="qwen3_moe", per_device_train_batch_size=4)


@each_split
def test_lora_with_checkpointing_and_neftune(pool, replicas):
    options = {"lora": True, "activation_checkpointing": True, "neftune_noise_alpha": 5.0}
    assert_same_run(pool, replicas, train, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"average_tokens_across_devices": False, "label_smoothing_factor": 0.1},
        {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2},
        {"accelerator_config": {"split_batches": True}, "eval_use_gather_object": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_settings_that_count_processes(pool, changes):
    assert_same_run(pool, 2, train, **changes)


def test_mixed_precision(pool):
    assert_same_run(pool, 2, train, bf16=True, close={"atol": 5e-3, "rtol": 2e-2})


def train_after_evaluating(enable, folder):
    trainer = build(folder, max_steps=1)
    enable(trainer)
    trainer.evaluate()
    trainer.train()
    return outcome(trainer)


def test_gradients_are_averaged_after_an_evaluation(pool):
    assert_same_run(pool, 1, train_after_evaluating)


def train_from_model_init(enable, folder):
    args = transformers.TrainingArguments(**settings(folder, max_steps=1))
    trainer = transformers.Trainer(
        None, args, collate, samples(4), model_init=lambda: language_model()
    )
    enable(trainer)
    trainer.train()
    return outcome(trainer)


def test_model_init(pool):
    assert_same_run(pool, 2, train_from_model_init)


def translate(enable, folder):
    torch.manual_seed(0)
    shape = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **shape
    )
    options = settings(folder, predict_with_generate=True, generation_max_length=4)
    trainer = transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments(**options),
        collate,
        samples(4),
    )
    enable(trainer)
    trainer.train()
    return outcome(trainer, predicted=tuple(trainer.predict(samples(3, seed=1))))


def test_seq2seq(pool):
    assert_same_run(pool, 2, translate)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = samples(count, shortest=13, longest=13)

    def __iter__(self):
        return iter(self.rows)


def collate_at_random(rows):
    batch = collate(rows)
    batch["labels"][:, random.randrange(1, 9)] = -100
    batch["input_ids"][:, 0] = torch.randint(2, 9, ())
    return batch


def interrupt_and_resume(enable, folder, stream=False, **changes):
    seen = {}
    for checkpoint in (None, str(folder / "checkpoint-1")):
        trainer = build(
            folder,
            data=Stream(11) if stream else samples(11),
            collator=collate_at_random,
            max_steps=3,
            save_strategy="steps",
            save_steps=1,
            **changes,
        )
        enable(trainer)
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        seen["resumed" if checkpoint else "whole"] = outcome(trainer)
    saved = folder / "checkpoint-3"
    assert b"seqweave" not in (saved / "training_args.bin").read_bytes()
    assert torch.load(saved / "training_args.bin", weights_only=False).max_steps == 3
    return seen | {
        "files": sorted(path.name for path in saved.iterdir()),
        "saved": transformers.AutoModelForCausalLM.from_pretrained(saved).state_dict(),
    }


@each_split
def test_saving_and_resuming(pool, replicas):
    assert_same_run(pool, replicas, interrupt_and_resume, optim="adamw_torch", adam_epsilon=0.1)


@each_split
@pytest.mark.parametrize("dispatch", [True, False], ids=["dispatched", "read_by_all"])
def test_iterable_datasets(pool, replicas, dispatch):
    config = {"dispatch_batches": dispatch}
    assert_same_run(pool, replicas, interrupt_and_resume, stream=True, accelerator_config=config)


def train_with_workers(enable, folder):
    torch.multiprocessing.current_process()._config["daemon"] = False  # or it may not fork
    options = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    trainer = build(folder, collator=collate_at_random, max_steps=1, **options)
    enable(trainer)
    trainer.train()
    return outcome(trainer)


def test_workers_of_a_group_draw_alike(pool):
    assert_same_run(pool, 2, train_with_workers)


def train_on_a_random_mask(enable, folder):
    class Sampling(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.is_world_process_zero:
                torch.rand(()), random.random()

    def compute_loss(model, inputs, **_):
        dropped = torch.rand(inputs["labels"].shape) < 0.2 + 0.5 * random.random()
        logits = model(input_ids=inputs["input_ids"]).logits
        return (logits.logsumexp(-1) * dropped).mean()

    trainer = build(folder)
    trainer.compute_loss = compute_loss
    trainer.add_callback(Sampling())
    enable(trainer)
    trainer.train()
    return outcome(trainer)


def test_a_callback_may_draw_on_the_first_rank_alone(pool):
    assert_same_run(pool, 1, train_on_a_random_mask)


def saving_memory(enable, folder):
    trainer = build(folder, activation_checkpointing=True)
    if torch.distributed.get_world_size() == 4:
        sw.enable_parallelism(trainer, sw.ContextParallelConfig(2), save_memory=True)
    trainer.train()
    return outcome(trainer)


def test_save_memory(pool):
    assert_same_run(pool, 2, saving_memory)
