"""Set-ups in which a run would not equal the one with a process for each context group."""

from __future__ import annotations

from typing import Any, NoReturn

from accelerate import DistributedType

from seqweave.comm import process_groups

_TESTED = [
    f"{each}Trainer" for each in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation")
]
_UNTESTED_ENGINES = (DistributedType.MEGATRON_LM, DistributedType.XLA)


def check_trainer(trainer: Any) -> None:
    of_trl = [base for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]
    stable = [base for base in of_trl if ".experimental." not in base.__module__]
    tested = [base for base in stable if base.__name__ in _TESTED]
    for base in of_trl:
        if not any(issubclass(each, base) for each in tested):
            raise ValueError(
                f"seqweave has not been tested with {base.__module__}.{base.__name__}. Of TRL's "
                f"trainers it takes {', '.join(_TESTED)}"
            )
    if trainer.get_tp_size() > 1 and not trainer.is_distributed_loading_by_transformers:
        raise ValueError(
            "of tensor parallelism, a trainer takes that of transformers; load the model with "
            "distributed_config=DistributedConfig(tp_size=..., fsdp_size=...)"
        )


def refuse_search(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "seqweave has not been tested with hyperparameter_search; build a trainer for each trial"
    )


def check_accelerator(accelerator: Any, tensor_ranks: int = 1) -> None:
    """`tensor_ranks` are those of a trainer's model."""
    for name in ("cp_size", "sp_size", "tp_size")[: 2 if tensor_ranks > 1 else 3]:
        if (size := getattr(accelerator.parallelism_config, name, 1)) > 1:
            raise ValueError(
                f"accelerate's {name}={size} shares a batch among ranks too, and does not combine "
                f"with seqweave's context groups; leave {name} at 1"
            )
    engine = accelerator.distributed_type
    if engine in _UNTESTED_ENGINES or (engine == DistributedType.FSDP and not accelerator.is_fsdp2):
        name = "FSDP1" if engine == DistributedType.FSDP else engine.value
        raise ValueError(f"seqweave has not been tested with {name}; use DDP, FSDP2 or ZeRO")
    world = process_groups.world()
    if world is not None and world.size() != accelerator.num_processes:
        raise ValueError(
            f"{world.size()} ranks are running, but accelerate sees one process and would not "
            "average their gradients. Launch with torchrun or accelerate launch; on CPUs, also "
            "pass use_cpu=True to the training arguments, or cpu=True to the Accelerator"
        )


def prepared_by(accelerator: Any) -> list[int]:
    return list(
        map(id, (*accelerator._models, *accelerator._dataloaders, *accelerator._schedulers))
    )


def check_unprepared(accelerator: Any) -> None:
    if prepared_by(accelerator):
        raise ValueError(
            "this Accelerator has prepared objects for one rank each; call "
            "enable_parallelism(accelerator) before accelerator.prepare"
        )


def check_dispatcher(loader: Any) -> None:
    if loader.use_stateful_dataloader:
        raise ValueError(
            "a stateful loader that dispatches batches would save its position by ranks and not "
            "by context groups; set dispatch_batches=False"
        )
