"""What a rewrite did, for `xpunorm.fusions`."""

import re
from collections import Counter
from pathlib import PurePath
from typing import NamedTuple

from torch.fx import Node

from .. import reasons

_SOURCE_LINE = re.compile(r'File "([^"]+)", line (\d+)')
_ROOT = re.compile(r"^(getattr\()*[LG]\['\w+'\](\[\d+\])?")
_WORD = re.compile(r"\w+")


class FusionReport(NamedTuple):
    """What was fused in one call of a model, and what was not. It prints as a summary."""

    fused: dict[str, int]  # the name of one of our functions -> how many calls of it the model makes
    skipped: dict[str, str]  # the place of a norm or a rotation that runs as it did -> why
    linears: dict[str, str] = {}  # the place of a linear that cannot take the decoding kernel -> why  # noqa: RUF012

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.fused.items()) or "nothing fused"
        text = f"FusionReport: {counts}; {len(self.skipped)} skipped{''.join(reasons.lines(self.skipped))}"
        slow = f"\nLinears that cannot take the decoding kernel:{''.join(reasons.lines(self.linears))}"
        return text + slow if self.linears else text


def combined(reports: list[FusionReport]) -> FusionReport:
    counts = sum((Counter(each.fused) for each in reports), Counter[str]())
    skipped = {place: why for each in reports for place, why in each.skipped.items()}
    linears = {place: why for each in reports for place, why in each.linears.items()}
    return FusionReport(dict(counts.most_common()), skipped, linears)


def take_place(node: Node, old: Node) -> None:
    """Makes `place` say of the node what it says of the old one."""
    node.meta.update({key: old.meta[key] for key in ("nn_module_stack", "stack_trace") if key in old.meta})


def place(node: Node) -> str:
    """Names a node's place, such as "layers.0.norm (model.py:12)", from the module that the graph began in."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = _WORD.findall(_ROOT.sub("", paths[-1])) if paths else []
    module = ".".join(word for word in words if word not in ("_modules", "__dict__", "_orig_mod"))
    lines = _SOURCE_LINE.findall(node.meta.get("stack_trace") or "")
    source = f"{PurePath(lines[-1][0]).name}:{lines[-1][1]}" if lines else node.name
    return f"{module} ({source})" if module else source
