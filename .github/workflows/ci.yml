name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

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
          # The last one becomes python3.
          python-version: |
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: PATH="$(dirname "$MAMBA_EXE"):$PATH" .ci/run

  other-platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - if: runner.os == 'Linux'
        run: sudo apt-get update -qq && sudo apt-get install -qq -y libfftw3-dev
      - if: runner.os == 'macOS'
        run: |
          brew install fftw
          echo "CPATH=$(brew --prefix fftw)/include" >>"$GITHUB_ENV"
          echo "LIBRARY_PATH=$(brew --prefix fftw)/lib" >>"$GITHUB_ENV"
      - run: make test PYTEST_FLAGS=--no-skips

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: pypa/cibuildwheel@v3.2
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
