"""Fixes an image's constants, just before the driver compiles it.

Both formats are compiled again on the user's machine, so an option costs nothing at run time, and
adds no kernel to the wheel.
"""

import re
from collections.abc import Mapping

from .._schema import abi
from . import spirv


def _values(constants: Mapping[str, int]) -> list[int]:
    if unknown := constants.keys() - set(abi.CONSTANTS):
        raise KeyError(f"abi.py declares no constant named {sorted(unknown)}")
    return [int(constants.get(name, 0)) for name in abi.CONSTANTS]


def specialise_spirv(image: bytes, constants: Mapping[str, int]) -> bytes:
    return spirv.Module(image).with_constants(_values(constants))


def specialise_ptx(
    image: bytes, constants: Mapping[str, int], group_size: int, resident_groups: int, local_bytes: int = 0
) -> bytes:
    """Fixes the constants, and caps the registers so that `resident_groups` work-groups fit on a multiprocessor.

    With `local_bytes`, that is all that is kept of the largest array in local memory. The rest serves as cache.
    """
    values = _values(constants)
    text = re.sub(r"XPUNORM_CONSTANT_(\d+)", lambda match: str(values[int(match[1])]), image.decode())
    if constants.get("native_fp8"):
        text = text.replace(".version 8.0", ".version 8.1").replace(".target sm_80", ".target sm_89")
    text = text.replace("XPUNORM_SM89", "" if constants.get("native_fp8") else "//")
    if local_bytes:
        largest = max(re.finditer(r"\.shared \.align \d+ \.b8 \S+\[(\d+)", text), key=lambda match: int(match[1]))
        text = f"{text[: largest.start(1)]}{local_bytes}{text[largest.end(1) :]}"
    bounds = f".maxntid {group_size}, 1, 1\n"
    if resident_groups:
        bounds += f".minnctapersm {resident_groups}\n"
    return re.sub(r"(\.entry [^{]*)\{", rf"\1{bounds}{{", text).encode()
