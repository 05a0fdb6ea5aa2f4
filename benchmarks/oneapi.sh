#!/usr/bin/env bash
# Runs doctor, check and bench on an Intel GPU, and leaves what they wrote in one folder.
# IPEX and vllm-xpu-kernels join the benchmark where they are installed.
#
#   benchmarks/oneapi.sh [--unitrace] [bench options, such as --suite all]
#
# PYTHON, DEVICE and RESULTS choose the interpreter, the device (xpu) and the folder.
set -euo pipefail

checkout_python="$(dirname "$0")/../.venv/bin/python"
[ -x "$checkout_python" ] || checkout_python=python3
xpunorm=("${PYTHON:-$checkout_python}" -m xpunorm)
device=${DEVICE:-xpu}
results=${RESULTS:-xpunorm-results}

tracer=()
if [ "${1:-}" = --unitrace ]; then
  shift
  command -v unitrace >/dev/null || { echo "unitrace, from Intel's pti-gpu, is not on PATH" >&2; exit 1; }
  tracer=(unitrace --device-timing --output "$results/unitrace.txt")
fi
[ $# -gt 0 ] || set -- --suite rms few-rows host

failed=()
# A step that fails, or crashes, is what the folder is for, so the others still run.
step() {
  local name=$1
  shift
  "$@" 2>&1 | tee "$results/$name.txt" || failed+=("$name")
}

mkdir -p "$results"
step doctor "${xpunorm[@]}" doctor
step check "${xpunorm[@]}" check --quick --device "$device" --report "$results/report.md"
step bench "${tracer[@]}" "${xpunorm[@]}" bench --device "$device" --output "$results/bench.json" "$@"
[ ${#failed[@]} -eq 0 ] || echo "These steps failed, which is just what we need to hear of: ${failed[*]}"
echo "Attach the files in $results to an issue."
[ ${#failed[@]} -eq 0 ]
