#!/usr/bin/env bash
# Measures everything that docs/performance.md shows for one GPU. It needs the `dev` and `hf` extras, and comfy-kitchen.
# Each of the jobs holds a model, so 16 of them need a card as large as an H200.
#
#   benchmarks/record.sh benchmarks/results/h200 [--jobs 16]
set -uo pipefail
stem=${1:?give the results file, without .json}
shift
options=("$@") models=$(dirname "$0")/models failed=0

# A part that fails does not cost the others.
record() {
    "${PYTHON:-python3}" -m xpunorm bench --output "$stem$1.json" "${@:2}" "${options[@]}" || failed=1
}

record -host --suite first-call host memory
record -generate --random-weights --model "$models"/{qwen3-1.7b,mistral-7b}
record -nf4 --random-weights --model "$models"/{qwen3-1.7b,mistral-7b} --weights nf4
record "" --suite rms family widths model-widths awkward few-rows scaling
record -finetune --random-weights --model "$models"/qwen3-1.7b --task finetune --weights nf4
record -gemm --suite gemm decoding quantised linear --no-compile
record -image --random-weights --model "$models"/{flux,wan}
record -comfy --suite comfy
exit $failed
