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
    ("1 type", "_api/attributes.py", "return spec.copy(function(", "return spec.factorization.copy(function(", "estimators"),
    ("1 half", "_data/matrix.py", "return y if y.dtype == dtype else spec.xp.astype(y, dtype)", "return y", "settings"),
    ("2 small", "_core/accuracy.py", "5e-9 if bits == 64 else 5e-5", "1e9", "properties"),
    ("2 mean", "_core/affine.py", "- 4 * spread", "- 4e30 * spread", "faults"),
    ("2 stream", "_fit/one_pass.py", "if doubtful.any():", "if False:", "stream"),
    ("2 gives up", "_solvers/krylov.py", "if found is None:", "if True:", "solvers"),
    ("2 tol", "_solvers/krylov.py", "options.tol or ", "", "solvers"),
    ("2 lanes", "_backends/strips.py", "lanes[...] = 0", "pass", "kernels"),
    ("2 uncentred", "_fit/measure.py", "0.75, 0.97", "0.75, 2", "kernels"),
    ("2 mle", "_fit/rank.py", "return 1 + int(", "return 2 + int(", "faults"),
    ("3 signs", "_core/spectrum.py", "vectors * (lead / xp.abs(lead))", "vectors", "estimators"),
    ("3 ties", "_core/spectrum.py", "_TIE[bits]", "0", "faults"),
    ("3 seed", "_solvers/krylov.py", "seed=options.seed", "seed=0", "solvers"),
    ("3 global", "_backends/random.py", "    reach =", "    np.random.random()\n    reach =", "solvers"),
    ("4 noise", "_core/affine.py", "variances > spec.asarray(fit.noise_floor)", "variances > -1", "faults"),
    ("4 constant", "_core/scaling.py", "varies = spread > blur", "varies = spread > 0", "faults"),
    ("4 range", "_fit/project.py", "if doubtful and", "if False and", "refusals"),
    ("5 blocks", "_data/blocks.py", "return cut(length, step - step % RUN)", "return cut(length, length)", "memory"),
    ("5 wide", "_solvers/costs.py", "if self.n >= self.d or", "if True or", "faults"),
    ("5 device", "_data/blocks.py", "2**27, 3 * 2**29, 1 / 6", "2**27, 2**33, 1 / 2", "budgets"),
    ("6 fit", "_api/batch.py", "x, names = self._read", "self._state = None; x, names = self._read", "refusals"),
    ("6 save", "_io/files.py", 'with draft.open("xb")', 'with (draft := target).open("wb")', "saving"),
    ("6 keys", "_io/records.py", '"live": ', '"count": ', "saving"),
    ("7 in", "_backends/torch.py", "enabled=False", "enabled=True", "settings"),
    ("7 tf32", "_backends/torch.py", "self.accumulation if lowered else self", "self", "settings"),
    ("7 out", "_backends/threads.py", " or not _alone():", ":", "threads"),
    ("2 widen", "_fit/precision.py", "(allowed := _allowed(both, options)) / 2", "(allowed := math.inf)", "stream"),
    ("2 bound", "_core/sketch.py", "(dropped + 64", "(0 * dropped + 64", "properties"),
    ("2 changed", "_data/chunked.py", "if checksum != self.checksums[0]", "if False", "stores"),
    ("2 locked", "_solvers/krylov.py", "= 1e-6, 1e-11", "= -1, 1e-11", "sparse"),
    ("2 twice", "_solvers/krylov.py", "vectors = orthonormal(", "orthonormal(", "solvers"),
    ("2 em", "_core/ppca.py", " + lift.T @ spread @ lift", "", "gaps"),
    ("2 ties", "_core/derivatives.py", "return linear + half + half.mT", "return linear", "whitening"),
    ("6 nan", "_fit/stacks.py", "good = good & traced.in_range(output, rows, found, axes)", "pass", "tracing"),
    ("lean", "_backends/strips.py", "_NARROWEST = 8, 128", "_NARROWEST = 1, 128", "budgets"),
    ("jacobi", "_backends/torch.py", "old = many and", "old = False and", "budgets"),
)  # fmt: skip


def noticed(file: str, old: str, new: str, tests: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "src/anypca", Path(folder) / "anypca") / file
        source = path.read_text()
        if source.count(old) != 1:
            sys.exit(f"{file} has {source.count(old)} of {old!r}; update the mutant.")
        path.write_text(source.replace(old, new))
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-x",
            *ROOT.glob(f"tests/*/test_{tests}.py"),
        ]
        run = subprocess.run(
            [*command, "--backends", "numpy,torch-cpu,torch-as-h100,torch-as-rtx"],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": folder},
            capture_output=True,
        )
    return run.returncode == 1  # any other code means that no test ran to a failure


if __name__ == "__main__":
    missed = 0
    for promise, *mutant in MUTANTS:
        if sys.argv[1:] and promise not in sys.argv[1:]:
            continue
        caught = noticed(*mutant)
        missed += not caught
        print(f"{promise}: {'caught' if caught else 'MISSED'}", flush=True)
    sys.exit(missed > 0)
