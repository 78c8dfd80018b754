"""Two hosts on one machine: network namespaces joined by a veth pair."""

import contextlib
import os
import subprocess
from dataclasses import dataclass

INTERFACE = "wire"


class Unavailable(RuntimeError):
    """This machine or user may not make network namespaces."""


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    def command(self, *words):
        """A command line that runs on this host, under its own host name."""
        enter = "ip", "netns", "exec", self.name, "unshare", "--uts"
        rename = "sh", "-c", 'hostname "$0" && exec "$@"', self.name
        return [*enter, *rename, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}", *words]

    def cut(self):
        _run("ip", "-n", self.name, "link", "set", INTERFACE, "down")


@contextlib.contextmanager
def two_hosts(megabits=None):
    """Each direction of the link carries `megabits` a second, or is not limited."""
    first, second = hosts = [Host(f"seqweave{os.getpid()}-{n}", f"10.77.0.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            _run("ip", "netns", "add", host.name)
            undo.callback(_run, "ip", "netns", "delete", host.name)
        peer = "peer", "name", INTERFACE, "netns", second.name
        _run("ip", "-n", first.name, "link", "add", "name", INTERFACE, "type", "veth", *peer)
        for host in hosts:
            _run("ip", "-n", host.name, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            _run("ip", "-n", host.name, "link", "set", "lo", "up")
            _run("ip", "-n", host.name, "link", "set", INTERFACE, "up")
            if megabits:
                shape = "tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "200ms"
                _run("tc", "-n", host.name, "qdisc", "add", "dev", INTERFACE, "root", *shape)
            _run(*host.command("true"))
        yield hosts


def _run(*words):
    try:
        subprocess.run(words, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        raise Unavailable(f"`{' '.join(words)}` failed: {str(reason).strip()}") from error
