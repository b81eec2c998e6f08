"""The batch estimator."""

from functools import partial
from typing import Any, Literal, Self

from .._analysis import imputation
from .._backends import ArraySpec, seed_from, spec_of
from .._core.model import Model
from .._data import DataMatrix, matrix_of
from .._data.chunked import Chunked
from .._fit import pipeline
from .._fit.chunked import in_pieces_or_whole
from .._fit.given import moments_from
from .._fit.missing import fit as missing
from .._fit.move import moved
from .._fit.project import check_whitening
from .._fit.steps.plan import KnownMoments
from .._interop import frames, xarray
from .._interop.sources import source_of
from .._io import records
from .._options import SOLVERS, Count, Options, Solver, Whiten, amount, axis, one_of
from .attributes import fitted
from .estimator import Estimator


class PCA(Estimator):
    """Principal component analysis, on the library and device that the data is in.

    Parameters
    ----------
    n_components : int, float, str or None
        How many components to keep: a count; the fewest whose share of the variance
        exceeds a fraction; by the rule "mle", "kaiser", "parallel", "gavish-donoho" or
        "rank"; or min(n, d).
    whiten : bool or "zca"
        Divide scores by their deviation; "zca" also rotates them back to d features.
    whiten_eps, whiten_power : float
        Whitening divides by (variance + whiten_eps) ** whiten_power.
    center, standardize : bool
        Subtract each feature's mean; divide by its standard deviation.
    ddof : float
        Variances divide by n - ddof.
    feature_axis : int or None
        The axis that holds the features, all others being samples. With None, `fit`
        takes a matrix and `transform` takes features last.
    feature_weight : array or None
        Each feature is multiplied by the root of its weight, after standardising.
    missing : "raise" or "em"
        With "em", NaN, null and masked entries are unobserved, and the fit maximises the
        probabilistic PCA likelihood of the rest.
    svd_solver : str
        "auto", "covariance_eigh", "gram", "krylov" or "full". "arpack" and
        "randomized" mean "krylov".
    tol : float
        Krylov's relative residual, and EM's last change; 0 keeps the usual accuracy.
    random_state : int, NumPy generator or None
        For Krylov's start and parallel analysis. None is a fixed seed.
    copy, iterated_power, n_oversamples, power_iteration_normalizer
        Accepted as in scikit-learn, and ignored. The input is never changed.
    verbose : bool
        Show a progress bar over blocks.

    Examples
    --------
    >>> from anypca import PCA
    >>> X = [[2, 0, 1], [3, 2, 2], [4, 4, 3], [5, 6, 4]]
    >>> PCA(1).fit_transform(X).round(2).tolist()
    [[-3.67], [-1.22], [1.22], [3.67]]
    """

    __module__ = "anypca"  # the name that pickles record
    missing: Literal["raise", "em"] = "raise"
    iterated_power: Any = "auto"
    n_oversamples = 10
    power_iteration_normalizer = "auto"

    def __init__(
        self,
        n_components: Count = None,
        *,
        whiten: Whiten = False,
        whiten_eps: float = 0.0,
        whiten_power: float = 0.5,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        feature_axis: int | None = None,
        feature_weight: Any = None,
        missing: Literal["raise", "em"] = "raise",
        svd_solver: Solver = "auto",
        tol: float = 0.0,
        random_state: Any = None,
        copy: bool = True,
        verbose: bool = False,
        iterated_power: int | Literal["auto"] = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.whiten_eps = whiten_eps
        self.whiten_power = whiten_power
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.feature_axis = feature_axis
        self.feature_weight = feature_weight
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.copy = copy
        self.verbose = verbose
        self.missing = missing
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the components of `X`: an array, sparse matrix or frame, anywhere.

        `sample_weight` counts rows: integers repeat them and a mask selects them.
        `y` is ignored.
        """
        grid = xarray.grid_of(X, axis(self.feature_axis))
        options = self._options(grid, seed=seed_from(self.random_state))
        x, names = self._read(X, grid, fitting=True)
        frames.warn_of_row_order(X, sample_weight, "sample_weight")
        source = source_of(x, self.feature_axis, sample_weight)
        output = source.spec if source else spec_of(x)
        with output.exact(), self._progress("block") as bar:
            if source:
                data: DataMatrix = Chunked(source, names, bar)
            else:
                data = matrix_of(x, self.feature_axis, names, fitting=True)
                data = data.replace(bar=bar).weighted(sample_weight)
            if self._takes_missing:
                return self._take(missing.fit(data, options, output), grid)
            data = in_pieces_or_whole(data, options)
            return self._take(pipeline.fit(data, options, output).model, grid)

    def fit_covariance(
        self, covariance: Any, n_samples: float, mean: Any = None
    ) -> Self:
        """Fit as if to `n_samples` rows with this covariance, and this mean or else zero.

        The matrix divides by n - `ddof`. A frame's column names are kept.
        """
        options = self._options(None, seed=seed_from(self.random_state))
        matrix, names = frames.read(covariance)
        frames.check_labels(mean, names, "mean")
        frames.check_labels(self.feature_weight, names, "feature_weight")
        with (output := spec_of(matrix)).exact():
            moments = moments_from(matrix, n_samples, mean, options.ddof)
            known = KnownMoments(moments=moments, names=names)
            return self._take(pipeline.fit(known, options, output).model, None)

    def impute(self, X: Any) -> Any:
        """Return `X` with each missing value at its expectation, given the rest of its row.

        Observed entries are kept. A column that was missing throughout the fit is NaN.
        """
        model = self._model()
        function = partial(imputation.filling, model, imputation.imputed)
        function = partial(imputation.blanking, model, function)
        rows = self._map(function, X, model.d, fill=False)
        return self._as_rows(rows, X, self._output("inverse_transform"))

    @fitted
    def n_iter_(self) -> int:
        """The steps that EM took; 0 for an exact fit."""
        return self._model().n_iter

    @property
    def _takes_missing(self) -> bool:
        return self.missing == "em"

    def _take(self, model: Model, grid: xarray.Grid | None) -> Self:
        check_whitening(model, self._whitening())
        self._state, self._grid = model, grid
        return self

    def _options(self, grid: Any = ..., **more: Any) -> Options:
        one_of("missing", self.missing, ("raise", "em"))
        solver = one_of("svd_solver", self.svd_solver, SOLVERS)
        solver = "krylov" if solver in ("randomized", "arpack") else solver
        tol = amount("tol", self.tol)
        return super()._options(grid, solver=solver, tol=tol, **more)

    def _with_model(self, model: Model) -> Model:
        return model

    def _moved(self, spec: ArraySpec) -> Model:
        return moved(self._model(), spec)

    def _record(self) -> records.Record:
        header, arrays = records.from_model(self._model())
        return header | {"class": "PCA"}, arrays

    def _restore(self, header: records.Header, arrays: records.Arrays) -> None:
        self._state = records.to_model(header, arrays)
