"""Intel's offline compiler: getting a current one, and reading the machine code that it makes."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from xpunorm._build import paths
from xpunorm._build.toolchain import BuildError, run

_SUITE = "forky"  # Debian 12's ocloc aborts on what DPC++ 2025 writes
_PACKAGES = ("intel-ocloc", "libigc2", "libigdfcl2")
_STUB = "Intel_Symbol_Table_Void_Program"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def _fetch(root: Path) -> None:
    """Through a private apt state, so that nothing is installed on the system."""
    listed = (
        run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
        if shutil.which("apt-get")
        else ""
    )
    mirror = next((uri for uri in listed.split() if uri.rstrip("/").endswith("/debian")), None)
    if mirror is None or not _KEYRING.exists():
        raise BuildError("ocloc can be fetched only on Debian; install version 26 or later, and name it with OCLOC")
    print(f"Fetching ocloc from Debian's {_SUITE} suite into {root} (72 MB)", flush=True)
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for folder in ("lists/partial", "cache/archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        (state / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {_SUITE} main\n")
        places = {
            "Etc::SourceList": "sources.list",
            "Etc::SourceParts": "none",
            "State::Lists": "lists",
            "State::Status": "status",
            "Cache": "cache",
        }
        apt = ["apt-get", *(f"-oDir::{key}={state / value}" for key, value in places.items())]
        run(*apt, "update")
        run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *_PACKAGES)
        for package in state.glob("cache/archives/*.deb"):
            run("dpkg", "-x", package, root)
    (root / "complete").touch()


@cache
def command() -> tuple[str, ...]:
    if named := os.environ.get("OCLOC"):
        return (named,)
    root = paths.user_cache() / f"ocloc-{_SUITE}"
    if not (root / "complete").exists():
        root.mkdir(parents=True, exist_ok=True)
        _fetch(root)
    libraries = root / "usr/lib/x86_64-linux-gnu"
    program = max(path for path in (root / "usr/bin").glob("ocloc*") if not path.is_symlink())
    return (str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries), str(program))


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
