"""Just enough of the SPIR-V binary format to check an image and to fix its constants."""

from array import array
from collections.abc import Iterable, Iterator

_HEADER_WORDS = 5
_OP_EXECUTION_MODE, _OP_TYPE_FLOAT, _OP_CONSTANT, _OP_SPEC_CONSTANT, _OP_DECORATE = 16, 22, 43, 50, 71
_OP_FUNCTION = 54
_MODE_SUB_GROUP_SIZE = 35
_DECORATION_SPEC_ID, _DECORATION_LINKAGE = 1, 41
_LINKAGE_IMPORT = 1


class Module:
    """An image, as the instructions before its first function and the unparsed rest."""

    def __init__(self, image: bytes) -> None:
        words = array("I", image)
        self._header = words[:_HEADER_WORDS]
        self._preamble: list[tuple[int, list[int]]] = []
        at = _HEADER_WORDS
        # An instruction's first word holds its length above its opcode.
        while (opcode := words[at] & 0xFFFF) != _OP_FUNCTION:
            length = words[at] >> 16
            self._preamble.append((opcode, words[at + 1 : at + length].tolist()))
            at += length
        self._functions = words[at:]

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
    def imports(self) -> list[str]:
        """What the image needs from outside, apart from the built-in variables."""
        names = (
            array("I", decoration[2:-1]).tobytes().rstrip(b"\0").decode()
            for decoration in self._operands(_OP_DECORATE)
            if decoration[1] == _DECORATION_LINKAGE and decoration[-1] == _LINKAGE_IMPORT
        )
        return [name for name in names if not name.startswith("__spirv_BuiltIn")]

    def with_constants(self, values: Iterable[int]) -> bytes:
        """The image with specialisation constant i turned into the plain constant `values[i]`."""
        by_index = list(values)
        fixed = {d[0]: by_index[d[2]] for d in self._operands(_OP_DECORATE) if d[1] == _DECORATION_SPEC_ID}
        words = self._header[:]
        for opcode, operands in self._preamble:
            if opcode == _OP_DECORATE and operands[1] == _DECORATION_SPEC_ID:
                continue
            if opcode == _OP_SPEC_CONSTANT:
                opcode, operands = _OP_CONSTANT, [*operands[:2], fixed[operands[1]]]
            words.extend([(len(operands) + 1) << 16 | opcode, *operands])
        return (words + self._functions).tobytes()
