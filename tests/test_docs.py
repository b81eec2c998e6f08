"""Every Python example in the README and the manual runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    p.name: re.findall(r"```python\n(.*?)```", p.read_text("utf-8"), re.S)
    for p in PAGES
}


@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks])
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in EXAMPLES[page]:
        for library in re.findall(r"^(?:from|import) (\w+)", block, re.M):
            pytest.importorskip(library)
        exec(compile(block, page, "exec"), names)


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
