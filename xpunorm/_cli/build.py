"""Build the SYCL kernels, their launchers and the native executor, fetching DPC++ if there is none."""

import argparse

from .._build import driver, paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    in_checkout = paths.sources().parent != paths.PACKAGE
    out = paths.IN_PACKAGE if in_checkout else paths.in_user_cache()
    if driver.build(out, fetch_compiler=True):
        print(f"Built into {out}")
    return 0
