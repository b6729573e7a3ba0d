name: JAX's pre-releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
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
