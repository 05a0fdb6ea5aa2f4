"""Parses the command line."""

import argparse
import io
import sys
from collections.abc import Sequence

from .._version import __version__
from . import bench, build, check, collect, demo, doctor, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xpunorm", description="Normalisation kernels for PyTorch on Intel GPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (demo, doctor, check, bench, collect, tune, build):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding lacks most of what a model may write
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.run(options))
    except (OSError, RuntimeError, ValueError) as error:
        print(f"xpunorm {options.command}: {error}", file=sys.stderr)
        return 1
