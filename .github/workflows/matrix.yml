name: matrix

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Intel's compiler and driver come from Debian
    strategy:
      fail-fast: false
      matrix:
        command: [bash .ci/run, make isa, make driver, make matrix]
    steps:
      - uses: actions/checkout@v4
      - run: ${{ matrix.command }}

  gpu:
    # GPU_RUNNERS is a JSON list of the labels that have a runner, such as ["xpu", "cuda", "rocm"].
    # A pull request's code never runs on a self-hosted machine.
    if: github.event_name != 'pull_request' && vars.GPU_RUNNERS != ''
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.GPU_RUNNERS || '["xpu", "cuda", "rocm"]') }}
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    env:
      DEVICE: ${{ matrix.runner == 'xpu' && 'xpu' || 'cuda' }}
    steps:
      - uses: actions/checkout@v4
      - run: make setup
      - name: Fail if the GPU or its first backend is missing
        run: .venv/bin/xpunorm check --quick --device "$DEVICE" --backend ${{ matrix.runner == 'xpu' && 'sycl' || 'triton' }}
      - run: make test
      - run: .venv/bin/xpunorm bench --device "$DEVICE" --suite rms gemm --output bench.json
      - uses: actions/upload-artifact@v4
        with:
          name: bench-${{ matrix.runner }}
          path: bench.json
