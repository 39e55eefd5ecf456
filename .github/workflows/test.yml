name: Test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/install-tools
      - run: make lint
      - run: make test
      - run: make test-browser
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: _build/html

  cuda:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: make test-cuda, whose simulated GPUs need PyPI's CUDA build of torch
        run: make test-cuda TORCH_INDEX=
      - uses: actions/upload-artifact@v4
        with:
          name: simulated-records
          path: _build/records

  clusters:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/install-tools
      - run: .ci/download-data .tools/data
      - run: make install
      - name: make test-clusters, which needs root for its network namespaces
        run: sudo env "PATH=$PATH" EVERYRANK_TEST_DATA=.tools/data make test-clusters
      - uses: actions/upload-artifact@v4
        with:
          name: records
          path: _build/records

  launcher:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install --requirement requirements.txt --editable ".[dev]"
      - run: everyrank run ddp
      - run: pytest tests/test_launch.py tests/test_run.py tests/lessons/test_ddp.py
