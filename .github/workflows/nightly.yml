name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  full:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/install-tools
      - run: .ci/download-data .tools/data
      - uses: actions/checkout@v5
        with:
          repository: SlinkyProject/slurm-operator
          ref: v1.2.1
          sparse-checkout: helm/slurm
          path: .tools/slinky
          persist-credentials: false
      - run: make install .venv/.extra-services
      - name: make test and make test-full-cpu, with root for the network namespaces
        run: >-
          sudo env "PATH=$PATH" EVERYRANK_TEST_DATA=.tools/data
          EVERYRANK_SLINKY_CHART=.tools/slinky/helm/slurm make test test-full-cpu
      # To promote them: unpack into _build/records, and run make records.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: records-python-${{ matrix.python }}
          path: _build/records

  cuda:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: make test-cuda and make test-full-cuda, whose simulated GPUs need PyPI's CUDA build of torch
        run: make test-cuda test-full-cuda TORCH_INDEX=
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: records-simulated
          path: _build/records

  # As a reader installs it who leaves out the constraints file. PyPI's build has triton, whose
  # bindings the CPU build lacks.
  other-torch:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: torch==2.11.0, python: "3.11" }
          - { torch: torch, python: "3.13" }
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install uv
      - run: uv venv && uv pip install "$TORCH" --editable ".[dev]"
        env:
          TORCH: ${{ matrix.torch }}
      - name: Every program, by itself and under torchrun
        run: >-
          .venv/bin/python -m pytest -m "not site and not clusters" tests/test_launch_modes.py
        env:
          ONLY: launch_modes # every case, and not tonight's
