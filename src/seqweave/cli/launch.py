"""What every command shares: errors of one line, and local ranks through torch's launcher."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import uuid
from collections.abc import Callable
from typing import NoReturn

import torch
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from seqweave.errors import CommunicationError

Command = Callable[[argparse.Namespace], int]
_MOST_LOCAL_RANKS = 64


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see --help)\n")


def positive(text: str) -> int:
    """An argument type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_ranks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=positive,
        help="local ranks to start (default: one for each accelerator, at least 2); "
        "under torchrun, its ranks are used",
    )


def plainly(command: Command, arguments: argparse.Namespace) -> int:
    """The command's exit status. What the user can mend is told in one line, by one rank a host."""
    try:
        return command(arguments)
    except (ValueError, OSError, CommunicationError) as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {_one_line(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def on_ranks(command: Command, arguments: argparse.Namespace, ranks: int | None) -> int:
    """Run a module-level function on torchrun's ranks, or else on ranks started here."""
    if "WORLD_SIZE" in os.environ:
        if ranks not in (None, int(os.environ["WORLD_SIZE"])):
            raise ValueError(f"--ranks is {ranks}, but torchrun started {os.environ['WORLD_SIZE']}")
        return command(arguments)
    ranks = ranks or max(torch.accelerator.device_count(), 2)
    if ranks > _MOST_LOCAL_RANKS:
        raise ValueError(f"--ranks starts at most {_MOST_LOCAL_RANKS}; for more, use torchrun")
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    logging.disable(logging.ERROR)  # the launcher logs at length what is told below in brief
    threads = max(torch.get_num_threads() // ranks, 1)
    try:
        return max(elastic_launch(config, _work)(command, arguments, threads).values())
    except SignalException as error:  # the launcher has already ended the ranks
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        print(f"rank {rank} failed:\n{_report(failure.message)}", file=sys.stderr)
        return 1
    finally:
        logging.disable(logging.NOTSET)


def local_device() -> torch.device:
    """This rank's device, once a `ContextParallel` has selected it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _work(command: Command, arguments: argparse.Namespace, threads: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # end at once, even inside a kernel or a wait
    torch.set_num_threads(threads)
    status = plainly(command, arguments)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return status


def _report(message: object) -> object:
    return message["extraInfo"]["py_callstack"] if isinstance(message, dict) else message


def _one_line(text: str) -> str:
    return " ".join(text.split())
