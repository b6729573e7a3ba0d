# Each target makes the environment that it needs, in .venv-*, and installs jaxcb into it.

PYTHON ?= python3
# The newest JAX needs Python 3.12 or later.
NEWEST_PYTHON ?= $(shell tools/find-python 3.12)
# By default it is installed from conda-forge, with micromamba.
FREE_THREADED_PYTHON ?= $(CONDA_PYTHON)
# Requirements for `make test`, such as jax==0.10.2.
JAX ?= jax
PYTEST_FLAGS ?=
BENCH_FLAGS ?=

SOURCES := pyproject.toml CMakeLists.txt $(shell find jaxcb -type f ! -name '*.pyc' ! -name '*.so' ! -name '*.pyi')
CXX_SOURCES := $(shell find jaxcb tests -name '*.cc' -o -name '*.h')
PYTEST_ON_CORES := pytest -q -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
PYTEST := $(PYTEST_ON_CORES) $(PYTEST_FLAGS)
# Another Python, JAX or platform gets one case of each test, unless PYTEST_FLAGS has --cases.
PYTEST_AGAIN := $(PYTEST_ON_CORES) --cases=one $(PYTEST_FLAGS)
BEHAVIOUR := tests/calls tests/derivatives tests/safety
# These reach everything that jaxcb calls in CuPy. CuPy 13's matmul has no out= for a vector.
USES_OF_CUPY := tests/gpu tests/calls/test_results.py tests/safety/test_nan_on.py \
	$(patsubst %,tests/cuda/test_%.py,entry_point user_state cupy_functions) \
	--deselect tests/calls/test_results.py::test_signature_broadcasts_leading_axes
# These test NumPy arithmetic on the host, or what JAX makes of the rules, and so no platform.
SAME_ON_EACH_PLATFORM := $(patsubst %,--ignore tests/derivatives/test_%.py,\
	step_rule check check_differences checked_differences compositions)
CONDA_PYTHON := $(CURDIR)/build/python3.14t/bin/python
# One pip serves all environments, which saves installing and upgrading it in each.
PIP := build/pip/bin/pip
PIP_INSTALL = $(PIP) --python $(1) install --quiet --no-compile
# One translation unit builds several times faster.
ONE_UNIT := -C cmake.define.CMAKE_UNITY_BUILD=ON -C cmake.define.CMAKE_UNITY_BUILD_BATCH_SIZE=0
# For builds whose speed nobody measures.
UNOPTIMISED := $(ONE_UNIT) -C cmake.build-type=Debug -C cmake.define.CMAKE_CXX_FLAGS_DEBUG=-g1

# Packages are installed without bytecode, so each of the tests' many subprocesses would compile
# JAX anew unless the first may keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: environments demo test test-newest test-torch test-pretrained test-cuda test-gpu test-docs \
	test-package sanitize lint bench bench-cupy bench-gpu docs notebooks clean \
	test-free-threaded bench-free-threaded test-arm clang
.SECONDARY:
.DELETE_ON_ERROR:

demo: .venv-demo/jaxcb
	@echo "Running the demo, which takes about ten seconds."
	.venv-demo/bin/python examples/demo.py

environments: .venv-lint/dependencies build/cupy13 build/sanitize \
	$(patsubst %,.venv-%/jaxcb,test newest free-threaded test-torch test-cuda compiler docs)

test: .venv-test/jaxcb
	.venv-test/bin/$(PYTEST)

test-newest: .venv-newest/jaxcb
	.venv-newest/bin/$(PYTEST_AGAIN)

# A recent PyTorch with the oldest JAX, and the oldest PyTorch with the newest JAX.
test-torch: .venv-docs/jaxcb .venv-test-torch/jaxcb
	.venv-docs/bin/$(PYTEST) tests/pytorch
	.venv-test-torch/bin/$(PYTEST_AGAIN) tests/pytorch

# It downloads distilgpt2.
test-pretrained: .venv-docs/jaxcb
	.venv-docs/bin/pytest -q $(PYTEST_FLAGS) tests/pretrained

# Otherwise, this Python would hide from a test the warnings that are given on XLA's threads.
test-free-threaded: export PYTHON_CONTEXT_AWARE_WARNINGS = 0
test-free-threaded: .venv-free-threaded/jaxcb
	.venv-free-threaded/bin/python -c "import sys; assert not sys._is_gil_enabled()"
	.venv-free-threaded/bin/$(PYTEST_AGAIN) $(BEHAVIOUR) tests/scaling/test_parallel.py

test-arm: $(PIP)
	tools/test-arm $(PIP) $(PYTEST_FLAGS)

# With macOS's compiler and C++ library. The build also imports the module, to write its stub.
clang: $(PIP)
	CXX=clang++ CXXFLAGS=-stdlib=libc++ $(PIP) wheel --quiet --no-deps --wheel-dir build/clang \
		$(UNOPTIMISED) .

# The parts of the CUDA path that run without a GPU; the suite through CuPy 14 on a stand-in for one,
# and a part through CuPy 13; and the suite through the host route.
test-cuda: export JAX_PLATFORMS = cpu
test-cuda: .venv-test-cuda/jaxcb .venv-compiler/jaxcb .venv-test/jaxcb build/cupy13
	.venv-test-cuda/bin/$(PYTEST) tests/cuda
	.venv-test-cuda/bin/$(PYTEST) --platform no-gpu tests/gpu
	.venv-compiler/bin/$(PYTEST) tests/cuda/test_compiler.py
	.venv-test-cuda/bin/$(PYTEST_AGAIN) --platform no-gpu $(BEHAVIOUR) $(SAME_ON_EACH_PLATFORM)
	PYTHONPATH=$(CURDIR)/build/cupy13 .venv-test-cuda/bin/$(PYTEST_AGAIN) --platform no-gpu $(USES_OF_CUPY)
	.venv-test/bin/$(PYTEST_AGAIN) --platform via-host $(BEHAVIOUR) $(SAME_ON_EACH_PLATFORM)

build/cupy13: | .venv-test-cuda/dependencies
	$(call PIP_INSTALL,.venv-test-cuda) --no-deps --target $@ "cupy-cuda13x<14" fastrlock

test-gpu:
	PYTHON=$(PYTHON) tools/test-gpu $(PYTEST_FLAGS)

bench-gpu:
	set -e; PYTHON=$(PYTHON); . tools/gpu-environment; "$$python" benchmarks/run.py --gpu $(BENCH_FLAGS)

# f2py needs meson on the path, and its ninja cannot use make's job server.
test-docs: .venv-docs/jaxcb docs
	MAKEFLAGS= PATH="$(CURDIR)/.venv-docs/bin:$$PATH" .venv-docs/bin/$(PYTEST) tests/docs

test-package: $(PIP)
	tools/test-package $(NEWEST_PYTHON) $(CURDIR)/$(PIP) $(UNOPTIMISED)

sanitize: build/sanitize
	tools/sanitize .venv-test build/sanitize --cases=one $(PYTEST_FLAGS)

build/sanitize: $(SOURCES) .venv-test/dependencies
	rm -rf $@
	$(call PIP_INSTALL,.venv-test) --no-deps --target $@ $(UNOPTIMISED) -C install.strip=false \
		-C cmake.define.JAXCB_SANITIZE=ON .

lint: .venv-lint/dependencies jaxcb/_core.pyi
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports --no-cache
	! grep -rE '#include "jaxcb/(host|device)/' jaxcb/handler

# The ninja that builds torch2jax cannot use make's job server.
bench: .venv-docs/jaxcb
	MAKEFLAGS= PATH="$(CURDIR)/.venv-docs/bin:$$PATH" python benchmarks/run.py $(BENCH_FLAGS)

bench-free-threaded: .venv-free-threaded/jaxcb
	JAX_PLATFORMS=cpu .venv-free-threaded/bin/python benchmarks/free_threaded.py $(BENCH_FLAGS)

bench-cupy: .venv-test-cuda/jaxcb
	JAX_PLATFORMS=cpu .venv-test-cuda/bin/python benchmarks/without_gpu.py

docs: .venv-docs/dependencies jaxcb/_core.pyi
	.venv-docs/bin/mkdocs build --strict --quiet

# Saves the new outputs in the notebooks.
notebooks: .venv-docs/jaxcb
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

clean:
	rm -rf .venv-* build dist site jaxcb/_core.pyi

PYTHON_OF_newest = $(NEWEST_PYTHON)
PYTHON_OF_free-threaded = $(FREE_THREADED_PYTHON)
PYTHON_OF = $(or $(PYTHON_OF_$*),$(PYTHON))
REQUIREMENTS_OF = $(if $(filter newest free-threaded,$*),--group test jax,--group $* $(JAX:%="%"))

# pip reads dependency groups from version 25.1 on.
$(PIP):
	$(PYTHON) -m venv --clear build/pip
	build/pip/bin/python -m pip install --quiet "pip>=25.1"

.venv-%/dependencies: pyproject.toml | $(PIP)
	@echo "Installing JAX and other packages into $(@D). This can take a few minutes."
	$(PYTHON_OF) -m venv --clear --without-pip $(@D)
	$(call PIP_INSTALL,$(@D)) $(REQUIREMENTS_OF)
	touch $@

$(CONDA_PYTHON):
	micromamba create -q -y -p $(CURDIR)/build/python3.14t -c conda-forge python-freethreading=3.14

.venv-free-threaded/dependencies build/wheel-free-threaded: | $(filter $(CONDA_PYTHON),$(FREE_THREADED_PYTHON))
build/wheel-free-threaded: WHEEL_FLAGS = $(ONE_UNIT)
build/wheel-newest: WHEEL_FLAGS = $(UNOPTIMISED)

# The newest CUDA plug-in, with the JAX of its version, since it can come out later than JAX.
.venv-compiler/dependencies: pyproject.toml | $(PIP)
	$(NEWEST_PYTHON) -m venv --clear --without-pip $(@D)
	$(call PIP_INSTALL,$(@D)) --group compiler
	$(call PIP_INSTALL,$(@D)) \
		$$($(PIP) --python $(@D) freeze | sed -n 's/^jax.cuda13.plugin==/jax==/p')
	touch $@

# PyPI's builds of PyTorch for Linux come with gigabytes of CUDA. This version needs Python 3.13 or
# earlier.
.venv-test-torch/dependencies: pyproject.toml | $(PIP)
	rm -rf $(@D)
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge "pytorch=2.6=cpu_generic*" \
		python=$$($(NEWEST_PYTHON) -c "import sysconfig; print(sysconfig.get_python_version())")
	$(call PIP_INSTALL,$(@D)) --group test-torch jax
	touch $@

# Environments with the same Python share one build.
build/wheel-%: $(SOURCES) | $(PIP)
	@echo "Compiling jaxcb's C++ core. This takes about a minute."
	rm -rf $@ && $(PYTHON_OF) -m venv --without-pip $@/builder
	$(PIP) --python $@/builder wheel --quiet --no-deps --wheel-dir $@ $(WHEEL_FLAGS) . || (rm -rf $@ && false)

# The build writes the core's type stub, which mypy and the manual read in the source tree.
jaxcb/_core.pyi: build/wheel-default
	$(PYTHON) -c "import sys, zipfile; zipfile.ZipFile(sys.argv[1]).extract('$@')" $</*.whl

INSTALL_WHEEL = $(call PIP_INSTALL,$(@D)) --no-deps --force-reinstall $</*.whl && touch $@

.venv-newest/jaxcb .venv-compiler/jaxcb .venv-test-torch/jaxcb: .venv-%/jaxcb: \
		build/wheel-newest .venv-%/dependencies
	$(INSTALL_WHEEL)

.venv-free-threaded/jaxcb: build/wheel-free-threaded .venv-free-threaded/dependencies
	$(INSTALL_WHEEL)

.venv-%/jaxcb: build/wheel-default .venv-%/dependencies
	$(INSTALL_WHEEL)
