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

from xpunorm._build import paths
from xpunorm._build.toolchain import BuildError, run

from . import debian

_STUB = "Intel_Symbol_Table_Void_Program"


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
    store_bytes: int = 0
    dpas: int = 0


def _widest(assembly: str, verb: str) -> int:
    # `(W)` marks an access by the whole thread, as of the arguments; those say nothing of the rows.
    accesses = re.findall(rf"^(?!\(W).*\b{verb}\.ugm\.d(\d+)(?:u32)?(?:x(\d+))?\.a64", assembly, re.MULTILINE)
    return max((int(bits) // 8 * int(count or 1) for bits, count in accesses), default=0)


def _read(folder: Path) -> MachineCode:
    # Beside the kernel there may be a stub, and an earlier attempt that the compiler threw away.
    info = next(folder.glob("*.zeinfo")).read_text()
    info = next(kernel for kernel in info.split("\n  - name:")[1:] if _STUB not in kernel)
    attempts = (path.read_text() for path in sorted(folder.glob("*.asm"), key=lambda path: -path.stat().st_mtime_ns))
    assembly = next(text for text in attempts if f"//.kernel {_STUB}" not in text)

    def number(pattern: str, text: str) -> int:
        return int(found[1]) if (found := re.search(pattern, text)) else 0

    return MachineCode(
        simd=number(r"simd_size:\s+(\d+)", info),
        registers=number(r"grf_count:\s+(\d+)", info),
        # An array that is kept in memory costs what a spill does. Flags spill to registers, which is harmless.
        spill_bytes=max(number(r"//\.spill size (\d+)", assembly), number(r"spill_size:\s+(\d+)", info))
        + number(r"private_size:\s+(\d+)", info),
        local_bytes=number(r"slm_size:\s+(\d+)", info),
        load_bytes=_widest(assembly, "load"),
        store_bytes=_widest(assembly, "store"),
        dpas=len(re.findall(r"\bdpas\.", assembly)),
    )


def compile_image(image: bytes, gpu: str) -> MachineCode:
    """Cached by the image, the GPU, the compiler's version and this file."""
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
