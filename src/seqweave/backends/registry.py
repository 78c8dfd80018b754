"""Find the backend for a call."""

import difflib

from seqweave.backends.cpu_flash import CpuFlash
from seqweave.backends.math import Math
from seqweave.backends.protocol import Backend, Request

_backends: dict[str, Backend] = {backend.name: backend for backend in (CpuFlash(), Math())}


def register_backend(backend: Backend) -> None:
    _backends[backend.name] = backend


def available_backends() -> list[str]:
    return list(_backends)


def check_name(name: object) -> None:
    if name != "auto" and name not in _backends:
        nearest = difflib.get_close_matches(str(name), ["auto", *_backends], n=1, cutoff=0)
        raise ValueError(f"unknown backend {name!r}; did you mean {nearest[0]!r}?")


def refusal(backend: Backend, request: Request) -> str | None:
    for needed, taken, reason in (
        (request.bias, backend.takes_bias, "it takes no tensor or function as a mask"),
        (request.softcap, backend.takes_softcap, "it has no softcap"),
        (request.dropout, backend.takes_dropout, "it has no dropout that backward can replay"),
        (request.gradients, type(backend).backward is not Backend.backward, "it has no backward"),
    ):
        if needed and not taken:
            return reason
    return backend.refusal(request)


def choose(name: str, request: Request) -> Backend:
    check_name(name)
    if name == "auto":
        return next(each for each in _backends.values() if not refusal(each, request))
    if reason := refusal(_backends[name], request):
        others = [each.name for each in _backends.values() if not refusal(each, request)]
        raise ValueError(f"backend {name!r} cannot run this call: {reason}. These can: {others}")
    return _backends[name]
