"""Each page's Python blocks run in order on two ranks. A `text output` block is what they print."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text output\n(.*?)^```)?", re.M | re.S)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(ranks, page):
    namespace = {"__name__": __name__}
    for code, shown in BLOCK.findall(page.read_text()):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), namespace)
        assert not shown or printed.getvalue() == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_what_the_docstrings_say():
    page = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["page"]()
    assert page == (ROOT / "docs" / "reference.md").read_text(), "run `make reference`"


def test_each_message_that_the_manual_quotes_is_in_the_source():
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 10 and [each for each in quoted if each not in source] == []
