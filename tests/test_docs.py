"""The examples in the manual run, its links lead somewhere, and its figures are those of the results files."""

import re

import pytest
import torch
from manual import PAGES, ROOT, examples, run_examples

from tools import performance_page

GUIDES = ("README.md", "chat.md", "finetune.md", "images.md")  # which load models, and are in test_guides.py


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p.name not in GUIDES], ids=lambda page: page.name)
def test_examples(page):
    assert run_examples(page).keys() & {"xpunorm", "ipex"}


@pytest.mark.parametrize("leading", [(5,), (1, 5), (2, 5)], ids=str)
@pytest.mark.parametrize("heads", [3, 5])
def test_the_recipe_for_ligers_rope_takes_each_shape_of_table(leading, heads):
    q, k, (cos, sin) = torch.randn(2, heads, 5, 8), torch.randn(2, 1, 5, 8), torch.randn(2, *leading, 8)
    wanted = [x * cos.unsqueeze(-3) + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin.unsqueeze(-3) for x in (q, k)]
    torch.testing.assert_close(run_examples(ROOT / "docs" / "migrating.md")["rotary_pos_emb"](q, k, cos, sin), wanted)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_figures_are_current():
    assert performance_page.render() == performance_page.PAGE.read_text()
    assert performance_page.with_headline(readme := performance_page.README.read_text()) == readme
