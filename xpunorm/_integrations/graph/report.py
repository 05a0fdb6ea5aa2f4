"""What a rewrite did and what a call ran, for `xpunorm.fusions`."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from torch.fx import Node

from .. import reasons

_SOURCE_LINE = re.compile(r'File "([^"]+)", line (\d+)')
_ROOT = re.compile(r"^(getattr\()*[LG]\['\w+'\](\[\d+\])?")
_WORD = re.compile(r"\w+")
_NO_GRAPH = "no traced graph ran"


class FusionReport(NamedTuple):
    """What was fused in one call of a model, and what was not. It prints as a summary."""

    fused: dict[str, int]  # the name of one of our functions -> how many calls of it the model makes
    skipped: dict[str, str]  # the place of a norm or a rotation that runs as it did -> why
    breaks: dict[str, str] = {}  # the place of a graph break, or of code that ran uncompiled -> why  # noqa: RUF012
    linears: dict[str, str] = {}  # the place of a linear that cannot take the decoding kernel -> why  # noqa: RUF012
    replay: str | None = _NO_GRAPH  # None if a graph was replayed, or else why none was

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.fused.items()) or "nothing fused"
        text = f"FusionReport: {counts}; {len(self.skipped)} skipped{''.join(reasons.lines(self.skipped))}"
        lists = {"Graph breaks and uncompiled code": self.breaks, "Linears that miss the decoding kernel": self.linears}
        text += "".join(f"\n{title}:{''.join(reasons.lines(found))}" for title, found in lists.items() if found)
        return f"{text}\n{'Replayed as a graph' if self.replay is None else f'Not replayed: {self.replay}'}"


def combined(reports: list[FusionReport]) -> FusionReport:
    counts = sum((Counter(each.fused) for each in reports), Counter[str]())
    skipped, breaks, linears = (
        {place: why for each in reports for place, why in getattr(each, field).items()}
        for field in ("skipped", "breaks", "linears")
    )
    whys = [_NO_GRAPH, *(each.replay for each in reports if each.replay != _NO_GRAPH)]
    return FusionReport(dict(counts.most_common()), skipped, breaks, linears, None if None in whys else whys[-1])


class _Call(threading.local):
    reports: list[FusionReport] | None = None  # None unless `fusions` is making the call
    is_inside_a_graph = False


_call = _Call()


@contextlib.contextmanager
def collecting() -> Iterator[list[FusionReport]]:
    outer, _call.reports = _call.reports, []
    try:
        yield _call.reports
    finally:
        _call.reports = outer


def is_collecting() -> bool:
    return _call.reports is not None


def note(found: FusionReport) -> None:
    if _call.reports is not None:
        _call.reports.append(found)


def note_break(place: str, why: str | None) -> None:
    """Notes that a part of an optimised model runs without its trace."""
    note(FusionReport({}, {}, {place: f"it runs patched, since {why}"}, replay=why))


@contextlib.contextmanager
def inside_a_graph() -> Iterator[None]:
    outer, _call.is_inside_a_graph = _call.is_inside_a_graph, True
    try:
        yield
    finally:
        _call.is_inside_a_graph = outer


def is_inside_a_graph() -> bool:
    return _call.is_inside_a_graph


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
