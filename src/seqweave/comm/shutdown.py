"""Let go of every process group before the interpreter shuts down.

gloo's workers end only with the last reference to their group, whatever `destroy_process_group`
has done. One that frees a collective's tensors during the shutdown aborts the process.
"""

from __future__ import annotations

import atexit
import sys
import weakref
from typing import Protocol

import torch.distributed as dist

if dist.is_available():
    # Its default arguments keep the world for good, if there is one by the time it is imported.
    # A custom op's first call would import it.
    import torch.distributed.nn  # noqa: F401


class Holder(Protocol):
    def release(self) -> None: ...


holders: weakref.WeakSet[Holder] = weakref.WeakSet()
# Those that must not be collected first: a communicator's destructor aborts it, and warns.
kept: set[Holder] = set()


def uncaught_error() -> BaseException | None:
    """What is ending the process, if an exception is."""
    return getattr(sys, "last_value", None)


@atexit.register
def _release_all() -> None:
    for holder in list(holders):
        holder.release()
