"""What kind of device a tensor is on."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    platform: str  # the device's type, or "rocm" for an AMD GPU, which torch calls "cuda"
    capability: int = 0  # of an NVIDIA GPU: 90 for sm90


def of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type)
    if torch.version.hip:
        return Hardware("rocm")
    major, minor = torch.cuda.get_device_capability(device)
    return Hardware("cuda", 10 * major + minor)


def cudnn_version() -> int:
    """91501 for 9.15.1, and 0 where there is none."""
    return torch.backends.cudnn.version() or 0


def local_devices() -> list[torch.device]:
    """This process's accelerator, if it has one, and the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [torch.device("cpu")]
    index = torch.accelerator.current_device_index()
    return [torch.device(accelerator.type, index), torch.device("cpu")]


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is being recorded in a graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Give the device's generator this seed and a Philox offset of 0, and then restore it."""
    on_host = device.type == "cpu"
    generator = torch.default_generator if on_host else torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def autocast_dtype(device: str) -> torch.dtype | None:
    """None where autocast is off."""
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
