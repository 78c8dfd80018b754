"""Messages from the first rank, for which the others may wait for any time."""

from __future__ import annotations

import contextlib
import time
from datetime import timedelta

import torch
from torch import Tensor

from seqweave.comm.host_channel import channel_for
from seqweave.comm.transport import Transport
from seqweave.encoding import freeze

_FOREVER = 10**8  # seconds
_TICK = timedelta(seconds=0.25)  # after which Python may handle a signal


class Announcer:
    """All ranks build it together. It has connections of its own, which have no timeout."""

    def __init__(self, transport: Transport) -> None:
        assert transport.group is not None and transport.channel is not None
        self.timeout = transport.channel.timeout
        self.channel = channel_for(transport.group, transport.members, _FOREVER)

    def send(self, message: bytes) -> None:
        self._broadcast(torch.tensor([len(message)], device="cpu"), self.timeout)
        self._broadcast(torch.frombuffer(bytearray(message), dtype=torch.uint8), self.timeout)

    def receive(self) -> bytes:
        self._broadcast(size := torch.tensor([0], device="cpu"), _FOREVER)
        message = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._broadcast(message, self.timeout)
        return freeze(message).content

    def _broadcast(self, tensor: Tensor, seconds: float) -> None:
        channel, deadline = self.channel, time.monotonic() + seconds
        channel.check_alive()
        try:
            work = channel.gloo.broadcast(tensor, 0)
            while not work.is_completed():
                if time.monotonic() > deadline:
                    raise channel.lost("serving")
                with contextlib.suppress(
                    RuntimeError
                ):  # on a collective, this timeout ends nothing
                    work.wait(_TICK)
        except BaseException as error:
            channel.abandon(f"serving raised {error!r}")
            raise
        channel.wait("serving", [(work, None)])
