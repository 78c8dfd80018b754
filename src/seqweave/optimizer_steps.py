"""Count optimizers' steps, since a fused one writes to its tensors and moves no version."""

from torch.optim.optimizer import register_optimizer_step_post_hook

from seqweave import _torch, patches

count = 0


def watch() -> None:
    patches.on_release(register_optimizer_step_post_hook(_note).remove)


@_torch.compiler.never_compiled
def _note(*_: object) -> None:
    global count
    count += 1
