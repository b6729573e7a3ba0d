"""Times jaxcb beside its alternatives, in one process, and prints Markdown tables."""

import argparse
import importlib.metadata
import os
import pathlib
import platform

# CuPy needs some of the GPU's memory too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from timing import compare

MODULES_OF_CASES = {
    "calls": "calls",
    "native": "beyond_python",
    "derivatives": "derivatives",
    "parallel": "cores",
    "pytorch": "pytorch",
    "tracing": "tracing",
}
CPU_PARTS = [
    "jobs",
    *MODULES_OF_CASES,
    "pools",
    "differences",
    "accuracy",
    "gpt2",
    "memory",
    "operands",
]


def describe_machine() -> str:
    pages = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")
    setting = pages.read_text().split("[")[1].split("]")[0] if pages.exists() else "none"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "numpy"))
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"{jax.devices()[0].device_kind}, huge pages: {setting}; "
        f"Python {platform.python_version()}, {versions}\n"
    )


def run_on_cpu(parts: list[str], rounds: int, plot: str | None) -> None:
    """Each part imports only what it needs."""
    if "jobs" in parts:
        importlib.import_module("job_report").report(rounds, plot)
    for part, module in MODULES_OF_CASES.items():
        if part in parts:
            compare(importlib.import_module(module).cases(), rounds)
    if "pools" in parts:
        compare(importlib.import_module("cores").pool_cases(crashes=False), rounds)
        compare(importlib.import_module("cores").pool_cases(crashes=True), 1)
    if "differences" in parts:
        importlib.import_module("black_boxes").report(rounds)
        importlib.import_module("black_boxes").report_errors()
        importlib.import_module("black_boxes").report_compilation(rounds)
    if "accuracy" in parts:
        importlib.import_module("accuracy").report()
    if "tracing" in parts:
        importlib.import_module("tracing").growth(rounds)
    if "gpt2" in parts:
        compare(importlib.import_module("gpt2").cases(), min(rounds, 7))
        importlib.import_module("gpt2").peak_memory()
    if "memory" in parts:
        importlib.import_module("footprint").peak_memory()
        importlib.import_module("footprint").leaks()
    if "operands" in parts:
        importlib.import_module("footprint").cost_per_operand(rounds)


def run_on_gpu(rounds: int) -> None:
    import gpu

    compare(gpu.call_cases(), rounds)
    compare(gpu.bandwidth_cases(), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CPU_PARTS, default=CPU_PARTS)
    parser.add_argument("--skip", nargs="+", choices=CPU_PARTS, default=[])
    parser.add_argument("--gpu", action="store_true", help="run the GPU rows instead")
    parser.add_argument("--rounds", type=int, default=25, help="each time is the best of these")
    parser.add_argument("--plot", help="where to save a picture of the jobs")
    options = parser.parse_args()

    # Through the environment, so that the processes which measure memory get it too.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if options.gpu else "cpu"
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    print(describe_machine(), flush=True)
    if options.gpu:
        run_on_gpu(options.rounds)
    else:
        parts = [part for part in options.only if part not in options.skip]
        run_on_cpu(parts, options.rounds, options.plot)


if __name__ == "__main__":
    main()
