name: Weekly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one becomes python3.
          python-version: |
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: PATH="$(dirname "$MAMBA_EXE"):$PATH" .ci/run all

  jax-pre-release:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - run: sudo apt-get update -qq && sudo apt-get install -qq -y libfftw3-dev
      - run: make .venv-test/jaxcb
      - run: build/pip/bin/pip --python .venv-test install --upgrade --pre jax jaxlib
        env:
          # Set this variable of the repository to the index of JAX's nightly builds, to test those.
          PIP_EXTRA_INDEX_URL: ${{ vars.JAX_NIGHTLY_INDEX }}
      - run: make test PYTEST_FLAGS=--no-skips
