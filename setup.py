"""Puts the C++ sources, and all that the compilers at hand can build from them, into the package."""

import importlib
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# For a release's wheel, tools/wheels.py builds beforehand, into a folder that is named after the wheel's platform.
PREBUILT = Path(named) if (named := os.environ.get("XPUNORM_PREBUILT")) else None


def build_module(name: str) -> ModuleType:
    """A module of `xpunorm._build`, without `xpunorm` itself, which imports torch."""
    if "xpunorm_build" not in sys.modules:
        sys.modules["xpunorm_build"] = package = ModuleType("xpunorm_build")
        package.__path__ = [str(ROOT / "xpunorm")]
    return importlib.import_module(f"xpunorm_build._build.{name}")


class BuildWithKernels(build_py):
    def run(self) -> None:
        if self.editable_mode:  # a checkout is built by `xpunorm build`
            return super().run()
        package = Path(self.build_lib) / "xpunorm"
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        shutil.copytree(ROOT / "sycl_src", package / "_sycl_src")
        if PREBUILT:
            shutil.copytree(PREBUILT, package / "_built")
        else:
            build_module("driver").build(package / "_built", fetch_compiler=False)


class PlatformWheel(bdist_wheel):
    """The launchers and the executor tie a wheel to a platform, but not to a version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        built_here = "any" if build_module("toolchain").cannot_build() else "linux_x86_64"
        return "py3", "none", PREBUILT.name if PREBUILT else built_here


setup(cmdclass={"build_py": BuildWithKernels, "bdist_wheel": PlatformWheel})
