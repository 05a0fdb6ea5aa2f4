#!/usr/bin/env bash
# Measures everything that docs/performance.md shows for one GPU. It needs the `dev` and `hf` extras, and comfy-kitchen.
#
#   benchmarks/record.sh benchmarks/results/h100 [--jobs 16]
set -euo pipefail
stem=${1:?give the results file, without .json}
shift
"${PYTHON:-python3}" -m xpunorm bench --suite first-call host memory --output "$stem-host.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite rms family widths awkward few-rows scaling --output "$stem.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite steps --output "$stem-steps.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite gemm decoding quantised linear --no-compile --output "$stem-gemm.json" "$@"
"${PYTHON:-python3}" -m xpunorm bench --suite comfy --output "$stem-comfy.json" "$@"
models=$(dirname "$0")/models
time_models() { "${PYTHON:-python3}" -m xpunorm bench --random-weights "$@"; }
time_models --model "$models"/{llama,qwen3} --task decode train --output "$stem-model.json" "$@"
time_models --model "$models"/{flux,wan} --output "$stem-image.json" "$@"
time_models --model "$models"/{qwen3-1.7b,mistral-7b} --weights plain int8 nf4 --output "$stem-generate.json" "$@"
time_models --model "$models"/qwen3-1.7b --task finetune --weights nf4 --output "$stem-finetune.json" "$@"
