"""TRL's trainers on context groups equal the runs with one process for each group."""

import pytest
import torch.distributed as dist
import transformers

from seqweave.models.route import is_parallel
from tests.models.trainers.parts import (
    language_model,
    outcome,
    settings,
    texts,
    tokenizer,
    vision_language_model,
)
from tests.models.trainers.runs import assert_same_run, each_split


def table(**columns):
    import datasets

    return datasets.Dataset.from_dict(columns)


def preferences(count, seed=0):
    columns = "prompt", "chosen", "rejected"
    return table(**{name: texts(count, seed + i, 4, 11) for i, name in enumerate(columns)})


def reward_model():
    auto = transformers.AutoModelForSequenceClassification
    return language_model(auto=auto, num_labels=1)


def finish(enable, trainer):
    enable(trainer)
    trainer.train()
    return outcome(trainer, evaluated=trainer.evaluate())


def sft(enable, folder, kind="llama", lora=False, stream=False, **changes):
    import peft
    import trl

    data = table(text=texts(8))
    adapter = peft.LoraConfig(
        r=2, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False
    )
    trainer = trl.SFTTrainer(
        language_model(kind),
        trl.SFTConfig(**settings(folder, **changes)),
        train_dataset=data.to_iterable_dataset(2) if stream else data,
        eval_dataset=table(text=texts(5, seed=1)),
        processing_class=tokenizer(),
        peft_config=adapter if lora else None,
    )
    return finish(enable, trainer)


SFT = {
    "padded": {"gradient_accumulation_steps": 2},
    "packed": {"packing": True, "max_length": 40, "per_device_train_batch_size": 1},
    "padding_free": {"padding_free": True, "max_length": None, "loss_type": "dft"},
    "lora": {"lora": True, "activation_checkpointing": True, "neftune_noise_alpha": 5.0},
    "streamed": {"stream": True, "max_steps": 2},
    "qwen3_moe": {"kind": "qwen3_moe", "gradient_accumulation_steps": 2},
    "gemma4": {"kind": "gemma4_text", "max_steps": 2},
    "qwen3_5": {"kind": "qwen3_5_text", "max_steps": 2},
}


@each_split
@pytest.mark.parametrize("case", SFT)
def test_sft(pool, replicas, case):
    assert_same_run(pool, replicas, sft, **SFT[case])


def sft_on_images(enable, folder):
    import numpy
    import PIL.Image
    import trl

    def conversations(count, seed):
        pixels = numpy.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype="uint8")
        turns = zip(texts(count, seed), texts(count, seed + 1), strict=True)
        messages = [
            [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
            for asked, answered in turns
        ]
        return table(image=list(map(PIL.Image.fromarray, pixels)), messages=messages)

    model, processor = vision_language_model()
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**settings(folder)),
        train_dataset=conversations(4, seed=0),
        eval_dataset=conversations(3, seed=2),
        processing_class=processor,
    )
    return finish(enable, trainer)


@each_split
def test_sft_of_a_vision_language_model(pool, replicas):
    assert_same_run(pool, replicas, sft_on_images)


def dpo(enable, folder, lora=False, **changes):
    import peft
    import trl

    trainer = trl.DPOTrainer(
        language_model(),
        None if lora else language_model(initializer_range=0.15),
        trl.DPOConfig(**settings(folder, **changes)),
        train_dataset=preferences(4),
        eval_dataset=preferences(5, seed=3),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, init_lora_weights=False) if lora else None,
    )
    return finish(enable, trainer)


@each_split
@pytest.mark.parametrize("lora", [False, True], ids=["reference_model", "lora"])
def test_dpo(pool, replicas, lora):
    assert_same_run(pool, replicas, dpo, lora=lora, activation_checkpointing=lora)


def kto(enable, folder):
    import trl

    trainer = trl.KTOTrainer(
        language_model(),
        language_model(initializer_range=0.15),
        trl.KTOConfig(**settings(folder)),
        train_dataset=preferences(4),
        eval_dataset=preferences(2, seed=3),
        processing_class=tokenizer(),
    )
    return finish(enable, trainer)


def test_kto(pool):
    assert_same_run(pool, 2, kto)


def reward(enable, folder):
    import trl

    trainer = trl.RewardTrainer(
        reward_model(),
        trl.RewardConfig(**settings(folder)),
        train_dataset=preferences(6),
        eval_dataset=preferences(5, seed=3),
        processing_class=tokenizer(),
    )
    return finish(enable, trainer)


@each_split
def test_reward(pool, replicas):
    assert_same_run(pool, replicas, reward)


def online(enable, folder, name="GRPO", **changes):
    import trl

    def sevens(completions, log_extra, **_):
        log_extra("length", list(map(len, completions)))
        # As a judge might, it gives the other ranks of a group another answer.
        first = dist.get_rank() % (dist.get_world_size() // trainer.accelerator.num_processes) == 0
        return [each.count("7" if first else "8") for each in completions]

    path = folder / "model"  # the trainer loads its reference model from there
    language_model().save_pretrained(path)
    dist.barrier()
    options = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "max_steps": 2}
    trainer = getattr(trl, f"{name}Trainer")(
        str(path),
        [sevens, reward_model()],
        getattr(trl, f"{name}Config")(**settings(folder, **options | changes)),
        train_dataset=table(prompt=texts(8)),
        eval_dataset=table(prompt=texts(2, seed=1)),
        processing_class=tokenizer(),
        reward_processing_classes=[None, tokenizer()],
    )
    seen = finish(enable, trainer)
    logs = trainer._logs
    tables = logs["prompt"], logs["completion"], logs["advantages"], logs["extra"]["length"]
    return seen | {"tables": list(map(list, tables))}


@each_split
def test_grpo(pool, replicas):
    assert_same_run(pool, replicas, online, gradient_accumulation_steps=2)


def test_grpo_with_a_prompt_spread_over_replicas(pool):
    options = {"num_generations": 4, "top_entropy_quantile": 0.5, "num_iterations": 2}
    assert_same_run(pool, 2, online, activation_checkpointing=True, **options)


def test_rloo(pool):
    assert_same_run(pool, 2, online, name="RLOO")


def logged_completions(enable, folder):
    import trl

    data = preferences(4)
    config = trl.DPOConfig(**settings(folder, max_steps=1))
    trainer = trl.DPOTrainer(
        language_model(), language_model(), config, None, data, data, tokenizer()
    )
    trainer.eval_dataset = data
    sampling = transformers.GenerationConfig(max_new_tokens=3, do_sample=False)
    trainer.add_callback(callback := trl.LogCompletionsCallback(trainer, sampling, freq=1))
    enable(trainer)
    trainer.train()
    dist.broadcast_object_list(box := [callback.table])
    return box[0]


def test_a_callback_logs_each_prompt_once(pool):
    assert len(assert_same_run(pool, 1, logged_completions)) == 4


def distil(enable, folder):
    import trl

    config = trl.DistillationConfig(**settings(folder, max_completion_length=4, max_steps=2))
    student, teacher = language_model(), language_model(hidden_size=48)
    trainer = trl.DistillationTrainer(
        student,
        teacher,
        config,
        table(prompt=texts(8)),
        table(prompt=texts(2)),
        processing_class=tokenizer(),
    )
    seen = finish(enable, trainer)
    assert is_parallel(teacher) == is_parallel(student)
    return seen


def test_distillation_shards_its_teacher(pool):
    assert_same_run(pool, 2, distil)
