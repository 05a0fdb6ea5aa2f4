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
        command: [bash .ci/run, make isa, make execute, make driver, make matrix, make windows]
    steps:
      - uses: actions/checkout@v4
      - run: ${{ matrix.command }}

  wheels:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: windows-wheel
          path: dist/*-win_amd64.whl
          if-no-files-found: error

  # What `make windows` runs under Wine, on Windows itself.
  windows:
    needs: wheels
    runs-on: windows-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: windows-wheel
          path: dist
      - run: pip install (Get-Item dist/*.whl) torch==2.13.0 intel-sycl-rt==2026.0.0 intel-opencl-rt==2026.0.0 transformers pytest hypothesis
      - run: python tools/windows_checks.py --register-cpu-device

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
