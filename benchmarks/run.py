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

CPU_PARTS = ["calls", "derivatives", "native", "parallel", "memory", "operands"]


def describe_machine() -> str:
    pages = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")
    setting = pages.read_text().split("[")[1].split("]")[0] if pages.exists() else "none"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "numpy"))
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"{jax.devices()[0].device_kind}, huge pages: {setting}; "
        f"Python {platform.python_version()}, {versions}\n"
    )


def run_on_cpu(parts: list[str], rounds: int) -> None:
    import beyond_python
    import calls
    import derivatives
    import footprint

    for part, cases in (
        ("calls", calls.cases),
        ("derivatives", derivatives.cases),
        ("native", beyond_python.native_cases),
        ("parallel", beyond_python.parallel_cases),
    ):
        if part in parts:
            compare(cases(), rounds)
    if "memory" in parts:
        footprint.peak_memory()
        footprint.leaks()
    if "operands" in parts:
        footprint.cost_per_operand(rounds)


def run_on_gpu(rounds: int) -> None:
    import gpu

    compare(gpu.call_cases(), rounds)
    compare(gpu.bandwidth_cases(), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CPU_PARTS, default=CPU_PARTS)
    parser.add_argument("--gpu", action="store_true", help="run the GPU rows instead")
    parser.add_argument("--rounds", type=int, default=25, help="each time is the best of these")
    options = parser.parse_args()

    # Through the environment, so that the processes which measure memory get it too.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if options.gpu else "cpu"
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    print(describe_machine(), flush=True)
    if options.gpu:
        run_on_gpu(options.rounds)
    else:
        run_on_cpu(options.only, options.rounds)


if __name__ == "__main__":
    main()
