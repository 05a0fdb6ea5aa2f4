name: full

# What `make test` only samples: every case in Triton's interpreter, each family of models in each dtype, and more.
on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-full:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - run: make test-full ARGS="--require-sycl=any --require-all"
