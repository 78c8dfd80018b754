"""Exact context-parallel attention for PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

from seqweave.cli import backends, bench, plan, verify
from seqweave.cli.launch import Parser, plainly

COMMANDS = {"verify": verify, "bench": bench, "plan": plan, "backends": backends}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="seqweave", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    return plainly(COMMANDS[arguments.command].run, arguments)
