"""Run Python on simulated GPUs, as in `python -m tests.sim --ranks 2 script.py`.

torch is its real CUDA build, with its own allocator, streams, checks of attention's arguments and
NCCL process group. The CPU computes the values. This shows no speed, no kernel's rounding, no race
between streams and no CUDA graph, and it is never a run on hardware.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.sim import library

NAMES = {80: "A100", 90: "H100", 100: "B200", 120: "RTX 5090"}
HERE = Path(__file__).resolve().parent
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"


def environment(sm, gpus, messages):
    native, root = library.built(), HERE.parent.parent
    inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    paths = HERE / "startup", root, root / "src", inherited.get("PYTHONPATH")
    return inherited | {
        "LD_PRELOAD": str(native),
        "PYTHONPATH": os.pathsep.join(str(each) for each in paths if each),
        # The environment has no bytecode, and each rank would compile torch's Python anew.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(native.parent.with_name("bytecode")),
        "SIM_SM": str(sm),
        "SIM_NAME": NAMES[sm],
        "SIM_GPUS": str(gpus),
        "SIM_MESSAGES": messages,
        "TRITON_INTERPRET": inherited.get("TRITON_INTERPRET", "1"),
        "TRITON_LIBCUDA_PATH": str(native.parent),
        # Nothing that was built or tuned here may reach a real GPU.
        "TRITON_CACHE_DIR": str(native.parent / f"triton-sm{sm}"),
        "TORCHINDUCTOR_CACHE_DIR": str(native.parent / f"inductor-sm{sm}"),
        "CUTE_DSL_ARCH": f"sm_{sm}{'a' * (sm > 80)}",
        "OMP_NUM_THREADS": inherited.get("OMP_NUM_THREADS", "1"),
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=__doc__)
    parser.add_argument("--sm", type=int, choices=NAMES, default=90, help="default: %(default)s")
    parser.add_argument("--gpus", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--ranks", type=int, help="start this many with torchrun")
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    launcher = [*TORCHRUN, "--nproc-per-node", str(given.ranks)] if given.ranks else []
    command = [sys.executable, *launcher, *["-m"] * given.module, given.program, *given.arguments]
    gpus = f"{NAMES[given.sm]}s (sm{given.sm})"
    print(f"SIMULATED {gpus}: no GPU takes part, so times mean nothing.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as messages:
        variables = environment(given.sm, given.gpus, messages)
        return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
