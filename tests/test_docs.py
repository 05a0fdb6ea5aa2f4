"""The examples in the manual run, and its figures are those of the results files."""

import re
from pathlib import Path

import pytest

from tools import performance_page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page):
    names = {}
    for example in examples(page):
        exec(example, names)
    assert names.keys() & {"xpunorm", "ipex"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_performance_page_is_current():
    assert performance_page.render() == performance_page.PAGE.read_text()
