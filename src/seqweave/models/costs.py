"""What a block of code costs this process: its arithmetic, and its peak of memory."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from seqweave import _torch
from seqweave.comm.record import Record


@dataclass
class StepCost:
    flops: int = 0  # of matrix products, convolutions and attention
    memory: int = 0  # bytes, beyond those that were in use before


class FlopCount(_torch.dispatch.TorchDispatchMode):  # type: ignore[misc]
    """`record` is an open `cp.record()`, which knows the pairs that seqweave's attention scores."""

    def __init__(self, cost: StepCost, record: Record) -> None:
        from torch.utils.flop_counter import flop_registry  # it imports Triton

        super().__init__()
        self.cost, self.record, self.formulas = cost, record, flop_registry
        self.supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `flex_attention`, which compiles itself, would refuse to run

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, earlier = str(function), len(self.record.kernel_calls)
        if name.startswith("seqweave.scan."):
            with self:  # the kernel inside is the model's own; one body serves every device
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        out = function(*args, **kwargs or {})
        if name.startswith(("seqweave.attention.", "seqweave.attention_inference.")):
            pairs = sum(each.pairs for each in self.record.kernel_calls[earlier:])
            self.cost.flops += 2 * pairs * (args[0].size(-1) + args[2].size(-1))
        elif "scaled_dot_product" in name:
            query, key, value = args[:3]
            pairs = math.prod(query.shape[:-1]) * key.size(-2)
            causal = _torch.dispatch.named_arguments(function, args, kwargs or {}).get("is_causal")
            self.cost.flops += (1 if causal else 2) * pairs * (query.size(-1) + value.size(-1))
        elif "grouped_mm" in name:
            self.cost.flops += 2 * out.numel() * args[0].size(-1)
        elif formula := self.formulas.get(getattr(function, "overloadpacket", None)):
            self.cost.flops += formula(*args, **kwargs or {}, out_val=out)
        return out


@contextlib.contextmanager
def peak_memory(cost: StepCost, device: torch.device) -> Iterator[None]:
    gc.collect()  # or earlier garbage, if it were freed inside, would lower the peak
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        yield
        cost.memory = torch.accelerator.max_memory_allocated(device) - before
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints at each start and stop
    with _torch.dispatch.allocations() as events:
        yield
    events.sort(key=lambda each: each.start_ns())
    cost.memory = max(itertools.accumulate((each.nbytes() for each in events), initial=0))
