"""The behavioural tests are written once, and run on the platform that `--platform` names."""

import functools
import gc
import itertools
import os
import threading

# Several test processes share a GPU, and CuPy needs some of it too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests' matrices are tiny, and idle BLAS threads spin in each new process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

from jaxcb._lowering import via_host

import no_gpu
import selection

# Most of the suite's time would go into optimising the machine code of tiny programs.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_num_cpu_devices", 4)


class _Lowering(threading.local):
    """JAX makes a new MLIR context for each program, which is a third of a tiny one's cost."""

    make_context = staticmethod(mlir.make_ir_context)

    @functools.cached_property
    def shared(self):
        return self.make_context()

    def context(self):
        """A lowering within another must not inherit its place in the outer module."""
        return self.shared if ir.Context.current is None else self.make_context()


_lowering = _Lowering()
mlir.make_ir_context = _lowering.context


def pytest_addoption(parser):
    parser.addoption(
        "--platform",
        choices=["cpu", "cuda", "via-host", "no-gpu"],
        help="by default JAX's own; on the CPU, via-host forces the accelerators' host route, and "
        "no-gpu runs the CUDA entry point and CuPy on a stand-in for a GPU",
    )
    parser.addoption(
        "--cases",
        choices=["one", "usual", "all"],
        default="usual",
        help="usual leaves out what is marked exhaustive, and most combinations of a test that is "
        "marked sampled; one runs a single case of each test",
    )
    parser.addoption("--no-skips", action="store_true", help="count a skip as a failure")


def pytest_configure(config):
    default = "cuda" if jax.default_backend() == "gpu" else "cpu"
    platform = config.option.platform = config.option.platform or default
    jax.config.update("jax_default_device", jax.devices("cuda" if platform == "cuda" else "cpu")[0])
    if platform == "cuda":  # The tests compare with JAX's products, which would use TF32.
        jax.config.update("jax_default_matmul_precision", "highest")
    if platform == "via-host":
        via_host.is_needed = lambda call, platform: True
    if platform == "no-gpu":
        no_gpu.runtime()  # Before a test file imports CuPy.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    platform = config.option.platform
    lacking = {
        "cpu_only": platform != "cpu",
        "real_gpu": platform == "no-gpu",
        "two_gpus": platform == "cuda" and jax.device_count() < 2,
    }
    unfit = {item for item in items if any(lacking.get(m.name) for m in item.iter_markers())}
    if platform in ("via-host", "no-gpu"):
        # A new process would not be on this platform, and would only repeat the CPU's test.
        unfit |= {
            item
            for item in items
            if selection.calls(item, "run_script", "run_forked", "start_script")
        }
    unfit |= selection.repeats([item for item in items if item not in unfit], config.option.cases)
    config.hook.pytest_deselected(items=list(unfit))
    items[:] = [item for item in items if item not in unfit]
    # The tests of a file share many small programs, so one process runs them all. Those that throw
    # JAX's programs away come first.
    items.sort(key=lambda item: not selection.calls(item, "clear_caches"))
    for item in items:
        group = "first" if selection.calls(item, "clear_caches") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_logstart(started=itertools.count()):  # noqa: B008
    """Many tests collect garbage or search the heap, which need not cover what others have left."""
    if next(started) % 20 == 0:
        gc.collect()
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _without_skips(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_skips(collector.config, (yield))


def _without_skips(config, report):
    if report.skipped and config.option.no_skips and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


@pytest.fixture
def on_gpu(request):
    return request.config.option.platform in ("cuda", "no-gpu")


@pytest.fixture
def stand_in(monkeypatch):
    """Lowers callbacks as for CUDA, and runs them on the stand-in for a GPU."""
    pytest.importorskip("cupy_backends")
    no_gpu.lower_as_for_cuda(monkeypatch)
    no_gpu.make_the_first_call()
    runtime = no_gpu.runtime()
    runtime.operations.clear()
    runtime.synchronizations = 0
    yield runtime
    no_gpu.assert_no_stray_work()


@pytest.fixture(autouse=True)
def _on_the_platform(request):
    if request.config.option.platform == "no-gpu":
        request.getfixturevalue("stand_in")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _no_failure_left_behind():
    """JAX would raise a test's deliberate failure again at the next `effects_barrier`."""
    yield
    jax._src.dispatch.runtime_tokens.clear()
