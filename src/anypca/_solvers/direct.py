"""Decompose a covariance or Gram matrix, and recover what squaring has blurred."""

from .._backend import Array
from .._linalg import eigh, graded_eigh
from .._rows import Rows
from .._scaling import scaled_rows
from .leading import leading
from .problem import Problem, Spectrum, factor_errors, product_errors


def decompose(
    problem: Problem, matrix: Array, rows: Rows | None, name: str
) -> Spectrum:
    """Return the needed eigenpairs, reading `rows` again if small ones call for it."""
    wide = problem.wide
    eps = rows.place.eps if rows else problem.moments.eps
    products = wide.with_bits(32) if eps > wide.eps else wide
    # A float64 stream's bound is finer than the residual at which Lanczos would stop.
    tol = 16 * eps if rows is None and problem.home.bits == 64 else 1.0
    eigen = leading(products, matrix, problem.rule, problem.home, tol)
    top = problem.needed(eigen)
    k, diagonal = top.values.shape[0], wide.xp.linalg.diagonal(matrix)
    # A stream promises only an absolute bound, which a swapped order cannot break.
    errors = product_errors(wide, eigen if rows else top, k, diagonal, eps)
    complete = eigen.values.shape[0] == matrix.shape[0]
    blur = (32 * eps + 16 * wide.eps * matrix.shape[0]) * problem.scaling.total
    if complete:  # the others are known apart, and do not share in these errors
        blur = max(
            blur - float(wide.xp.sum(errors)), 16 * wide.eps * problem.scaling.total
        )
    unseen = problem.unseen(matrix, eigen)
    spectrum = Spectrum(eigen.values, top.vectors, errors, blur, name, unseen)
    # Where a wider type is at hand, starting again in it is the cheaper cure.
    if rows is None or rows.place.widest is not rows.place or problem.trusts(spectrum):
        return spectrum
    basis = (eigen if complete else eigh(wide, matrix)).vectors
    return refine(problem, rows, basis, name, wide=name == "gram")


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
