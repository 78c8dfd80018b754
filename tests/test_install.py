"""The package as a user gets it: outside the checkout, beside torch and rich alone."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import seqweave

ROOT = Path(__file__).parent.parent


def run(*command, **keywords):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **keywords).stdout


def link_with_requirements(name, folder):
    """Lend an installed distribution to the new environment, which spares a large download."""
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_with_requirements(requirement.name, folder)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_verifies(tmp_path, source):
    project, environment = tmp_path / "project", tmp_path / "environment"
    shutil.copytree(
        ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        (requirement,) = (project / "dist").glob("*.whl")
    else:
        for words in (
            "init",
            "add .",
            "-c user.name=t -c user.email=t@example.invalid commit -m t",
        ):
            run("git", *words.split(), cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    for name in ("torch", "rich", "setuptools"):
        link_with_requirements(name, packages)
    python = environment / "bin" / "python"
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    pip = sys.executable, "-m", "pip", "--python", python
    # If pip resolved the dependencies, it could write another torch through the links.
    run(*pip, "install", "--no-index", "--no-deps", "--no-build-isolation", requirement, **outside)

    assert (packages / "seqweave" / "py.typed").exists()
    assert not [
        name for name in ("transformers", "diffusers", "numpy") if (packages / name).exists()
    ]
    if source == "wheel":
        report = run(environment / "bin" / "seqweave", "verify", "--ranks", "2", **outside)
    else:
        torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        report = run(python, *torchrun.split(), "-m", "seqweave", "verify", **outside)
    assert "ring 2" in report and report.endswith(" passed, 0 failed\n")


def test_only_the_designed_names_are_exported():
    designed = """
        Attention Backend BlockSparse Causal Cluster CommunicationError ContextParallel
        ContextParallelConfig Documents Gather Joint KeyPadding Layout Mask MaskFunction
        RankMismatchError SlidingWindow Spans Split attention attention_backend available_backends
        check_model context_parallel disable_parallelism enable_parallelism halo register_backend
        scan serve set_attention_backend shard_cache token_wise
    """
    assert sorted(seqweave.__all__) == designed.split()


def test_no_two_classes_or_files_share_a_name():
    files = [file for file in ROOT.glob("src/**/*.py") if not file.stem.startswith("__")]
    classes = [name for f in files for name in re.findall(r"^class (\w+)", f.read_text(), re.M)]
    for names in (classes, [file.stem for file in files if file.parent.name != "_torch"]):
        assert [name for name, count in Counter(names).items() if count > 1] == []


def test_torchs_private_names_are_reached_through_one_package():
    members = [
        name for name in dir(torch.nn.Module()) + dir(torch.Tensor) if re.match("_[a-z]", name)
    ]
    private = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._\w+\.default"
        rf'|(?<!self)[."]({"|".join(members)})\b'
    )
    files = [file for file in ROOT.glob("src/**/*.py") if private.search(file.read_text())]
    assert {file.parent.name for file in files} == {"_torch"}


def test_values_schedules_and_backends_know_nothing_of_processes():
    # import-linter cannot forbid a part of another package.
    parts = "layouts", "masks", "schedule", "backends"
    files = [file for part in parts for file in ROOT.glob(f"src/*/{part}/**/*.py")]
    uses = re.compile(r"^\s*(import|from) .*\bdistributed\b", re.M)
    assert files and [file.name for file in files if uses.search(file.read_text())] == []
