#!/usr/bin/env bash
# Measures everything that docs/performance.md shows for one GPU. It needs transformers, diffusers and comfy-kitchen.
#
#   benchmarks/record.sh benchmarks/results/h100 [--jobs 16]
set -euo pipefail
stem=${1:?give the results file, without .json}
shift
"${PYTHON:-python3}" -m xpunorm bench --suite first-call host memory --output "$stem-host.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite rms family widths awkward few-rows scaling --output "$stem.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite steps --output "$stem-steps.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite gemm decoding quantised --no-compile --output "$stem-gemm.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite comfy --output "$stem-comfy.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --model "$(dirname "$0")"/models/* --random-weights --output "$stem-model.json" "$@"
