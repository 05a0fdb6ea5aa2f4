"""Finds and runs the examples in the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page, stand_ins=()):
    """Runs them in order, with each model's name in `stand_ins` replaced. Returns the names that they define."""
    names = {}
    for example in examples(page):
        for name in stand_ins:
            example = example.replace(name, stand_ins[name])
        exec(example, names)
    return names
