"""Installs the Windows wheel under Wine, with Windows' own Python and pip, and runs `windows_checks.py` there.

That shows the wheel working on Windows' SYCL CPU device. It is not Windows, and there is no GPU.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from xpunorm._build import paths
from xpunorm._build.toolchain import BuildError, run

from . import wheels
from .outcomes import ROOT
from .setup_env import TORCH

_SYCL = "2026.0.0"  # that of torch's XPU build
_INSTALLED = (TORCH, f"intel-sycl-rt=={_SYCL}", f"intel-opencl-rt=={_SYCL}", "transformers", "pytest", "hypothesis")
# pip downloads for Windows with Linux's answers to its markers. So torch, which would bring CUDA, is taken alone, and
# what it and the others need on Windows is named here.
_NEEDED = (
    *("sympy", "networkx", "jinja2", "fsspec", "setuptools<82", "colorama", "umf", "tcmlib", "tbb"),
    *("dpctl", "filelock", "platformdirs", "pydantic", "tqdm"),
)
_MICROSOFTS = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,opencl"
_FOR_WINE = {
    # Python's `platform` crashes in Wine's WMI, and torch needs Microsoft's own runtimes. Nothing is to open a window.
    "WINEDLLOVERRIDES": f"wbemprox=;winedbg.exe=;mscoree=;mshtml=;{_MICROSOFTS}=n,b",
    "KMP_AFFINITY": "disabled",  # or importing torch crashes
    "WINEDEBUG": "-all",
    "LC_ALL": "C.UTF-8",  # how Wine reads the names of Linux's files
}
_FOLDER = "Zoë and Renée"  # users' folders have spaces and accents


def _wine() -> str:
    if not shutil.which("wine") and shutil.which("apt-get") and os.geteuid() == 0:
        print("Installing Debian's Wine", flush=True)
        run("apt-get", "update")
        run("apt-get", "install", "--yes", "--no-install-recommends", "wine", "wine64")
    if wine := shutil.which("wine"):
        return wine
    raise BuildError("this needs Wine; on Debian, run `sudo apt-get install wine wine64`")


def _download(folder: Path) -> None:
    wanted = ("--only-binary=:all:", f"--platform={wheels.WINDOWS}", f"--python-version={wheels.WINDOWS_PYTHON}")
    pip = (sys.executable, "-m", "pip", "download", *wanted, "--dest", folder)
    print(f"Fetching torch and Intel's runtimes for Windows into {folder}", flush=True)
    run(*pip, "--no-deps", TORCH)
    run(*pip, *_INSTALLED[1:], *_NEEDED)


class Windows:
    """A Wine prefix in the user's cache, with a Python that has everything but xpunorm."""

    def __init__(self) -> None:
        self._wine, home = _wine(), paths.user_cache() / "wine"
        self._downloads, self.folder = home / "wheels", home / "prefix" / "drive_c" / _FOLDER
        # Linux's settings for Python, pip and OpenCL would reach Windows' too.
        own = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIP_", "OCL_", "XDG_"))
        }
        self._variables = own | _FOR_WINE | {"WINEPREFIX": str(home / "prefix")}
        stamp, recipe = home / "complete", str((_INSTALLED, _NEEDED))
        if not stamp.exists() or stamp.read_text("utf-8") != recipe:
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(parents=True)
            self._set_up()
            stamp.write_text(recipe, "utf-8")

    def _set_up(self) -> None:
        _download(self._downloads)
        subprocess.run([self._wine, "winecfg", "-v", "win10"], env=self._variables, check=True)
        shutil.copytree(wheels.windows_python(), self.folder / "python")
        source, library = ROOT / "tests/matrix/process_prng.cpp", self.folder / "python" / "bcryptprimitives.dll"
        run(wheels.for_windows().command, "-shared", "-static", source, "-ladvapi32", "-o", library)
        self.python("-m", "ensurepip")
        self.install(*_INSTALLED)

    def python(self, *arguments: str | Path) -> None:
        """Runs Windows' Python. It refuses some of what Linux may give it for its streams, so it gets pipes."""
        words = [f"Z:{each}" if isinstance(each, Path) else each for each in arguments]
        command = [self._wine, f"C:\\{_FOLDER}\\python\\python.exe", "-u", *words]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=self.folder, env=self._variables, **streams) as process:  # type: ignore[call-overload]
            process.stdin.close()
            for line in process.stdout:
                print(line.decode("cp1252", "replace").rstrip(), flush=True)
        if process.returncode:
            raise BuildError(f"python {' '.join(words)} failed under Wine, with status {process.returncode}")

    def install(self, *arguments: str | Path) -> None:
        offline = ("--no-index", "--find-links", self._downloads)
        self.python(
            "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-script-location", *offline, *arguments
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to windows_checks.py.")
    _, options = parser.parse_known_args()
    try:
        windows = Windows()
        windows.python("-m", "pip", "uninstall", "--quiet", "--quiet", "--yes", "xpunorm")
        windows.install(wheels.newest(wheels.WINDOWS))
        windows.python(ROOT / "tools" / "windows_checks.py", "--register-cpu-device", *options)
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
