"""Persistent gloo workers that run a test's body on every rank, since a fresh rank is slow."""

import importlib
import multiprocessing
import os
import re
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def _own_frames(report):
    return re.sub(r'  File "[^"]*site-packages.*\n(    .*\n)*', "", report)


def _serve(rank, pipe):
    torch.set_num_threads(1)
    world = None
    while True:
        try:
            wanted, module, name, keywords = pipe.recv()
        except EOFError:
            return
        try:
            if wanted != world:
                if dist.is_initialized():
                    dist.destroy_process_group()
                size, path = world = wanted
                dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(**keywords)
            pipe.send(None)
        except BaseException:
            pipe.send(_own_frames(traceback.format_exc()))


class Pool:
    def __init__(self):
        self.workers = []
        self.world = None
        self.folder = tempfile.TemporaryDirectory()

    def run(self, size, function, keywords):
        """Call the function on a world of `size` ranks, and fail if it fails on any."""
        while len(self.workers) < size:
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(len(self.workers), theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        if self.world is None or self.world[0] != size:
            self.world = size, os.path.join(self.folder.name, str(time.monotonic_ns()))
        pending = {pipe: rank for rank, (_, pipe) in enumerate(self.workers[:size])}
        failures = {}
        try:
            for pipe in pending:
                pipe.send((self.world, function.__module__, function.__name__, keywords))
            # After one rank fails, the others may be waiting for it.
            while pending and (ready := wait(pending, timeout=2 if failures else None)):
                for pipe in ready:
                    rank = pending.pop(pipe)
                    try:
                        if failure := pipe.recv():
                            failures[rank] = failure
                    except EOFError:
                        failures[rank] = "the process died"
        finally:
            if pending or failures:
                self.stop()
        if failures:
            rank, failure = next(iter(failures.items()))
            raise AssertionError(f"ranks {sorted(failures)} failed; first rank {rank}:\n{failure}")

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers, self.world = [], None
