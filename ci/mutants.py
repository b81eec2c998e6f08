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
    ("2 small", "_core/accuracy.py", "tolerance / 2 * values", "tolerance * 1e18 * values", "properties"),
    ("2 mean", "_core/affine.py", "_SMALL_MEAN = 4", "_SMALL_MEAN = 4e30", "faults"),
    ("2 stream", "_fit/stream/solving.py", "if doubtful.any():", "if False:", "stream"),
    ("2 gives up", "_solvers/krylov.py", "(found := lanczos(deflated.search())) is None:", "True:", "solvers"),
    ("2 tol", "_solvers/krylov.py", "options.tol or ", "", "solvers"),
    ("2 lanes", "_backends/strips.py", "lanes[...] = 0", "pass", "kernels"),
    ("2 uncentred", "_fit/steps/moments_pass.py", "SHARE = 0.97", "SHARE = 2", "kernels"),
    ("2 mle", "_fit/steps/n_components.py", "return 1 + int(", "return 2 + int(", "faults"),
    ("3 signs", "_core/components.py", "vectors * (deciding / xp.abs(deciding))", "vectors", "estimators"),
    ("3 ties", "_core/components.py", "{32: 2e-5, 64: 1e-9}", "{32: 0, 64: 0}", "faults"),
    ("3 seed", "_solvers/krylov.py", "seed=options.seed", "seed=0", "solvers"),
    ("3 global", "_backends/random.py", "    count = rows", "    np.random.random()\n    count = rows", "solvers"),
    ("4 noise", "_core/affine.py", "variances > spec.asarray(axes.noise_floor)", "variances > -1", "faults"),
    ("4 constant", "_core/scaling.py", "variances > rounding**2", "variances > 0", "faults"),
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
    ("2 widen", "_fit/stream/precision.py", "(allowed := _allowed_error(both, scaling, options)) / 2", "(allowed := math.inf)", "stream"),
    ("2 bound", "_core/sketch.py", "= dropped + ", "= 0 * dropped + ", "properties"),
    ("2 changed", "_data/chunked.py", "if total.checksum != self.checksums[0]", "if False", "stores"),
    ("2 locked", "_solvers/krylov.py", "_REACH = 1e-6", "_REACH = -1", "sparse"),
    ("2 twice", "_solvers/krylov.py", "vectors = orthonormal(", "orthonormal(", "solvers"),
    ("2 em", "_core/ppca.py", " + lift.T @ t.covariance @ lift", "", "missing"),
    ("2 ties", "_core/derivatives.py", "return linear + half + half.mT", "return linear", "whitening"),
    ("6 nan", "_fit/stack/under_tracer.py", "good = good & fit.in_range(output, scaled, found)", "pass", "tracing"),
    ("lean", "_backends/strips.py", "_NARROWEST = 8, 128", "_NARROWEST = 1, 128", "budgets"),
    ("percentile", "_fit/steps/thresholds.py", "0.95, 1.645", "0.95, -1.645", "starting_points"),
    ("faded loss", "_core/sketch.py", "self.lost * share", "self.lost * 0", "sketch"),
    ("sketch size", "_fit/stream/sketching.py", "_SIZE_PER_COMPONENT * k", "k", "sketch"),
    ("em noise", "_fit/missing/em.py", "k, -1) + factors.noise", "k, -1)", "missing"),
    ("em spread", "_fit/missing/em.py", "variances + factors.noise *", "variances + 0 *", "missing"),
    ("em tol", "_fit/missing/em.py", "options.tol or ", "", "missing"),
    ("merged range", "_fit/stream/state.py", "return both.checked(options)", "return both", "stream"),
    ("one count", "_fit/stack/eager.py", "fixed_count=True", "fixed_count=False", "function"),
    ("remainder", "_fit/traced/gradients.py", "rest, span.basis)", "0 * rest, span.basis)", "tracing"),
    ("masked zca", "_api/projection.py", "floor, -floor - spec.tiny)", "floor, floor)", "tracing"),
    ("probes", "_core/deflation.py", "errors = typical * ", "errors = 0 * typical * ", "estimates"),
    ("unprobed", "_fit/steps/sample.py", "weights = self.can_be_probed * ", "weights = ", "estimates"),
    ("assembly", "_core/deflation.py", "extended[d:, d:] / 2", "extended[d:, d:] / 2.001", "planning"),
    ("absorption", "_fit/steps/solve.py", "rounding + lost", "rounding", "estimates"),
    ("own rounding", "_fit/steps/solve.py", "solution.rounding[:k]", "status.errors[:k]", "estimates"),
    ("absorbing stream", "_fit/stream/precision.py", "PRODUCT_ERROR * bearable * later", "math.inf", "estimates"),
    ("tail angles", "_solvers/tail.py", "head + angles.mT @ tail", "head", "planning"),
    ("tail shifts", "_solvers/tail.py", "image @ tail.mT - shifts", "image @ tail.mT", "planning"),
    ("byte panels", "_data/integers.py", "_EXACT_ROWS = 1024", "_EXACT_ROWS = 2048", "planning"),
    ("dead columns", "_data/sampling.py", "if not xp.any(tiny):", "if True:", "planning"),
    ("measured eigh", "_core/accuracy.py", "left * left * shares", "0 * left * shares", "estimates"),
    ("left over", "_solvers/krylov.py", "not_found=self._not_found(found, errors) if locked.count else None", "not_found=None", "sparse"),
    ("close signs", "_fit/steps/finalize.py", "vectors[close] = others", "pass", "function"),
    ("transposed", "_interop/transposed.py", "if found is None:", "if True:", "stores"),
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
