"""Break each promise in a copy of the source, and check that the tests notice."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# What is broken, in which file, from what to what, and the tests that must fail.
MUTANTS = (
    ("1 type", "_estimator.py", "model.place.own(function(", "model.place.wide.own(function(", "pca"),
    ("1 half", "_projection.py", "astype(y, float_type(data),", "astype(y, y.dtype,", "settings"),
    ("2 small", "_solvers/errors.py", "5e-9 if home.bits == 64 else 5e-5", "1e9", "properties"),
    ("2 mean", "_projection.py", "<= 4 * (spread", "<= 4e30 * (spread", "faults"),
    ("2 stream", "_stream.py", "values < bound *", "values < 0 *", "stream"),
    ("3 signs", "_model.py", "vectors * signs(vectors, values, home.bits)", "vectors", "pca"),
    ("3 ties", "_linalg.py", "1e-9 if bits == 64 else 2e-5", "0", "faults"),
    ("4 noise", "_projection.py", "where(variances > floors,", "where(variances > -1,", "faults"),
    ("4 range", "_projection.py", "if not math.isfinite(probe)", "if False", "refusals"),
    ("5 blocks", "_rows.py", "return cut(length, step -", "return cut(length, length or step -", "memory"),
    ("5 wide", "_solvers/choose.py", "if self.n >= self.d else", "if True else", "faults"),
    ("6 fit", "_pca.py", "x, names = _frames", "self._state = None; x, names = _frames", "refusals"),
    ("6 save", "_files.py", 'with draft.open("xb")', 'with (draft := target).open("wb")', "saving"),
    ("7 in", "_backend/settings.py", "enabled=False", "enabled=True", "settings"),
    ("7 out", "_backend/override.py", "self._undo[-1]()", "pass", "settings"),
)  # fmt: skip


def noticed(file: str, old: str, new: str, tests: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "src/anypca", Path(folder) / "anypca") / file
        source = path.read_text()
        if source.count(old) != 1:
            sys.exit(f"{file} has {source.count(old)} of {old!r}; update the mutant.")
        path.write_text(source.replace(old, new))
        command = [sys.executable, "-m", "pytest", "-x", f"tests/test_{tests}.py"]
        run = subprocess.run(
            [*command, "--backends", "numpy,torch-portable"],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": folder},
            capture_output=True,
        )
    return run.returncode == 1  # any other code means that no test ran to a failure


if __name__ == "__main__":
    missed = 0
    for promise, *mutant in MUTANTS:
        caught = noticed(*mutant)
        missed += not caught
        print(f"promise {promise}: {'caught' if caught else 'MISSED'}", flush=True)
    sys.exit(missed > 0)
