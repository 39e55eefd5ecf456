name: GPU

# Set the repository variable GPU_RUNNER to the runner's label. Without it, the job is skipped.
# A fork's code runs only when a maintainer adds the label "run-gpu", and then only that commit:
# after a new push, remove the label and add it again.
#
# PyPI's torch needs a driver for CUDA 13. For a runner with an older one, set the repository
# variable GPU_TORCH_INDEX, or the input of a manual run, to an index of another build.
on:
  pull_request:
    types: [opened, reopened, synchronize, labeled]
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      torch_index:
        description: The index to take torch from, such as https://download.pytorch.org/whl/cu126
        type: string

permissions:
  contents: read

jobs:
  gpu:
    if: >-
      vars.GPU_RUNNER != '' && (
        github.event_name != 'pull_request'
        || (github.event.action == 'labeled' && github.event.label.name == 'run-gpu')
        || (github.event.action != 'labeled'
            && github.event.pull_request.head.repo.full_name == github.repository)
      )
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 100 # the check ends itself after 80
    env:
      TORCH_INDEX: ${{ inputs.torch_index || vars.GPU_TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # make expands the value and then gives it to a shell.
      - name: Refuse a torch index that is not a plain address
        shell: bash
        run: |
          plain='^(https://[A-Za-z0-9._:/-]+)?$'
          if [[ ! $TORCH_INDEX =~ $plain ]]; then
            echo "::error::The torch index must be an https address with no query or password."
            exit 1
          fi
      - run: make test-gpu
        env:
          EVERYRANK_REQUIRE_GPU: "1"
      # To import it: everyrank gpu-check --import gpu-check.zip
      - uses: actions/upload-artifact@v4
        if: ${{ always() }}
        with:
          name: gpu-check-results
          path: _build/gpu-check.zip
      # These also have the records of vLLM and SGLang, on a runner that has them.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: records
          path: _build/records
