"""Start a function of a test module as a user's script: new processes, and a real exit."""

import importlib
import os
import subprocess
import sys

from tests.sim.__main__ import TORCHRUN


def run(function, ranks=2, **variables):
    """Gives all that the ranks wrote to stderr."""
    launcher = [*TORCHRUN, "--nproc-per-node", str(ranks)] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", __name__, function.__module__, function.__name__]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert not ended.returncode, ended.stderr
    return ended.stderr


if __name__ == "__main__":
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()
