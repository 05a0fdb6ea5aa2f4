"""A compiled kernel, as `ocloc disasm` describes it.

The metadata's format is in intel-graphics-compiler, `IGC/ZEBinWriter/zebin/spec/zeinfo.md`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml


class Piece(NamedTuple):
    """One entry in the data that all threads of a launch are given."""

    kind: str  # "arg_byvalue", "arg_bypointer", or something implicit such as "local_size"
    offset: int
    size: int
    argument: int
    source_offset: int  # a struct is passed as several pieces, and this is the place of one in the struct


@dataclass(frozen=True)
class Kernel:
    assembly: str
    register_bytes: int  # 32 on Arc A and Meteor Lake, and 64 on the others
    registers: int
    lanes: int  # work-items in one hardware thread
    local_bytes: int
    spill_bytes: int
    inline_bytes: int  # how much of the shared data arrives in register 1. The kernel loads the rest itself
    local_id_bytes: int  # for each thread
    pieces: tuple[Piece, ...]


def entries(ze_info: str) -> dict[str, Mapping[str, Any]]:
    """Returns each kernel's entry in a binary's `.ze_info` section, by name."""
    return {entry["name"]: entry for entry in yaml.load(ze_info, yaml.CSafeLoader)["kernels"]}


def described(assembly: str, entry: Mapping[str, Any], register_bytes: int) -> Kernel:
    """Joins a kernel's disassembly to its entry."""
    needs = entry["execution_env"]
    pieces = (
        Piece(each["arg_type"], each["offset"], each["size"], each.get("arg_index", 0), each.get("source_offset", 0))
        for each in entry["payload_arguments"]
    )
    return Kernel(
        assembly,
        register_bytes,
        registers=needs["grf_count"],
        lanes=needs["simd_size"],
        local_bytes=needs.get("slm_size", 0),
        # An array that is kept in memory costs what a spill does.
        spill_bytes=needs.get("spill_size", 0) + needs.get("private_size", 0),
        inline_bytes=needs.get("inline_data_payload_size", 0),
        local_id_bytes=sum(each["size"] for each in entry.get("per_thread_payload_arguments", ())),
        pieces=tuple(pieces),
    )
