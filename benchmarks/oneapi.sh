#!/usr/bin/env bash
# Runs `xpunorm collect` on an Intel GPU, with the checkout's own Python if it has one.
#
#   benchmarks/oneapi.sh [--unitrace] [bench options, such as --suite all]
#
# PYTHON, DEVICE and RESULTS choose the interpreter, the device (xpu) and the folder.
set -euo pipefail

checkout_python="$(dirname "$0")/../.venv/bin/python"
[ -x "$checkout_python" ] || checkout_python=python3
options=(--device="${DEVICE:-xpu}" --results="${RESULTS:-xpunorm-results}")
if [ "${1:-}" = --unitrace ]; then
  options+=("$1")
  shift
fi
[ $# -eq 0 ] || options+=(-- "$@")
exec "${PYTHON:-$checkout_python}" -m xpunorm collect "${options[@]}"
