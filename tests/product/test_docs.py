"""Every snippet of the manual runs, and shows what the code really does."""

import doctest
import re

import pytest

import fastexec
from fastexec.options import PREFIX, Options
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks(page):
    if "from torchao" in page.read_text():
        pytest.importorskip("torchao")
    scope = {"__name__": "docs"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), scope)
    assert scope["fastexec"] is fastexec


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "pycon")], ids=lambda page: page.name)
def test_transcripts(page):
    test = doctest.DocTestParser().get_doctest("\n".join(blocks(page, "pycon")), {}, page.name, page.name, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text) if not (page.parent / link).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)(?=`| ARGS|  )", text, re.MULTILINE)) <= set(targets)


def test_the_api_page_has_every_public_name_and_option():
    text = (ROOT / "docs" / "api.md").read_text() + (ROOT / "docs" / "custom-ops.md").read_text()
    assert [name for name in fastexec.__all__ if name not in text] == []
    for name, default in vars(Options()).items():
        assert f"| `{PREFIX}{name}` | `{default}` |" in text
