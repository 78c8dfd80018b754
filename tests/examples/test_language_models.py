"""examples/demo.py and examples/finetune.py, on a tiny model in a folder."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import time

import demo
import finetune
import huggingface_hub
import pretrained
import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory
from torch.testing import assert_close

import seqweave as sw
from tests.models.transformers.models import tiny

TEXT = "The first paragraph.\n\nA second, which is a good deal longer than the first.\n\nÉnd.\n"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny(vocab_size=384).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    (folder / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    return ["--model", str(folder), "--text", str(folder / "text")]


def on_these_ranks(example, *argv):
    """The exit status and the output, as under torchrun."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setenv("WORLD_SIZE", str(dist.get_world_size()))
        return example.main(argv), out.getvalue()


def test_the_demo_starts_its_ranks_and_reports(options):
    ids = torch.tensor([transformers.ByT5Tokenizer()(TEXT).input_ids])
    expected = tiny(vocab_size=384)(ids, labels=ids).loss.exp().item()
    command = [sys.executable, demo.__file__, *options, "--cluster", "8xH100"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and run.stdout.endswith("The results match.\n"), run.stderr
    perplexities = [float(each) for each in re.findall(r"perplexity (\S+)", run.stdout)]
    assert perplexities == pytest.approx([expected] * 2, rel=1e-4)
    alone, *ranks = map(float, re.findall(r"([\d.]+) MiB", run.stdout))
    assert len(ranks) == 2 and 0 < max(ranks) < alone


@pytest.mark.ranks(3)
def test_the_demo_fails_if_the_results_differ(options):
    enable = sw.enable_parallelism

    def spoil(model, cp, **options):
        enable(model, cp, **options)
        model.model.norm.weight *= 1.01

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sw, "enable_parallelism", spoil)
        status, output = on_these_ranks(demo, *options)
    assert dist.get_rank() > 0 or (status == 1 and "DIFFER" in output)


@pytest.mark.ranks(4)
def test_finetuning_on_a_mesh_matches_a_plain_loop(options, tmp_path):
    flags = "--tokens 60 --steps 3 --learning-rate 0.01 --data-parallel 2 --checkpoint".split()  # noqa: SIM905
    status, output = on_these_ranks(finetune, *options, *flags, "--output", str(tmp_path))
    assert status == 0
    if dist.get_rank() > 0:
        return
    first, second, third = (
        torch.tensor(transformers.ByT5Tokenizer()(each).input_ids) for each in TEXT.split("\n\n")
    )
    cut = 60 - len(first)
    rows = [(first, 0), (second[:cut], 0)], [(second[cut:], cut), (third, 0)]
    model = tiny(vocab_size=384)

    def loss_of(row):  # each document is run alone
        total = 0
        for ids, start in row:
            ids, positions = ids[None], torch.arange(start, start + len(ids))[None]
            total += model(ids, position_ids=positions, labels=ids, num_items_in_batch=1).loss
        return total / sum(len(ids) - 1 for ids, _ in row)

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(3):
        loss = sum(map(loss_of, rows)) / 2
        losses.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert list(map(float, re.findall(r"loss (\S+)", output))) == pytest.approx(losses, abs=2e-4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(saved.state_dict(), model.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_ctrl_c_leaves_no_process(options):
    command = [sys.executable, finetune.__file__, *options, "--tokens", "45", "--steps", "1000000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        assert process.stdout.readline().startswith("step 1/"), process.stderr.read()
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        _, errors = process.communicate(timeout=60)
    assert len(children) >= 2 and process.returncode == 130 and "Traceback" not in errors
    _, left = psutil.wait_procs(children, timeout=1)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the hub, with an empty download cache. Takes a function of the request."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
    yield lambda answer: huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(answer))
    )
    huggingface_hub.set_client_factory(default_client_factory)


def unreachable(request):
    raise httpx.ConnectError("no route", request=request)


@pytest.mark.parametrize("example", [demo, finetune])
@pytest.mark.parametrize(
    ("argv", "answer", "words"),
    [
        (["--tokens", "many"], unreachable, "positive integer"),
        (["--colour"], unreachable, "--colour"),
        (["--text", "missing.txt"], unreachable, "missing.txt"),
        (["--model", "no/such-model"], lambda _: httpx.Response(404), "no/such-model"),
        (["--model", "./no/such/folder"], unreachable, "./no/such/folder"),
        (["--model", "some/model"], unreachable, "cannot be reached"),
        ([], lambda _: httpx.Response(403), "answers 403"),
    ],
)
def test_a_mistake_gets_one_line(example, argv, answer, words, hub, capsys):
    hub(answer)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(example.main(argv))
    output = capsys.readouterr()
    assert not output.out and output.err.count("\n") == 1 and words in output.err


@pytest.mark.parametrize("offline", [False, True])
def test_without_the_hub_the_weights_are_random_and_it_says_so(offline, hub, capsys, monkeypatch):
    hub(unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    assert pretrained.fetch(pretrained.DEFAULT) is None
    assert "RANDOM weights" in capsys.readouterr().out
    with torch.device("meta"):
        model, _ = pretrained.load(None)
    assert model.num_parameters() == 134_515_008  # as SmolLM2-135M has
