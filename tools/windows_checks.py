"""Checks an installed xpunorm on Windows' SYCL CPU device. Windows' own Python runs this, under Wine or on Windows.

It is run as a script, and works in a folder of its own, so that nothing is imported from the checkout.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_CHECKOUT = Path(__file__).resolve().parent.parent
_TESTS = ("tests/test_odd_memory.py", "tests/test_small_llama.py")


class Check(NamedTuple):
    arguments: tuple[str, ...]  # Python's
    says: tuple[str, ...] = ()  # what its output must hold
    executor: str = "native"


def _register_cpu_device() -> None:
    """OpenCL ignores the environment of an administrator's process. Wine's are such, and so are those of GitHub."""
    if sys.platform == "win32":
        import winreg

        from xpunorm._backends.sycl import libsycl

        driver = libsycl.cpu_driver(libsycl.find())
        with winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, r"SOFTWARE\Khronos\OpenCL\Vendors") as key:
            winreg.SetValueEx(key, str(driver), 0, winreg.REG_DWORD, 0)


def _checks(quick: bool) -> dict[str, Check]:
    def command(*words: str, says: tuple[str, ...] = (), executor: str = "native") -> Check:
        return Check(("-m", "xpunorm", *words), says, executor)

    def harness(executor: str, *sample: str) -> Check:
        words = ("check", "--backend", "sycl", "--report", f"{executor} é.md", *(sample if quick else ()))
        return command(*words, says=(" 0 failed",), executor=executor)

    shape, ready = ("--op", "rms_norm", "--shape", "8x64"), ("sycl    ready", "executor: native", "launcher: dpctl")
    tests = ("-k", "sycl and (rms_norm or llama) and not linear" if quick else "not triton")
    checks = {
        "the harness, native executor": harness("native", "--quick"),
        "the harness, Python executor": harness("python", "--quick", "--match", "layer_norm"),
        "tests": Check(("-m", "pytest", "-q", "--require-sycl=any", *_TESTS, *tests)),
        "doctor": command("doctor", says=ready),
        "bench": command("bench", *shape, "--no-compile", "--output", "résults.json", says=("sycl",)),
        "tune": command("tune", *shape, "--output", "tüning.json", says=("Wrote",)),
    }
    collect = command("collect", "--results", "my résults", "--", *shape, "--no-compile", says=("Attach the files",))
    return checks if quick else checks | {"demo": command("demo", says=("on the sycl backend",)), "collect": collect}


def _passes(name: str, check: Check, folder: str) -> bool:
    began, variables = time.monotonic(), os.environ | {"XPUNORM_EXECUTOR": check.executor}
    done = subprocess.run(
        [sys.executable, *check.arguments], cwd=folder, env=variables, capture_output=True, text=True, errors="replace"
    )
    passes = done.returncode == 0 and all(text in done.stdout for text in check.says)
    shown = done.stdout[-1500:] if passes else done.stdout[-6000:] + done.stderr[-3000:]
    verdict = "passed" if passes else f"FAILED with status {done.returncode}"
    print(f"\n== {name}: {verdict} in {time.monotonic() - began:.0f} s\n{shown}".encode("ascii", "replace").decode())
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a sample of the harness and of the tests, and no demo")
    parser.add_argument("--only", nargs="+", choices=_checks(False), help="default: all")
    parser.add_argument("--register-cpu-device", action="store_true", help="add it to this machine's registry")
    options = parser.parse_args()
    if options.register_cpu_device:
        _register_cpu_device()
    checks = {name: each for name, each in _checks(options.quick).items() if name in (options.only or [name])}
    with tempfile.TemporaryDirectory(" é") as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        unwanted = shutil.ignore_patterns("data", "__pycache__")
        # Wine 8 lacks the function behind shutil's usual way of copying.
        shutil.copytree(_CHECKOUT / "tests", Path(folder, "tests"), ignore=unwanted, copy_function=shutil.copyfile)
        shutil.copyfile(_CHECKOUT / "pyproject.toml", Path(folder, "pyproject.toml"))
        passed = list(pool.map(lambda name: _passes(name, checks[name], folder), checks))
    print(f"\n{sum(passed)} of {len(passed)} checks passed")
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
