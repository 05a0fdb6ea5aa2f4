"""Compiles an image with Intel's offline compiler, and reads the machine code that it makes."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from xpunorm._build import paths
from xpunorm._build.toolchain import BuildError, run

from . import debian

STUB = "Intel_Symbol_Table_Void_Program"  # the compiler adds a kernel of this name to some binaries


@cache
def command() -> tuple[str, ...]:
    if named := os.environ.get("OCLOC"):
        return (named,)
    try:
        program = max(path for path in (debian.root() / "bin").glob("ocloc*") if not path.is_symlink())
    except BuildError as error:
        raise BuildError(f"{error}; install ocloc 26 or later, and name it with OCLOC") from None
    return (*debian.loader(), str(program))


@cache
def version() -> str:
    return run(*command(), "--version").strip()


@dataclass(frozen=True)
class MachineCode:
    error: str = ""
    simd: int = 0
    registers: int = 0
    spill_bytes: int = 0
    local_bytes: int = 0
    load_bytes: int = 0  # the widest access to global memory, for each lane
    wide_loads: int = 0  # how many times 16 bytes a lane reads, in accesses of at least that size
    store_bytes: int = 0
    dpas: int = 0
    loop: tuple[int, int, int, int, int] = (0, 0, 0, 0, 0)  # the fields of a Loop


class Loop(NamedTuple):
    """The counts of a kernel's loop that multiplies matrices."""

    instructions: int
    dpas: int
    block_loads: int
    local_accesses: int
    barriers: int


def _multiplying_loop(assembly: str) -> Loop:
    """Counts the instructions of the main loop, which is the innermost loop around the first `dpas`."""
    # Panther Lake's listing names a block load only in its comment.
    code = re.sub(r"send\.ugm.*//.*\b(load_block2d\.)", r"\1", assembly)
    lines = [text for line in code.splitlines() if (text := line.partition("//")[0].strip())]
    products = [at for at, line in enumerate(lines) if re.search(r"\bdpas\.", line)]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    spans = [
        (labels[target], at + 1)
        for at, line in enumerate(lines)
        if products and at > products[-1] and re.search(r"\b(jmpi|goto(\.b)?|while)\b", line)
        for target in line.split()
        if labels.get(target, at) < products[0]
    ]
    first, end = min(spans, key=lambda span: span[1] - span[0], default=(0, 0))
    body = [line for line in lines[first:end] if not line.endswith(":")]
    patterns = ("", r"\bdpas\.", r"\bload_block2d\.", r"\.slm\b", r"\bsync\.bar\b")
    return Loop(*(sum(bool(re.search(pattern, line)) for line in body) for pattern in patterns))


def _accesses(assembly: str, verb: str) -> list[int]:
    # `(W)` marks an access by the whole thread, as of the arguments; those say nothing of the rows.
    accesses = re.findall(rf"^(?!\(W).*\b{verb}\.ugm\.d(\d+)(?:u32)?(?:x(\d+))?\.a64", assembly, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in accesses]


def _read(folder: Path) -> MachineCode:
    # Beside the kernel there may be a stub, and an earlier attempt that the compiler threw away.
    info = next(folder.glob("*.zeinfo")).read_text()
    info = next(kernel for kernel in info.split("\n  - name:")[1:] if STUB not in kernel)
    attempts = (path.read_text() for path in sorted(folder.glob("*.asm"), key=lambda path: -path.stat().st_mtime_ns))
    assembly = next(text for text in attempts if f"//.kernel {STUB}" not in text)

    def number(pattern: str, text: str) -> int:
        return int(found[1]) if (found := re.search(pattern, text)) else 0

    return MachineCode(
        simd=number(r"simd_size:\s+(\d+)", info),
        registers=number(r"grf_count:\s+(\d+)", info),
        # An array that is kept in memory costs what a spill does. Flags spill to registers, which is harmless.
        spill_bytes=max(number(r"//\.spill size (\d+)", assembly), number(r"spill_size:\s+(\d+)", info))
        + number(r"private_size:\s+(\d+)", info),
        local_bytes=number(r"slm_size:\s+(\d+)", info),
        load_bytes=max(_accesses(assembly, "load"), default=0),
        wide_loads=sum(size // 16 for size in _accesses(assembly, "load")),
        store_bytes=max(_accesses(assembly, "store"), default=0),
        dpas=len(re.findall(r"\bdpas\.", assembly)),
        loop=_multiplying_loop(assembly),
    )


def compile_image(image: bytes, gpu: str) -> MachineCode:
    """Compiles an image for a GPU. The result is cached by both, by the compiler's version and by this file."""
    digest = hashlib.sha256(image + f"{gpu}{version()}".encode() + Path(__file__).read_bytes()).hexdigest()[:24]
    cached = paths.user_cache() / "isa" / f"{digest}.json"
    if cached.exists():
        return MachineCode(**json.loads(cached.read_text()))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "image.spv").write_bytes(image)
        done = subprocess.run(
            [*command(), "compile", "-spirv_input", "-file", "image.spv", "-device", gpu],
            cwd=folder,
            env=os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCurrentDir": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            return MachineCode(error=done.stdout.strip()[-300:] or f"ocloc ended with status {done.returncode}")
        code = _read(folder)
    cached.parent.mkdir(parents=True, exist_ok=True)
    cached.write_text(json.dumps(asdict(code)))
    return code
