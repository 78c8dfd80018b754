"""The errors that only a call over several ranks can raise."""


class RankMismatchError(ValueError):
    """The ranks' calls disagree. Every rank raises it, and the ranks stay usable."""


class CommunicationError(RuntimeError):
    """A rank died or timed out. The `ContextParallel` refuses further calls."""
