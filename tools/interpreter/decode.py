"""Turns lines of disassembly into instructions. Each part of this line is a field of `Instruction`:

(W&~f0.1) add (16|M0) (lt)f1.0 r4.0<1>:d -r2.1<2;1,0>:d 7:w {I@2}
predicate opcode lanes condition destination sources      options
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .errors import Unknown

_LINE = re.compile(
    r"""(?:\((?P<no_mask>W)?&?(?:(?P<inverted>~)?f(?P<flag>\d\.\d)(?:\.(?P<across>any|all)(?:(?P<group>\d+)h)?)?)?\)\s*)?
    (?P<opcode>\w+)(?:\.(?P<variant>\S+))?\s*
    (?:\((?P<count>\d+)\|M(?P<first>\d+)\)\s*)?
    (?:\((?P<test>\w+)\)f(?P<result>\d\.\d)\s*)?
    (?P<operands>[^{]*)(?:\{(?P<options>.*)\})?""",
    re.VERBOSE,
)
_REGISTER = re.compile(
    r"""(?P<modifiers>(?:-|~|\(abs\)|\(sat\))*)
    (?:r\[a0\.(?P<pointer>\d+)(?:,(?P<displacement>-?\d+))?\]|(?P<file>r|acc|f|a|s|cr|ce|null)(?P<number>\d*))
    (?:\.(?:(?P<element>\d+)|mme\d|nomme))?
    (?:<(?P<region>[\d;,]+)>)?:(?P<type>\w+)""",
    re.VERBOSE,
)
_IMMEDIATE = re.compile(r"(-?(?:\d[\w.+-]*|inf|[qs]nan\(\w+\))):(\w+)")


class Register(NamedTuple):
    """An operand such as `-r2.1<2;1,0>:d`."""

    file: str  # "r" for the general registers; "indirect" for those that the address register points to
    number: int  # for an indirect one: how many bytes past the address
    element: int  # counted in the operand's type. For an indirect one: which address
    region: str  # how lanes map to elements; see `threads.lane_elements`
    type: str
    modifiers: str


class Immediate(NamedTuple):
    text: str
    type: str


Operand = Register | Immediate


class Flag(NamedTuple):
    """Where a bit for each lane is kept. `f1.1` is the high half of flag register 1."""

    register: int
    half: int


class Predicate(NamedTuple):
    flag: Flag
    inverted: bool
    across: str | None  # "any" or "all": each lane takes that of its group of lanes
    group: int


class Condition(NamedTuple):
    test: str  # such as "lt"
    flag: Flag


@dataclass(frozen=True)
class Instruction:
    text: str
    opcode: str
    variant: str  # what follows the dot, as in `math.inv`
    count: int  # of lanes
    first: int  # the first lane, which says which bits of the masks apply
    no_mask: bool  # `(W)`: lanes that have branched elsewhere run it too
    predicate: Predicate | None
    condition: Condition | None
    words: tuple[str, ...]  # the operands' text, the destination first
    options: frozenset[str]

    def operands(self) -> tuple[Register, list[Operand]]:
        """Returns the destination and the sources, of an instruction that computes."""
        destination, *sources = map(operand, self.words)
        if not isinstance(destination, Register):
            raise Unknown(f"the destination {self.words[0]}")
        return destination, sources


def operand(word: str) -> Operand:
    if found := _IMMEDIATE.fullmatch(word):
        return Immediate(*found.groups())
    if not (found := _REGISTER.fullmatch(word)):
        raise Unknown(f"the operand {word}")
    number, element = found["number"] or found["displacement"], found["element"] or found["pointer"]
    file, region = found["file"] or "indirect", found["region"] or "1"
    return Register(file, int(number or 0), int(element or 0), region, found["type"], found["modifiers"])


def _flag(text: str) -> Flag:
    return Flag(*map(int, text.split(".")))


def instruction(line: str) -> Instruction:
    text = " ".join(line.split())
    if not (found := _LINE.fullmatch(text.partition("//")[0].strip())):
        raise Unknown(f"the line `{text}`")
    count, predicate = int(found["count"] or 1), None
    if found["flag"]:
        group = int(found["group"] or count)
        predicate = Predicate(_flag(found["flag"]), bool(found["inverted"]), found["across"], group)
    return Instruction(
        text,
        found["opcode"],
        found["variant"] or "",
        count,
        int(found["first"] or 0),
        bool(found["no_mask"]),
        predicate,
        Condition(found["test"], _flag(found["result"])) if found["test"] else None,
        tuple(found["operands"].split()),
        frozenset((found["options"] or "").split(",")),
    )


def listing(assembly: str) -> tuple[list[str], dict[str, int]]:
    """Returns the instructions' lines, and for each label the index of the line that follows it."""
    lines: list[str] = []
    labels = {}
    for line in assembly.splitlines():
        if (text := line.partition("//")[0].strip()).endswith(":"):
            labels[text[:-1]] = len(lines)
        elif text:
            lines.append(line)
    return lines, labels
