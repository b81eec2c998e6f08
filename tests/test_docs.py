"""Every Python example in the README and the manual runs, and prints what is shown.

A `text` block directly after a `python` block is the output of that code.
"""

import ast
import io
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
from torch_releases import needs_torch

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
}
BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
PICTURE = r"!\[[^\]]*\]\(pictures/(.*?)\)"
ON_A_GPU = "docs/gpu.md"


class Example(NamedTuple):
    code: str
    shown_output: str  # empty if the page shows none

    @property
    def libraries(self):
        return re.findall(r"^(?:from|import) (\w+)", self.code, re.M)


EXAMPLES = {
    page: [Example(*block) for block in BLOCK.findall(text)]
    for page, text in PAGES.items()
}


def run(page, examples):
    names = {"__name__": "__main__"}
    for example in examples:
        for library in example.libraries:
            pytest.importorskip(library)
        if re.search(r'torch\.(vmap|func|compile)|"meta"', example.code):
            needs_torch("2.9")
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(example.code, page, "exec"), names)
        if example.shown_output:
            # The padding of a table differs between releases of NumPy and pandas.
            assert printed.getvalue().split() == example.shown_output.split()


@pytest.mark.parametrize(
    "page", [page for page, found in EXAMPLES.items() if found and page != ON_A_GPU]
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        run(page, EXAMPLES[page])
    finally:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
    saved = {picture.name for picture in tmp_path.glob("*.png")}
    assert saved == set(re.findall(PICTURE, PAGES[page])) - {"patches.png"}


@pytest.mark.only("cupy")
def test_the_page_on_a_gpu(backend):
    run(ON_A_GPU, EXAMPLES[ON_A_GPU])


def test_each_picture_follows_the_code_that_draws_it():
    manual = "".join(PAGES.values())
    pairs = re.findall(rf"```py(?:thon)?\n([^`]*)```\n\n{PICTURE}", manual)
    code_of = {name: code for code, name in pairs}
    assert set(code_of) == {picture.name for picture in (DOCS / "pictures").iterdir()}
    # This one needs a model, so the page quotes its script.
    script = (DOCS / "examples" / "patches.py").read_text("utf-8")
    assert all(line in script for line in code_of.pop("patches.png").splitlines())
    assert all(f'savefig("{name}")' in code for name, code in code_of.items())


def test_every_warning_is_explained():
    messages = [
        ast.unparse(node.args[0])
        for file in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "warn"
    ]
    quotes = re.findall(r'^\| "(.*?)" \|', PAGES["docs/warnings.md"], re.M)
    assert len(quotes) == len(messages)
    assert not [text for text in messages if not any(quote in text for quote in quotes)]


def test_the_tests_in_the_cpu_only_ci_recipe_pass(tmp_path):
    for library in ("torch", "array_api_strict"):
        pytest.importorskip(library)
    needs_torch("2.9")
    code = "\n".join(
        example.code for example in EXAMPLES["docs/recipes/cpu-only-ci.md"]
    )
    (tmp_path / "test_recipe.py").write_text(code, "utf-8")
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_travelling_waves(capsys):
    pytest.importorskip("scipy")
    runpy.run_path(f"{ROOT}/docs/examples/waves.py")
    printed = capsys.readouterr().out
    assert re.search(r"needs 4 modes.*needs 2:", printed, re.S)
    assert re.findall(r"wavenumber (.*), frequency (.*)", printed) == [
        ("3.0", "10.0"),
        ("-5.0", "17.0"),
    ]


@pytest.mark.parametrize(
    ("script", "lines"),
    [("breast_cancer", ["44.27%", "18.97%"]), ("digits", ["from 4.00 to 2."])],
)
def test_demo(script, lines, tmp_path, monkeypatch, capsys):
    for library in ("sklearn", "pandas"):
        pytest.importorskip(library)
    pyplot = pytest.importorskip("matplotlib.pyplot")
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path)])
    runpy.run_path(f"{ROOT}/docs/examples/{script}.py")
    pyplot.close("all")
    printed = capsys.readouterr().out
    assert all(line in printed for line in lines)
    assert any(tmp_path.glob("*.png"))
