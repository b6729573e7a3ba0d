"""Runs the code in the README, the manual and the notebooks."""

import inspect
import pathlib
import re
import subprocess
import sys

import pytest

import jaxcb

from support import run_script

ROOT = pathlib.Path(__file__).parents[2]


def code_in(text):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))


def code_of(page):
    return code_in(page.read_text())


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code_of(page)]
# Each of these two takes over a minute.
NOTEBOOKS = [
    pytest.param(path, marks=[pytest.mark.exhaustive] * (path.stem[0] in "24"))
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    run_script(code_of(page), preamble="", JAX_PLATFORMS="cpu")


def test_each_public_docstring_has_an_example_that_runs():
    public = [getattr(jaxcb, name) for name in jaxcb.__all__]
    public += [item for name, item in inspect.getmembers(jaxcb.BufferCallback) if name[0] != "_"]
    examples = {item.__name__: code_in(inspect.getdoc(item)) for item in public}
    assert all(examples.values()), examples
    imports = "import ctypes.util, pytest, torch\nfrom concurrent.futures import BrokenExecutor\n"
    run_script(imports + "\n".join(examples.values()), JAX_PLATFORMS="cpu")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path):
    nbformat = pytest.importorskip("nbformat")
    client = pytest.importorskip("nbclient").NotebookClient

    notebook = nbformat.read(path, as_version=4)
    saved = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in saved), "Run `make notebooks`."
    client(notebook, resources={"metadata": {"path": path.parent}}).execute()


def test_type_checkers_see_the_options_and_the_wrapped_function(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(
        "import jaxcb\n"
        "@jaxcb.buffer_callback(vmap_method='parallel')\n"
        "def f(x: int, out: str) -> None: ...\n"
        "bare: jaxcb.BufferCallback = f\n"
        "f.__wrapped__(1, out=2)\n"
        "jaxcb.buffer_callback(vmap_method='paralel')\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"user.py:(\d+): error", report) == ["5", "6"], report


def test_the_ensemble_example():
    pytest.importorskip("loky")
    example = [sys.executable, ROOT / "examples" / "calibrate.py"]
    done = subprocess.run(example, capture_output=True, text=True, cwd=ROOT / "examples")
    assert done.returncode == 0, done.stderr
    assert "estimated rates" in done.stdout
    assert "48/48" in done.stderr
    assert "OverflowError: the model is unstable" in done.stderr


def test_a_notebook_shows_a_widget_and_sends_its_function_to_workers(tmp_path):
    nbformat = pytest.importorskip("nbformat")
    cells = [nbformat.v4.new_code_cell(code_of(ROOT / "docs" / "ensembles.md"))]
    notebook = nbformat.v4.new_notebook(cells=cells)
    pytest.importorskip("nbclient").NotebookClient(notebook).execute(cwd=tmp_path)
    shown = [kind for output in notebook.cells[0].outputs for kind in output.get("data", ())]
    assert "application/vnd.jupyter.widget-view+json" in shown
