"""The backends that `verify` and `bench` go through."""

from seqweave.backends import registry
from seqweave.backends.protocol import Backend, Request


def usable_backends(request: Request) -> dict[str, Backend]:
    """Each kernel that takes the request under any strategy, by the first of its names."""
    found: dict[Backend, str] = {}
    for name in registry.available_backends():
        try:
            found.setdefault(registry.choose(name, request), name)
        except ValueError:
            continue
    return {name: backend for backend, name in found.items() if backend.has_lse}
