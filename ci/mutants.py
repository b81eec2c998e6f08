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
    ("1 type", "_api/attributes.py", "y = spec.copy(function(", "y = spec.factorization.copy(function(", "estimators"),
    ("1 half", "_data/matrix.py", "return y if y.dtype == dtype else spec.xp.astype(y, dtype)", "return y", "settings"),
    ("2 small", "_core/accuracy.py", "tolerance / 2 * values", "tolerance * 1e18 * values", "properties"),
    ("2 mean", "_model/apply.py", "_SMALL_MEAN = 4", "_SMALL_MEAN = 4e30", "faults"),
    ("2 stream", "_fit/stream/solving.py", "if not doubtful.any():", "if True:", "stream"),
    ("2 gives up", "_solvers/krylov.py", "(found := lanczos(deflated.search())) is None:", "True:", "solvers"),
    ("2 tol", "_solvers/krylov.py", "options.tol or ", "", "solvers"),
    ("2 lanes", "_backends/strips.py", "lanes[...] = 0", "pass", "kernels"),
    ("2 uncentred", "_moments/kernels.py", "most_mean_share = 0.97", "most_mean_share = 2", "kernels"),
    ("2 mle", "_fit/n_components.py", "return 1 + int(", "return 2 + int(", "faults"),
    ("3 signs", "_core/components.py", "vectors / (deciding / xp.abs(deciding))", "vectors", "estimators"),
    ("3 ties", "_core/components.py", "{32: 2e-5, 64: 1e-9}", "{32: 0, 64: 0}", "faults"),
    ("3 seed", "_solvers/krylov.py", "seed=options.seed", "seed=0", "solvers"),
    ("3 global", "_backends/random.py", "    count = rows", "    np.random.random()\n    count = rows", "solvers"),
    ("4 noise", "_model/axes.py", "spec.asarray(self.noise_floor) if power > 0 else 0", "-1", "faults"),
    ("4 constant", "_moments/scaling.py", "variances > rounding**2", "variances > 0", "faults"),
    ("4 range", "_model/apply.py", "if doubtful and", "if False and", "refusals"),
    ("5 blocks", "_data/blocks.py", "return cut(length, step - step % RUN)", "return cut(length, length)", "memory"),
    ("5 wide", "_solvers/costs.py", "if self.n >= self.d or", "if True or", "faults"),
    ("5 device", "_data/blocks.py", "2**27, 3 * 2**29, 1 / 6", "2**27, 2**33, 1 / 2", "budgets"),
    ("6 fit", "_api/batch.py", "given = self._read_to_fit(", "self._state = None; given = self._read_to_fit(", "refusals"),
    ("6 save", "_io/files.py", 'with draft.open("xb")', 'with (draft := target).open("wb")', "saving"),
    ("6 keys", "_io/records.py", '"live": ', '"count": ', "saving"),
    ("7 in", "_backends/torch.py", "enabled=False", "enabled=True", "settings"),
    ("7 tf32", "_backends/torch.py", "_MATMUL_TYPES.get(switches.matmul.fp32_precision, \"half\")", "\"float32\"", "settings"),
    ("7 out", "_backends/threads.py", " or not _alone():", ":", "threads"),
    ("2 widen", "_moments/allowance.py", "if is_allowed:", "if True:", "stream"),
    ("2 bound", "_moments/sketch.py", "= dropped + ", "= 0 * dropped + ", "properties"),
    ("2 changed", "_data/chunked.py", "if total.checksum != self.checksums[0]", "if False", "stores"),
    ("2 locked", "_solvers/krylov.py", "_REACH = 1e-6", "_REACH = -1", "sparse"),
    ("2 twice", "_solvers/krylov.py", "vectors = orthonormal(", "orthonormal(", "solvers"),
    ("2 ties", "_core/perturbation.py", "return linear + half + half.mT", "return linear", "whitening"),
    ("6 nan", "_fit/traced.py", "good = good & arrays.pop(\"in_range\")", "arrays.pop(\"in_range\")", "tracing"),
    ("lean", "_backends/strips.py", "_NARROWEST = 8, 128", "_NARROWEST = 1, 128", "budgets"),
    ("percentile", "_fit/n_components.py", "0.95, 1.645", "0.95, -1.645", "starting_points"),
    ("faded loss", "_moments/sketch.py", "self.lost * share", "self.lost * 0", "sketch"),
    ("10 sequences", "_inputs/batches.py", "if after_sequences:", "if False:", "lists"),
    ("10 mask", "_inputs/reader.py", "(values == 0) | (values == 1)", "values == 2", "lists"),
    ("9 items", "_inputs/alignment.py", "if order := each.of(item):", "if order := None:", "labels"),
    ("half floor", "_backends/arrays.py", "_NARROW_SHARE = 1 / 8", "_NARROW_SHARE = 0", "half_types"),
    ("half tight", "_backends/arrays.py", "_NARROW_SHARE = 1 / 8", "_NARROW_SHARE = 1", "half_types"),
    ("10 origins", "_fit/stream/origins.py", "if (both[1:] == both[:-1]).any():", "if False:", "counting"),
    ("kept rows", "_moments/merging.py", "matrix /= moments.weight", "pass", "wide_streams"),
    ("merged range", "_fit/stream/state.py", "return both.checked(options)", "return both", "stream"),
    ("one count", "_options.py", "fixed_count=k == most", "fixed_count=False", "function"),
    ("remainder", "_fit/derivatives.py", "rest, basis), coupling", "0 * rest, basis), coupling", "tracing"),
    ("masked zca", "_api/results.py", "floor, -floor - spec.tiny)", "floor, floor)", "tracing"),
    ("probes", "_moments/probes.py", "return bound * squared", "return 0 * bound * squared", "estimates"),
    ("standard errors", "_moments/probes.py", "_STANDARD_ERRORS = 3", "_STANDARD_ERRORS = 0", "estimates"),
    ("faint", "_moments/probes.py", "variances * faint", "variances * 0", "estimates"),
    ("mean's error", "_moments/probes.py", "_RMS_MARGIN = 2", "_RMS_MARGIN = 0", "estimates"),
    ("biased", "_core/accuracy.py", "BIASED = 3", "BIASED = 1", "estimates"),
    ("copies", "_core/accuracy.py", "BIASED * spec.asarray(copies)", "BIASED + 0 * norms", "estimates"),
    ("tied errors", "_core/accuracy.py", "_TIED = 0.45", "_TIED = 0.0", "estimates"),
    ("shift dither", "_core/centring.py", "2.0**-9", "0.0", "estimates"),
    ("tail order", "_solvers/tail.py", "xp.argsort(-values, stable=True)", "xp.argsort(0 * values, stable=True)", "estimates"),
    ("tf32 override", "_backends/hardware.py", '"NVIDIA_TF32_OVERRIDE"', '"UNSET"', "settings"),
    ("eigh size", "_backends/hardware.py", "_CUSOLVER_ROWS if self.is_nvidia else ", "", "budgets"),
    ("mapped eigh", "_backends/torch.py", "and _is_wrapped(matrix)", "and False", "budgets"),
    ("assembly", "_moments/deflation.py", "@ directions / 2", "@ directions / 2.001", "planning"),
    ("absorption", "_fit/solve.py", "status.errors + lost", "status.errors", "estimates"),
    ("own rounding", "_fit/solve.py", "sum_between(rounding, k),", "0.0,", "estimates"),
    ("absorbing stream", "_moments/allowance.py", "PRODUCT_ERROR * bearable * later", "math.inf", "estimates"),
    ("tail angles", "_solvers/tail.py", "head.vectors + angles.mT @ halfway", "head.vectors", "planning"),
    ("tail shifts", "_solvers/tail.py", " - angles @ coupling.mT", "", "planning"),
    ("byte panels", "_moments/kernels.py", "_EXACT_ROWS = 1024", "_EXACT_ROWS = 2048", "planning"),
    ("dead columns", "_data/sampling.py", "if not xp.any(tiny):", "if True:", "planning"),
    ("measured eigh", "_core/accuracy.py", "left * left * shares", "0 * left * shares", "estimates"),
    ("left over", "_solvers/krylov.py", "not_found=self._not_found(found, errors) if locked.count else None", "not_found=None", "sparse"),
    ("close signs", "_fit/finish.py", "vectors[close] = others", "pass", "function"),
    ("transposed", "_interop/transposed.py", "if found is None:", "if True:", "stores"),
    ("exact sums", "_backends/split.py", "_LENGTH, _PEAK = 3800.0,", "_LENGTH, _PEAK = 7600.0,", "consumer_cards"),
    ("tf32 peak", "_backends/split.py", "3800.0, 2040.0", "3800.0, 3800.0", "consumer_cards"),
    ("dither", "_backends/split.py", "slice(0, RUN), 1) / 3**0.5", "slice(0, RUN), 1) * 0", "consumer_cards"),
    ("fractions", "_backends/split.py", "(whole + coarse).mT @ fractions", "0", "consumer_cards"),
    ("tf32 scores", "_core/affine.py", "if under_tf32:", "if False:", "consumer_cards"),
    ("tf32 tail", "_solvers/tail.py", "problem.rows.for_products()", "problem.rows", "consumer_cards"),
    ("null stream", "_moments/allowance.py", "covariance + half + half.mT", "covariance", "consumer_cards"),
    ("card sample", "_fit/plan.py", "SAMPLED_WORK = 2**32", "SAMPLED_WORK = 2**62", "consumer_cards"),
    ("old card", "_backends/hardware.py", "ignores_tf32=capability < (8, 0)", "ignores_tf32=False", "kernels"),
    ("few matrices", "_backends/hardware.py", "_CUSOLVER_MATRICES if self.is_nvidia else ", "", "budgets"),
    ("half sums", "_backends/torch.py", "and matmul.allow_fp16_accumulation", "and False", "kernels"),
    ("8 regression", "_fit/missing/regression.py", "(-1, q + 1, q + 1)) + of_u", "(-1, q + 1, q + 1))", "missing"),
    ("8 uncertainty", "_fit/missing/expectation.py", "yield [products(rows)]", "pass", "missing"),
    ("8 operator", "_fit/missing/expectation.py", "yield [(v @ rows.mT) @ rows]", "pass", "missing_worth"),
    ("8 noise", "_fit/missing/expectation.py", "return missing * gaussian.noises", "return 0 * gaussian.noises", "missing"),
    ("8 rank", "_fit/missing/fit.py", "moments.d + 1", "0", "missing_worth"),
    ("2 graded", "_solvers/covariance.py", "graded=True", "graded=False", "stream"),
    ("8 q", "stats.py", "if calibrated else None", "if False else None", "missing_worth"),
    ("8 units", "_fit/missing/fit.py", "columns.variances * used) ** 0.5", "0 * columns.variances)", "missing_worth"),
    ("8 limits", "_fit/missing/calibration.py", "if not any_missing(rows.spec, x):", "if True:", "missing_worth"),
    ("8 implied", "_fit/missing/implied.py", "if model.remaining_moments is not None:", "if False:", "missing_hard"),
    ("8 chance", "_fit/missing/implied.py", "_ROWS_EACH = 4", "_ROWS_EACH = 0", "missing_hard"),
    ("8 capped", "_fit/missing/implied.py", "factors * xp.minimum(room, 1.0) ** 0.5", "factors", "missing_hard"),
    ("8 no factor", "_fit/missing/implied.py", "eigen.values > 0, gains, 0.0", "eigen.values > 0, gains, gains", "missing_hard"),
    ("8 residual", "_fit/missing/implied.py", "(convert(model.noise_floor) * gains) ** 2", "0 * gains", "missing_hard"),
    ("8 qr", "_core/ppca.py", "is_ill = conditions > most_condition", "is_ill = conditions < 0", "missing_hard"),
    ("8 singular", "_fit/missing/of_model.py", "if is_singular(model) and", "if False and", "missing_hard"),
    ("em tol", "_fit/missing/em.py", "job.tol or ", "", "missing"),
    ("select rest", "_model/model.py", "discarded = discarded.including(variances * is_real)", "pass", "select"),
    ("select zca", "_api/results.py", "zero_with_derivatives(spec, fitted.variances) / largest", "0 * fitted.variances", "select"),
    ("joined", "_data/dense.py", "if whole or spec.is_contiguous(x):", "if True:", "feature_axes"),
    ("svd null", "_api/svd.py", "rows = own.asarray(exact) + (rows - fixed)", "pass", "svd"),
    ("recompute", "torch/_hooks.py", "_current_graph_task_id() == -1", "_current_graph_task_id() >= -1", "record"),
    ("low digits", "torch/_whitening.py", "new - new_high, low)", "0 * low, low)", "whitening"),
    ("raised eps", "_fit/layer.py", "if whitening.eps:  #", "if False:  #", "whitening"),
    ("tied svd", "_core/eigen.py", "if sharpen and _may_be_blurred(spec, singular_values):", "if False:", "solvers"),
    ("folded start", "_fit/survey.py", "pairs.folded_product(spec_of(start), start)", "start[::2, :]", "complex"),
    ("fold", "_moments/scaling.py", "matrix = pairs.folded(moments.spec, matrix)", "pass", "complex"),
    ("pairing", "_core/components.py", "pairs.one_of_each_pair(spec, vectors)", "vectors[..., ::2, :]", "complex"),
    ("phase slope", "_fit/derivatives.py", "angle = zero_with_derivatives(spec, angle)", "angle = 0 * angle", "complex"),
    ("joint scale", "_moments/scaling.py", "pairs.pair_sums(spec, moments.variances))", "2 * moments.variances)", "complex"),
    ("saved lossy", "_io/records.py", ', "lossy": "lossy"}', "}", "saving"),
    ("file weights", "_interop/stores.py", "_along(self.sample_axis, span), ...", "_along(self.along, span), ...", "stores"),
    ("limits ddof", "stats.py", "(n - model.ddof)", "(n - 1)", "stats"),
    ("faded count", "_fit/stream/fading.py", "max(2 * half_life", "max(half_life", "starting_points"),
    ("10 fit_transform", "_api/estimator.py", "if not has_derivative((X, sample_weight)):", "if True:", "function"),
    ("10 scale slope", "_fit/derivatives.py", "/ growth, scale * growth", ", scale", "function"),
    ("10 discarded", "_fit/derivatives.py", "is_real = later > rest_errors", "is_real = later < 0", "function"),
    ("10 live stack", "_model/apply.py", "axes.is_live or axes.stack != data.batch", "axes.stack != data.batch", "frozen"),
    ("2 jit", "_backends/jax.py", "jax.enable_x64(True)", "jax.enable_x64(False)", "routes"),
    ("2 rows", "_moments/allowance.py", "if kernel.eps <= output.eps**2:", "if kernel.products.bits == 64:", "routes"),
    ("2 far merge", "_moments/merging.py", "_MOST_GROWTH = 4", "_MOST_GROWTH = 4e30", "stream"),
    ("2 inherited", "_moments/merging.py", "lost=error * weight", "lost=0 * weight", "stream"),
    ("2 later", "_fit/stream/solving.py", "if not is_served:", "if False:", "stream"),
    ("padding", "_fit/finish.py", "vectors = vectors * spec.asarray(is_kept[..., None])", "pass", "stacks"),
    ("own rest", "_fit/solve.py", "(start <= index) & (index < stop)", "(index < stop)", "stacks"),
    ("own weights", "_inputs/stacks.py", "wide.xp.all(weights == weights[:1, :])", "True", "stacks"),
    ("falls apart", "_moments/allowance.py", "if errors.ndim > 1 or errors.max()", "if errors.ndim > 1:\n        return Allowance(errors=math.inf)\n    if errors.max()", "stacks"),
    ("stack's merge", "_moments/merging.py", "    if stack:", "    if False:", "stacks"),
    ("fit's origins", "_fit/stream/stacked.py", "0 if stack else first + span.start", "0", "stacks"),
    ("own axis", "_shapes.py", "given + sum(each > given + ndim for each in stack)", "given", "stacks"),
    ("null stack", "_core/components.py", "xp.where(is_null[..., None], filler, vectors[..., known:, :])", "vectors[..., known:, :]", "stacks"),
    ("batched", "_fit/stacks.py", "return is_direct and", "return False and", "budgets"),
    ("limit", "_options.py", "(self.max_components or math.inf) * parts", "math.inf", "max_components"),
    ("proof", "_solvers/subspace.py", "if excess <= 1:", "if True:", "svd"),
    ("guess", "_solvers/subspace.py", "if guess is not None:", "if False:", "svd"),
    ("wide signs", "_api/svd.py", "rows *= signs", "signs = signs**2", "svd"),
    ("in place", "torch/_sharing.py", "and self.x.equals(x)", "", "whole_model"),
    ("shared weights", "torch/_sharing.py", "self.weights.equals(weights) if", "True if", "whole_model"),
    ("shared state", "torch/_sharing.py", "and fit._state is self.before", "", "whole_model"),
    ("sharing", "torch/_sharing.py", "if last and last.serves(", "if False and last.serves(", "whole_model"),
    ("axis hint", "_shapes.py", "if known in ways:", "if False:", "whole_model"),
    ("faint column", "_moments/allowance.py", "_WORTH_A_LOOK = 256", "_WORTH_A_LOOK = 1e9", "comparing"),
    ("blurred roots", "_core/comparing.py", "> tolerance * distance:", "> 1e9:", "comparing"),
    ("turn", "_model/axes.py", "rows * cos - pairs", "rows * cos + pairs", "comparing"),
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
            *ROOT.glob(f"tests/**/test_{tests}.py"),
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
