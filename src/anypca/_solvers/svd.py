"""The `"full"` solver: QR block by block, then an SVD. Nothing is squared."""

from .._linalg import squared_svd
from .._rows import Rows, cut
from .._scaling import scaled_rows
from .direct import refine
from .errors import factor_errors
from .gram import to_components
from .problem import Problem, Spectrum


def solve(problem: Problem, rows: Rows) -> Spectrum:
    place, wide, flip = rows.place, problem.wide, rows.n < rows.d
    xp, short = place.xp, min(rows.n, rows.d)
    z, factor = scaled_rows(rows, problem.scaling)
    triangle = place.zeros(0, short)
    # A GPU wants large blocks, but QR on MPS allocates rows × rows.
    step = 4096 if place.on_host or place.bits == 32 else 2**16
    for span in cut(max(rows.n, rows.d), max(step, 4 * short)):
        triangle = xp.linalg.qr(xp.concat([triangle, z.slab(span, flip)]))[1]
    eigen = squared_svd(wide, wide.put(triangle) * factor**0.5)
    top = problem.needed(eigen)
    errors = factor_errors(wide, top, place.eps)
    spectrum = Spectrum(eigen.values, top.vectors, errors, float(errors[0]), "full")
    if place.bits == 32:  # a device with no float64
        spectrum = refine(problem, rows, eigen.vectors, "full", wide=flip)
    return to_components(problem, z, spectrum) if flip else spectrum
