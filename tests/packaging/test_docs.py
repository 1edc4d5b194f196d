"""Every Python block of the README and the manual runs: one namespace a page, top to bottom."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
CANNOT_RUN = ("<!-- needs a GPU -->", "<!-- fragment -->")
OPTIONAL = ("torch", "ml_dtypes", "pandas", "polars", "sklearn", "xarray", "distributed")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def runnable_blocks(text):
    """Each block's source, padded so that a traceback gives the page's own line numbers."""
    for block in BLOCK.finditer(text):
        if not text[: block.start()].rstrip().endswith(CANNOT_RUN):
            yield "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])


def test_only_marked_blocks_are_left_out():
    text = "```python\na\n```\n<!-- fragment -->\n```python\nb\n```\n```sh\nc\n```\n"
    assert list(runnable_blocks(text + "  ```python\n  d\n  ```\n")) == ["\na\n", "\n" * 11 + "d\n"]


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for source in runnable_blocks(page.read_text(encoding="utf-8")):
        for module in OPTIONAL:
            if re.search(rf"^\s*(import|from) .*\b{module}\b", source, re.MULTILINE):
                pytest.importorskip(module)
        exec(compile(source, str(page), "exec"), namespace)


@each_page
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
