"""Build the library that takes the place of CUDA's runtime, its driver and NCCL."""

import hashlib
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

NAME = "libcuda.so.1"  # what torch and Triton look for
_PACKAGES = Path(sysconfig.get_path("purelib"))
_TRITON = _PACKAGES / "triton/backends/nvidia"
_SOURCES = sorted(Path(__file__).with_name("native").glob("*.c"))
_HEADERS = _PACKAGES / "nvidia/cu13/include", _PACKAGES / "nvidia/nccl/include", _TRITON / "include"
_TORCH = [
    _PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")
]
_RUNTIME = r"cuda[A-Z]\w+|__cuda(?:Launch|GetKernel|Push|Pop)\w*"
_REAL_NCCL = {"ncclGetVersion", "ncclGetErrorString"}
_INVALID_USAGE = 5  # an ncclResult_t


def built():
    """Its path, in the Python environment whose torch it was built for."""
    if not _TORCH[0].exists():
        sys.exit("the simulator needs torch's CUDA build; `make test-sim` installs it")
    inputs = [each.read_bytes() for each in (*_SOURCES, Path(__file__))]
    digest = hashlib.sha256(b"".join(inputs) + b"%d" % _TORCH[0].stat().st_size).hexdigest()
    library = Path(sys.prefix, "simulator", digest[:12], NAME)
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            defaults, draft = Path(folder, "defaults.c"), Path(folder, NAME)
            defaults.write_text(_defaults())
            flags = "-O1", "-shared", "-fPIC", f"-Wl,-soname,{NAME}", *(f"-I{h}" for h in _HEADERS)
            subprocess.run(["gcc", *flags, *_SOURCES, defaults, "-ldl", "-o", draft], check=True)
            draft.rename(library)
    return library


def _defaults():
    """C for every call that torch and Triton may make. A definition in `native/` wins."""
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *_TORCH], text=True)
    driver = {"cuInit", "cuLaunchKernel"}
    driver.update(re.findall(r"\bcu[A-Z][A-Za-z]+", (_TRITON / "driver.c").read_text()))
    succeeding = {*re.findall(rf" ({_RUNTIME})", imported), *driver, *(f"{n}_v2" for n in driver)}
    refusing = set(re.findall(r" (nccl\w+)", imported)) - _REAL_NCCL
    results = dict.fromkeys(succeeding, 0) | dict.fromkeys(refusing, _INVALID_USAGE)
    return "".join(
        f"__attribute__((weak)) int {name}(void) {{ return {result}; }}\n"
        for name, result in results.items()
    )
