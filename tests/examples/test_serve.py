"""examples/serve.py on two ranks, over HTTP on the loopback interface."""

import contextlib
import http.client
import io
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tests.models.test_pipelines import with_text_encoder

SCRIPT = Path(__file__).parents[2] / "examples" / "serve.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(folder):
    port, shared = free_port(), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, "--model", folder, "--port", str(port)]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": n}) for n in "01"]
    try:
        while all(each.poll() is None for each in ranks):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield port, ranks
    finally:
        for each in ranks:
            each.kill()
            each.wait()


def post(port, order, hang_up=False):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
        link.request("POST", "/render", json.dumps(order), {"content-type": "application/json"})
        if hang_up:
            return time.sleep(0.1)
        answer = link.getresponse()
        return answer.status, answer.read()


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_good_bad_and_cancelled_requests_leave_memory_flat(count, tmp_path):
    alone, draw, resident = with_text_encoder()[0], random.Random(0), []
    alone.save_pretrained(tmp_path)
    with running(tmp_path) as (port, ranks):
        for at in range(count):
            order = {"prompt": f"w{draw.randint(2, 40)}", "num_inference_steps": 2}
            order |= {name: 16 * draw.randint(1, 4) for name in ("height", "width")}
            order |= {"num_frames": draw.choice([1, 5, 9])}
            if at % 10 == 3:
                assert post(port, order | {"num_frames": -1})[0] == 422
                assert post(port, order | {"height": 7})[0] == 400
            if at % 10 == 7:
                post(port, order | {"num_inference_steps": 1000}, hang_up=True)
            status, content = post(port, order | {"seed": at})
            assert status == 200
            if at % 10 in (3, 7):
                frames = alone(**order, generator=torch.Generator().manual_seed(at)).frames[0]
                assert np.abs(np.load(io.BytesIO(content)) - frames * 255).max() < 0.6
            resident.append([psutil.Process(each.pid).memory_info().rss for each in ranks])
        growth = np.array(resident[-1]) - np.array(resident[count // 2])
        assert growth.max() < 40 * 2**20, growth
        ranks[0].send_signal(signal.SIGINT)
        assert all(each.wait(30) is not None for each in ranks)


@pytest.mark.slow
def test_a_rank_that_dies_is_reported_to_the_one_that_waits(tmp_path):
    with_text_encoder()[0].save_pretrained(tmp_path)
    with running(tmp_path) as (_, ranks):
        ranks[0].kill()
        assert ranks[1].wait(30) == 1
