"""Sizes past which a call is refused, so that a slip cannot exhaust time or memory."""

from torch import SymInt

TOKENS = 2**40
RANKS = 2**16
RUNS = 2**20  # separate stretches of tokens in one layout
PARTS = 2**16  # layouts joined by Layout.concat
TERMS = 256  # masks joined by & and |
HALO = 2**24  # tokens on either side of a window
BANDS = 2**21  # separate visible regions of one mask
BLOCKS = 2**35  # flags in a block mask: 2 million tokens in blocks of 128, for 128 heads


def check_count(name: str, value: object, least: int, most: int) -> None:
    """Refuse anything but an integer from `least` to `most`."""
    if isinstance(value, SymInt):  # a tensor's size, on which a graph must not specialise
        return
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, got {value!r}")
