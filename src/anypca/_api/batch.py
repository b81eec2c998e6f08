"""The batch estimator."""

from typing import Any, Self

from .._backends import ArraySpec, seed_from, spec_of
from .._core.model import Model
from .._data import matrix_of
from .._fit import passes
from .._fit.finish import moved
from .._fit.project import check_whitening
from .._fit.run import fit
from .._interop import frames
from .._interop.sources import source_of
from .._io import records
from .._options import SOLVERS, Count, Options, Solver, Whiten, amount, one_of
from .estimator import Estimator


class PCA(Estimator):
    """Principal component analysis, on the library and device that the data is in.

    Parameters
    ----------
    n_components : int, float, "mle", "kaiser" or None
        How many components to keep: a count; the fewest whose share of the variance
        exceeds a fraction; Minka's estimate; those above the mean variance; or
        min(n, d).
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
    svd_solver : str
        "auto", "covariance_eigh", "gram", "krylov" or "full". "arpack" and
        "randomized" mean "krylov".
    tol : float
        Krylov's relative residual; 0 keeps the usual accuracy.
    random_state : int, NumPy generator or None
        Krylov's start. None is a fixed seed.
    copy : bool
        Accepted as in scikit-learn. The input is never changed.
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
        svd_solver: Solver = "auto",
        tol: float = 0.0,
        random_state: Any = None,
        copy: bool = True,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.whiten_eps = whiten_eps
        self.whiten_power = whiten_power
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.feature_axis = feature_axis
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.copy = copy
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the components of `X`: an array, sparse matrix or frame, anywhere.

        `sample_weight` counts rows: integers repeat them and a mask selects them.
        `y` is ignored.
        """
        options = self._options(seed=seed_from(self.random_state))
        x, names = frames.read(X, self.feature_axis, stores=True)
        source = source_of(x, self.feature_axis, sample_weight)
        output = source.spec if source else spec_of(x)
        with output.exact(), self._progress("block") as bar:
            if source:
                model = passes.fit(source, options, names, bar)
            else:
                data = matrix_of(x, self.feature_axis, names, fitting=True)
                data = data if bar is None else data.replace(bar=bar)
                model = fit(data.weighted(sample_weight), options, output)
        check_whitening(model, self._whitening())
        self._state = model
        return self

    def _options(self, **more: Any) -> Options:
        solver = one_of("svd_solver", self.svd_solver, SOLVERS)
        solver = "krylov" if solver in ("randomized", "arpack") else solver
        return super()._options(solver=solver, tol=amount("tol", self.tol), **more)

    def _model(self) -> Model:
        model: Model = self._fitted()
        return model

    def _moved(self, spec: ArraySpec) -> Model:
        return moved(self._model(), spec)

    def _record(self) -> records.Record:
        header, arrays = records.from_model(self._model())
        return header | {"class": "PCA"}, arrays

    def _restore(self, header: records.Header, arrays: records.Arrays) -> None:
        self._state = records.to_model(header, arrays)
