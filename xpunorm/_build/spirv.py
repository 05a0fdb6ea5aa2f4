"""Just enough of the SPIR-V binary format to check an image, to annotate it and to fix its constants."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

_HEADER_WORDS = 5
_OP_EXECUTION_MODE, _OP_TYPE_FLOAT, _OP_CONSTANT, _OP_SPEC_CONSTANT, _OP_DECORATE = 16, 22, 43, 50, 71
_OP_ENTRY_POINT, _OP_TYPE_VECTOR, _OP_FUNCTION, _OP_VARIABLE, _OP_FLOAT_CONVERT = 15, 23, 54, 59, 115
# What moves a value, or its bits, without computing with it: shuffles and composites, a copy, integer
# conversions, a bit cast, a select, shifts and bitwise operations, and a phi.
_MOVES = {*range(77, 84), 113, 114, 124, 169, *range(194, 201), 245}
_MODE_SUB_GROUP_SIZE = 35
_DECORATION_SPEC_ID, _DECORATION_LINKAGE, _DECORATION_USER_SEMANTIC = 1, 41, 5635
_VERSION_1_4 = 0x10400
_LINKAGE_IMPORT = 1


def _instructions(words: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    at = 0
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, list(words[at + 1 : at + length])
        at += length


def _text(text: str) -> list[int]:
    return list(array("I", text.encode().ljust(len(text) // 4 * 4 + 4, b"\0")))


class Module:
    """An image, as the instructions before its first function and the unparsed rest."""

    def __init__(self, image: bytes) -> None:
        words = array("I", image)
        self._header = words[:_HEADER_WORDS]
        self._preamble = list(takewhile(lambda each: each[0] != _OP_FUNCTION, _instructions(words[_HEADER_WORDS:])))
        self._functions = words[_HEADER_WORDS + sum(1 + len(operands) for _, operands in self._preamble) :]

    def _operands(self, wanted: int) -> Iterator[list[int]]:
        return (operands for opcode, operands in self._preamble if opcode == wanted)

    @property
    def sub_group_size(self) -> int | None:
        modes = self._operands(_OP_EXECUTION_MODE)
        return next((mode[2] for mode in modes if mode[1] == _MODE_SUB_GROUP_SIZE), None)

    @property
    def holds_double(self) -> bool:
        return any(operands[1] == 64 for operands in self._operands(_OP_TYPE_FLOAT))

    @property
    def rounds_through_float16(self) -> bool:
        """Whether it converts a value to float16 and back. Intel's compiler before 2.38 removes such a pair."""
        halves = {kind for kind, bits, *_ in self._operands(_OP_TYPE_FLOAT) if bits == 16}
        halves |= {kind for kind, element, _ in self._operands(_OP_TYPE_VECTOR) if element in halves}
        narrowed: set[int] = set()
        for opcode, operands in _instructions(self._functions):  # operands: the type, the result, its sources
            if opcode == _OP_FLOAT_CONVERT and operands[0] in halves:
                narrowed.add(operands[1])
            elif opcode == _OP_FLOAT_CONVERT and operands[2] in narrowed:
                return True
            elif opcode in _MOVES and narrowed.intersection(operands[2:]):
                narrowed.add(operands[1])
        return False

    @property
    def imports(self) -> list[str]:
        """What the image needs from outside, apart from the built-in variables."""
        names = (
            array("I", decoration[2:-1]).tobytes().rstrip(b"\0").decode()
            for decoration in self._operands(_OP_DECORATE)
            if decoration[1] == _DECORATION_LINKAGE and decoration[-1] == _LINKAGE_IMPORT
        )
        return [name for name in names if not name.startswith("__spirv_BuiltIn")]

    def with_constants(self, values: Iterable[int]) -> bytes:
        """Returns the image with specialisation constant i turned into the plain constant `values[i]`."""
        by_index = list(values)
        fixed = {d[0]: by_index[d[2]] for d in self._operands(_OP_DECORATE) if d[1] == _DECORATION_SPEC_ID}
        preamble = []
        for opcode, operands in self._preamble:
            if opcode == _OP_DECORATE and operands[1] == _DECORATION_SPEC_ID:
                continue
            if opcode == _OP_SPEC_CONSTANT:
                opcode, operands = _OP_CONSTANT, [*operands[:2], fixed[operands[1]]]
            preamble.append((opcode, operands))
        return self._image(self._header, preamble)

    def annotated(self, entry: str, text: str) -> bytes:
        """Returns the image with that text on its kernel.

        That takes version 1.4, whose entry points list every variable.
        """
        header, preamble = self._header[:], self._preamble[:]
        header[1], opcodes = _VERSION_1_4, [opcode for opcode, _ in preamble]
        model, kernel, *_ = preamble[at := opcodes.index(_OP_ENTRY_POINT)][1]
        variables = [operands[1] for operands in self._operands(_OP_VARIABLE)]
        preamble[at] = (_OP_ENTRY_POINT, [model, kernel, *_text(entry), *variables])
        preamble.insert(opcodes.index(_OP_DECORATE), (_OP_DECORATE, [kernel, _DECORATION_USER_SEMANTIC, *_text(text)]))
        return self._image(header, preamble)

    def _image(self, header: Iterable[int], preamble: Iterable[tuple[int, list[int]]]) -> bytes:
        words = (word for opcode, operands in preamble for word in ((len(operands) + 1) << 16 | opcode, *operands))
        return (array("I", [*header, *words]) + self._functions).tobytes()
