"""dpctl must suit the SYCL runtime that torch pins. Files and wheels stand in for both, since neither is installed."""

import json
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from xpunorm._backends.sycl import libsycl
from xpunorm._backends.sycl.launchers import dpctl_library
from xpunorm._cli import doctor
from xpunorm._core.errors import Unsupported

tomllib = pytest.importorskip("tomllib")  # from Python 3.11 on

FIX = "run `pip install --upgrade dpctl intel-sycl-rt==2025.3.2`"
# As on PyPI. 0.20 does not say which runtime it needs.
DPCTLS = {
    "0.20.2": "intel-sycl-rt",
    "0.21.1": "intel-sycl-rt>=2025.3,<2026.0a0",
    "0.22.1": "intel-sycl-rt>=2026.0,<2027.0a0",
}


@pytest.fixture
def library(tmp_path, monkeypatch):
    requires = metadata.requires
    pins = ["filelock", "intel-sycl-rt==2025.3.2; platform_system == 'Windows'"]
    monkeypatch.setattr(metadata, "requires", lambda name: pins if name == "torch" else requires(name))
    monkeypatch.setattr(dpctl_library, "path", lambda: tmp_path / "library")
    return tmp_path / "library"


@pytest.mark.parametrize(
    ("runtime", "content", "refusal"),
    [
        (
            "libsycl.so.8.0.0",
            b"\0libsycl.so.9\0DPCTLRawKernelArg_Create",
            "needs libsycl 9, and this process has libsycl 8",
        ),
        ("sycl8.dll", b"\0sycl9.dll\0DPCTLRawKernelArg_Create", "needs libsycl 9, and this process has libsycl 8"),
        ("sycl8.dll", b"\0sycl8.dll\0", "older than 0.20"),
        ("sycl8.dll", None, "not installed"),
    ],
)
def test_a_dpctl_that_would_bring_another_runtime_is_not_loaded(library, monkeypatch, runtime, content, refusal):
    if content:
        library.write_bytes(content)
    monkeypatch.setattr(dpctl_library.ctypes, "CDLL", None)
    with pytest.raises(Unsupported, match=f"{refusal}; {FIX}"):
        dpctl_library.load(Path(runtime))


@pytest.mark.parametrize(
    ("installed", "needed", "said"),
    [("2025.3.2", 9, "needs libsycl 9"), ("2025.3.3", 8, "this is 2025.3.3"), ("2025.3.2", 8, "")],
)
def test_doctor_prints_the_command_that_fixes_it(library, monkeypatch, installed, needed, said):
    library.write_bytes(b"\0libsycl.so.%d\0DPCTLRawKernelArg_Create" % needed)
    monkeypatch.setattr(libsycl, "loaded", lambda: Path("libsycl.so.8"))
    monkeypatch.setattr(doctor.environment, "versions", lambda: {"intel-sycl-rt": installed})
    lines = [line for line in doctor._sycl_runtime() if line.startswith("dpctl:")]
    assert [said in line and line.endswith(FIX) for line in lines] == [True] * bool(said)


def test_the_runtime_of_torch_2_8_has_no_dpctl(monkeypatch):
    monkeypatch.setattr(libsycl, "pinned_version", lambda: "2025.1.1")
    assert "install torch 2.9 or later" in dpctl_library.disagreement(Path("sycl8.dll"))


def write_wheel(folder, name, version, *requirements):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requirements),
    ]
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path


@pytest.mark.parametrize(("pin", "dpctl"), [("2025.2.1", "0.20.2"), ("2025.3.2", "0.21.1"), ("2026.0.0", "0.22.1")])
def test_pip_keeps_an_xpu_torch_and_its_runtime_when_it_installs_xpunorm_on_windows(tmp_path, pin, dpctl):
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
    windows = {"sys_platform": "win32", "platform_machine": "AMD64"}
    needed = [
        each for each in map(Requirement, project["dependencies"]) if not each.marker or each.marker.evaluate(windows)
    ]
    (index := tmp_path / "index").mkdir()
    ours = write_wheel(tmp_path, "xpunorm", "1", *(f"{each.name}{each.specifier}" for each in needed))
    for name in {each.name for each in needed} - {"dpctl"}:
        write_wheel(index, name, "2.14.0" if name == "torch" else "99")  # PyPI's torch, which has no XPU
    for version, requirement in DPCTLS.items():
        write_wheel(index, "dpctl", version, requirement)
    for version in ("2025.2.1", "2025.3.2", "2025.3.3", "2026.0.0", "2026.1.0"):
        write_wheel(index, "intel-sycl-rt", version)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", tmp_path / "env", "install", "--quiet"]
    pip += ["--no-index", "--find-links", index]
    subprocess.run([*pip, write_wheel(tmp_path, "torch", "2.11.0+xpu", f"intel-sycl-rt=={pin}")], check=True)
    report = json.loads(subprocess.check_output([*pip, "--dry-run", "--report", "-", ours]))
    changed = {each["metadata"]["name"]: each["metadata"]["version"] for each in report["install"]}
    assert changed["dpctl"] == dpctl and not changed.keys() & {"torch", "intel-sycl-rt"}
