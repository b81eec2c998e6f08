"""Decompose a covariance or Gram matrix, and recover what squaring has blurred."""

from .._backend import Array
from .._linalg import Eigen, graded_eigh
from .._rows import Rows
from .._scaling import scaled_rows
from .errors import factor_errors, product_errors, ranked_errors
from .lanczos import default_tol
from .leading import leading, whole_basis
from .problem import Problem, Spectrum


def decompose(problem: Problem, matrix: Array, rows: Rows, name: str) -> Spectrum:
    """Return the needed eigenpairs, reading `rows` again if small ones call for it."""
    wide, place = problem.wide, rows.place
    eigen = leading(place, matrix, problem.rule, problem.home)
    top = problem.needed(eigen)
    errors = ranked_errors(wide, matrix, eigen, top.values.shape[0], place.eps)
    spectrum = _spectrum(problem, matrix, eigen, errors, place.eps, name)
    # Where a wider type is at hand, starting again in it is the cheaper cure.
    if place.widest is not place or problem.trusts(spectrum):
        return spectrum
    basis = whole_basis(wide, matrix, eigen)
    return refine(problem, rows, basis, name, wide=name == "gram")


def decompose_stream(problem: Problem, matrix: Array, name: str) -> Spectrum:
    """Return the needed eigenpairs of rows that cannot be read again."""
    wide, eps = problem.wide, problem.moments.eps
    products = wide.with_bits(32) if eps > wide.eps else wide
    # A float64 stream's bound is finer than the residual at which Lanczos would stop.
    tol = min(16 * eps, default_tol(problem.home)) if problem.home.bits == 64 else None
    eigen = leading(products, matrix, problem.rule, problem.home, tol)
    # That bound is absolute, so a swapped order cannot break it.
    errors = product_errors(wide, matrix, problem.needed(eigen), eps)
    return _spectrum(problem, matrix, eigen, errors, eps, name)


def _spectrum(
    problem: Problem, matrix: Array, eigen: Eigen, errors: Array, eps: float, name: str
) -> Spectrum:
    wide, total = problem.wide, problem.scaling.total
    unseen = problem.unseen(matrix, eigen)
    blur = (32 * eps + 16 * wide.eps * matrix.shape[0]) * total
    if unseen is None:  # the others are known apart, and do not share in these errors
        blur = max(blur - float(wide.xp.sum(errors)), 16 * wide.eps * total)
    vectors = eigen.leading(errors.shape[0]).vectors
    return Spectrum(eigen.values, vectors, errors, blur, name, unseen)


def refine(
    problem: Problem, rows: Rows, basis: Array, name: str, *, wide: bool = False
) -> Spectrum:
    """Read the rows again in a basis of rough eigenvectors, and decompose that.

    Projected before they are squared, small directions no longer share their
    rounding with large ones.
    """
    z, factor = scaled_rows(rows, problem.scaling)
    scatter = z.scatter(wide=wide, basis=rows.place.put(basis))
    eigen = graded_eigh(problem.wide, scatter * factor, basis)
    top = problem.needed(eigen)
    errors = factor_errors(problem.wide, top, rows.place.eps)
    return Spectrum(eigen.values, top.vectors, errors, float(errors[0]), name)
