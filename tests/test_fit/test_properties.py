"""Seeded crossings of every option, solver and entry point against a float64 SVD.

`pytest --scale 100` runs a hundred times as many cases.
"""

import io
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from answers import PROMISE, SOLVERS, G, close, f4, f8, near, planted, reference
from backends import host
from sliced import Sliced
from sparse_input import sparse_maker

from anypca import PCA, IncrementalPCA, Projection, load, pca

pytestmark = pytest.mark.every_backend

# The least deviation, beside the first, that the promise covers.
REACH = {f4: 1e-4, f8: 1e-7}
SHAPES = [
    (2, 1),
    (3, 7),
    (12, 12),
    (90, 6),
    (25, 160),
    (700, 40),
    (300, 260),
    (5000, 9),
]


@pytest.fixture
def cases(request, backend):
    """Yield generators; backends that compile or copy every step take fewer."""
    count = {"numpy": 60, "jax": 2}.get(backend.name, 12) * request.config.option.scale
    start = sum(request.node.name.encode())
    return (np.random.default_rng([start, case]) for case in range(count))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


@dataclass
class Case:
    x: np.ndarray
    weights: np.ndarray | None
    k: int
    options: dict

    def __repr__(self):
        weighted = self.weights is not None
        return f"{self.x.shape} {self.x.dtype} k={self.k} {weighted=} {self.options}"

    def reference(self):
        return reference(self.x, self.weights, **self.options)


def draw(rng, backend, *, weighted=True, shapes=SHAPES, depth=1.0):
    dtype = pick(rng, (f4, f8)) if backend.has_float64 else f4
    n, d = pick(rng, shapes)
    rank = min(n - 1, d)
    rank = pick(rng, (rank, rank, rng.integers(1, rank + 1)))
    i, least = np.arange(rank), REACH[dtype] ** depth
    deviations = pick(
        rng,
        (
            (i + 1) ** -0.5,
            np.ones(rank),
            np.geomspace(1, 1.1 * least, rank),
            0.5 ** (i // rng.integers(2, 30)),
            np.where(i < rng.integers(1, 5), 1, 2 * least * (1 - i / rank / 3)),
        ),
    )
    x = planted(n, d, deviations, rng.integers(2**31))
    x *= pick(rng, (1, 1, 10 ** (depth * rng.uniform(-1.5, 1.5, d))))
    offset = pick(rng, (0, 1, 30, 1e4 if dtype is f4 else 1e8)) ** depth
    x += offset * x.std() * rng.standard_normal(d)
    x *= 10 ** pick(rng, (0, 0, rng.uniform(-6, 6)))
    weights = pick(
        rng,
        (
            None,
            None,
            rng.integers(0, 4, n),
            rng.lognormal(0, 2, n),
            rng.random(n) < 0.6,
        ),
    )
    if weights is None or not weighted or weights.sum() < 3 or (weights > 0).sum() < 2:
        weights = None
    live = n if weights is None else np.count_nonzero(weights)
    most = min(live, d)
    options = {
        "center": rng.random() < 0.75,
        "standardize": rng.random() < 0.3,
        "ddof": pick(rng, (0, 1)),
    }
    k = pick(rng, (most, rng.integers(1, most + 1), min(most, rng.integers(1, 12))))
    return Case(x.astype(dtype), weights, int(k), options)


def check(case, variances, components, ratios, scores):
    right, dtype = case.reference(), case.x.dtype.type
    variances, v, tol = host(variances), host(components), PROMISE[dtype]
    expected = right.variances[: case.k]
    covered = expected >= REACH[dtype] ** 2 * expected[0]
    assert (variances >= 0).all()
    assert (np.diff(variances) <= 0).all()
    close(variances[covered], expected[covered], tol)
    near(variances, expected, tol)
    near(ratios, expected / (right.variances.sum() or 1), tol)
    near(v @ v.T, np.eye(case.k), tol)
    # Entries may tie within 1e-3 only beside a close variance, or one not covered.
    gaps = -np.diff(np.r_[np.inf, right.variances, 0])
    apart = covered & (np.minimum(gaps[:-1], gaps[1:])[: case.k] > 0.03 * expected)
    assert (
        v.max(axis=1) >= -v.min(axis=1) * (1 - np.where(apart, 1e-4, 1.01e-3))
    ).all()
    near(scores, right.z @ v.T, tol)
    # Where variances tie, any basis will do; it must still diagonalise the scatter.
    turned = v @ right.components.T * np.sqrt(right.variances)
    near(turned @ turned.T, np.diag(expected), tol)


def check_fit(case, fitted, x):
    results = fitted.components_, fitted.explained_variance_ratio_, fitted.transform(x)
    check(case, fitted.explained_variance_, *results)
    right, d = case.reference().variances, case.x.shape[1]
    leftover = right[case.k :].sum()
    if leftover > REACH[case.x.dtype.type] ** 2 * right[0] and exact_enough(
        case, leftover
    ):
        close(fitted.noise_variance_, leftover / (d - case.k), 1e-2)


def exact_enough(case, variance):
    """Say whether a variance stands clear of the rounding of the input itself."""
    scale = case.reference().scale
    return variance > 10 * ((np.spacing(case.x) / scale) ** 2).max(axis=0).sum()


def each(cases, run):
    for number, rng in enumerate(cases):
        notes = []
        try:
            run(rng, notes)
        except Exception as error:
            error.add_note(f"case {number}: {notes}")
            raise


@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers(backend, cases, solver):
    def run(rng, notes):
        case = draw(rng, backend, shapes=SHAPES[:-1] if solver == "gram" else SHAPES)
        notes.append(case)
        x = backend(case.x)
        fitted = PCA(case.k, svd_solver=solver, **case.options)
        check_fit(case, fitted.fit(x, sample_weight=case.weights), x)
        ran.append(fitted.solver_)

    ran = []
    each(cases, run)
    if solver == "krylov":  # which hands many of these hard spectra over
        assert solver in ran or len(ran) < 10
    elif solver != "auto":
        assert set(ran) == {solver}


@pytest.mark.parametrize("solver", SOLVERS)
def test_counts_that_depend_on_the_variances(backend, cases, solver):
    def run(rng, notes):
        case = draw(rng, backend, shapes=SHAPES[2:-1])
        asked = pick(rng, (0.5, 0.9, 0.999, 1 - 1e-8, 1 - 2**-53, "kaiser"))
        notes.extend([case, asked])
        x = backend(case.x)
        fitted = PCA(asked, svd_solver=solver, **case.options)
        case.k = fitted.fit(x, sample_weight=case.weights).n_components_
        check_fit(case, fitted, x)
        right, tol = case.reference().variances, PROMISE[case.x.dtype.type]
        shares = np.r_[right, 0] / (right.sum() or 1)
        if asked == "kaiser":
            mean = 1 / case.x.shape[1]
            assert shares[case.k] < mean * (1 + 1e-6 + tol)
            assert case.k == 1 or shares[case.k - 1] > mean * (1 - tol)
        elif right[0]:
            assert (
                shares[: case.k - 1].sum() - tol < asked < shares[: case.k].sum() + tol
            )

    each(cases, run)


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("solver", SOLVERS)
def test_sparse(backend, cases, solver):
    sparse = sparse_maker(backend)

    def run(rng, notes):
        case = draw(rng, backend, shapes=SHAPES[3:-1])
        full_columns = rng.random(case.x.shape[1]) < pick(rng, (0, 0.2))
        case.x *= (rng.random(case.x.shape) < pick(rng, (0.05, 0.5))) | full_columns
        notes.append(case)
        x = sparse(case.x)
        fitted = PCA(case.k, svd_solver=solver, **case.options)
        check_fit(case, fitted.fit(x, sample_weight=case.weights), x)

    each(cases, run)


def test_function(backend, cases):
    def run(rng, notes):
        case = draw(rng, backend, weighted=False)
        notes.append(case)
        stack = np.stack([G(*case.x.shape).astype(case.x.dtype), case.x])
        found = [host(y)[1] for y in pca(backend(stack), case.k, **case.options)]
        check(case, found[2], found[1], found[3], found[0])

    each(cases, run)


def test_stream(backend, cases):
    def run(rng, notes):
        case = draw(rng, backend)
        notes.append(case)
        (n, d), dtype = case.x.shape, case.x.dtype.type
        order = pick(rng, (np.arange(n), np.argsort(case.x[:, 0])))
        streams = [IncrementalPCA(case.k, **case.options) for _ in range(2)]
        for rows in np.split(order, np.sort(rng.integers(0, n + 1, rng.integers(4)))):
            weights = None if case.weights is None else case.weights[rows]
            pick(rng, streams).partial_fit(backend(case.x[rows]), sample_weight=weights)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = host(streams[0].merge(streams[1]).explained_variance_)
        answer = case.reference()
        right = answer.variances[: case.k]
        bound = (32 + d**0.5) * np.finfo(dtype).eps
        # LAPACK's SVD leaves nearly tied values up to 90 ulps out, past this bound.
        w = np.ones(n) if case.weights is None else case.weights
        covariance = (answer.z.T * w) @ answer.z / (w.sum() - case.options["ddof"])
        near(found, np.linalg.eigvalsh(covariance)[::-1][: case.k], bound)
        # Only float64 data has variances that one pass cannot resolve.
        assert not caught or dtype is f8
        if not caught:
            covered = right >= 2 * REACH[dtype] ** 2 * right[0]
            close(found[covered], right[covered], PROMISE[dtype])

    each(cases, run)


def test_a_sketch_keeps_its_bound(backend, cases):
    def run(rng, notes):
        case = draw(rng, backend, shapes=SHAPES[3:6])
        size = case.k + int(pick(rng, (0, 3, 30)))
        notes.extend([case, size])
        streams = [
            IncrementalPCA(case.k, sketch_size=size, **case.options) for _ in "ab"
        ]
        n = len(case.x)
        for rows in np.split(np.arange(n), np.sort(rng.integers(0, n + 1, 3))):
            weights = None if case.weights is None else case.weights[rows]
            pick(rng, streams).partial_fit(backend(case.x[rows]), sample_weight=weights)
        stream = streams[0].merge(streams[1])
        found, right = host(stream.explained_variance_), case.reference().variances
        assert stream.solver_ == "sketch"
        assert abs(found - right[: case.k]).max() <= stream.error_bound_
        if n <= size:
            assert stream.error_bound_ <= 1e-4 * right[0]
        if n <= size and backend.has_float64:
            check_fit(case, stream, backend(case.x))

    each(cases, run)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_chunks_in_a_file(backend, cases, solver, monkeypatch):
    monkeypatch.setattr("anypca._interop.stores.PIECE_BYTES", 1)

    def run(rng, notes):
        case = draw(rng, backend, shapes=SHAPES[3:-1])
        x = Sliced(case.x, int(rng.integers(10, 200)))
        notes.extend([case, x.chunks])
        fitted = PCA(case.k, svd_solver=solver, **case.options)
        check_fit(case, fitted.fit(x, sample_weight=case.weights), x)

    each(cases, run)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_projection_and_likelihood(backend, cases, estimator):
    def run(rng, notes):
        case = draw(rng, backend, shapes=[(60, 5), (120, 12)], depth=0.2)
        n, d = case.x.shape
        case.x += (case.x.std(axis=0) * rng.standard_normal((n, d))).astype(
            case.x.dtype
        )
        whiten, axis = pick(rng, (False, True, "zca")), pick(rng, (0, 1, -1))
        notes.extend([case, whiten, axis])

        def shaped(rows):
            return np.moveaxis(rows.reshape(4, n // 4, -1), -1, axis)

        x, right = backend(shaped(case.x)), case.reference()
        last = right.variances[case.k - 1] / right.variances[0]
        if estimator is IncrementalPCA and last < 1e-5:
            return  # one pass warns of this, as test_stream checks
        weights = None if case.weights is None else case.weights.reshape(4, -1)
        fitted = estimator(case.k, whiten=whiten, feature_axis=axis, **case.options)
        scores = fitted.fit_transform(x, sample_weight=weights)
        # Close variances blur directions, so the fit's own are checked and then used.
        v, tol = host(fitted.components_), PROMISE[case.x.dtype.type]
        turned = v @ right.components.T * np.sqrt(right.variances)
        near(turned @ turned.T, np.diag(right.variances[: case.k]), tol)
        right.components[: case.k] = v
        near(scores, shaped(right.scores(case.k, whiten)), 10 * tol)
        rows = right.scores(case.k) @ v * right.scale + right.mean
        near(fitted.inverse_transform(scores), shaped(rows), tol)
        near(
            fitted.score_samples(x), right.log_density(case.k).reshape(4, -1), 10 * tol
        )

    each(cases, run)


def test_later_options_together(backend, cases):
    """Cross weights, masks, fading, sketches and partial whitening, through a file."""

    def run(rng, notes):
        case = draw(rng, backend, shapes=[(40, 6)], depth=0.2)
        case.x += (case.x.std(axis=0) * G(40, 6, rng.integers(99))).astype(case.x.dtype)
        x, w, k = case.x, np.ones(40) if case.weights is None else case.weights, 2
        columns = pick(rng, (None, rng.lognormal(0, 1, 6), np.arange(6) % 4))
        whitening = {"whiten": pick(rng, (True, "zca")), "whiten_power": rng.random()}
        options = case.options | whitening | {"feature_weight": columns}
        roots = np.ones(6) if columns is None else np.sqrt(columns)
        route = pick(rng, ("batch", "mask", "matrix", "stream", "sketch", "traced"))
        notes.extend([case, route, options])
        if route in ("stream", "sketch"):
            size = 6 if route == "sketch" else "auto"
            fitted = IncrementalPCA(k, half_life=60, sketch_size=size, **options)
            for rows in np.split(np.arange(40), 2):
                fitted.partial_fit(backend(x[rows]), sample_weight=w[rows])
            w = w * 0.5 ** (((w > 0).sum() - (w > 0).cumsum()) / 60)
        elif route == "mask":
            x, roots[5] = np.where(np.arange(6) == 5, np.nan, x), 0
            fitted = PCA(k, missing="em", **options).fit(backend(x), sample_weight=w)
        elif route == "matrix":
            plain = reference(x, w)
            matrix = (plain.z.T * w) @ plain.z / (w.sum() - options["ddof"])
            fitted = PCA(k, **options).fit_covariance(
                backend(matrix), w.sum(), plain.mean
            )
        elif route == "traced":
            del options["feature_weight"]
            roots, stack = np.ones(6), backend(x[None])
            fitted = Projection.from_data(stack, k, sample_weight=w[None], **options)
        else:
            fitted = PCA(k, **options).fit(backend(x), sample_weight=w)
        z = reference(case.x, w, **case.options).z * roots
        right = reference(z, w, center=False, ddof=options["ddof"])
        if route == "traced":
            variances, v = (
                host(fitted.explained_variance)[0],
                host(fitted.components)[0],
            )
        else:
            fitted.save(file := io.BytesIO())
            fitted = load(io.BytesIO(file.getvalue()))
            variances, v = fitted.explained_variance_, fitted.components_
        tol = PROMISE[x.dtype.type]
        close(variances, right.variances[:k], tol)
        turned = v @ right.components.T * np.sqrt(right.variances)
        near(turned @ turned.T, np.diag(right.variances[:k]), tol)
        scores = z @ v.T / right.variances[:k] ** whitening["whiten_power"]
        scores = scores @ v if whitening["whiten"] == "zca" else scores
        near(host(fitted.transform(backend(x))).reshape(40, -1), scores, 10 * tol)

    each(cases, run)
