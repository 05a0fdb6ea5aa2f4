"""Compiles and disassembles kernels for the interpreter. It reads the real binary, as a driver loads it."""

import gzip
import hashlib
import json
import tempfile
from pathlib import Path

from xpunorm._build import paths
from xpunorm._build.toolchain import run

from . import ocloc
from .gpus import GPUS
from .interpreter import kernel

_METADATA = ".ze_info"


def _sections(binary: bytes, gpu: str) -> dict[str, str]:
    """Returns a binary's metadata, and the disassembly of each of its kernels."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "binary").write_bytes(binary)
        run(*ocloc.command(), "disasm", "-file", "binary", "-dump", "dump", "-device", gpu, cwd=folder)
        return {path.name: path.read_text() for path in (folder / "dump" / _METADATA, *folder.glob("dump/.text.*.asm"))}


def _kernels(sections: dict[str, str], gpu: str) -> dict[str, kernel.Kernel]:
    register_bytes = 4 * GPUS[gpu].sub_group  # a register holds a word for each lane of the smallest sub-group
    entries = kernel.entries(sections[_METADATA])
    entries.pop(ocloc.STUB, None)
    return {
        name: kernel.described(sections[f".text.{name}.asm"], each, register_bytes) for name, each in entries.items()
    }


def of_binary(binary: bytes, gpu: str) -> dict[str, kernel.Kernel]:
    """Returns the kernels of a binary that was compiled for that GPU, by name."""
    return _kernels(_sections(binary, gpu), gpu)


def _compiled(image: bytes, gpu: str) -> bytes:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "image.spv").write_bytes(image)
        output = ("-output", "out", "-output_no_suffix")
        run(*ocloc.command(), "compile", "-spirv_input", "-file", "image.spv", "-device", gpu, *output, cwd=folder)
        return (folder / "out.bin").read_bytes()


def of_image(image: bytes, gpu: str) -> kernel.Kernel:
    """Compiles a SPIR-V image that has one kernel. The result is cached by the image, the GPU and the compiler."""
    digest = hashlib.sha256(image + f"{gpu}{ocloc.version()}".encode()).hexdigest()[:24]
    cached = paths.user_cache() / "disassembly" / f"{digest}.json.gz"
    if not cached.exists():
        packed = gzip.compress(json.dumps(_sections(_compiled(image, gpu), gpu)).encode(), 1)
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:  # other processes may look meanwhile
            file.write(packed)
        Path(file.name).replace(cached)
    (only,) = _kernels(json.loads(gzip.decompress(cached.read_bytes())), gpu).values()
    return only
