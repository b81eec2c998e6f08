"""The first pass over a file or a Dask array: each piece's moments, merged."""

from dataclasses import dataclass
from functools import partial

from .._backends import Array, noise, spec_of
from .._core import pairs
from .._data import DataMatrix
from .._data.chunked import Chunked
from .._errors import check_enough
from .._moments.merging import merged
from .._moments.moments import Moments
from .._moments.passes import Measured, moments_of
from .._solvers.operator import covariance_times
from .plan import Plan

# Keeps the random start different from data that a user draws with the same seed.
_SEED_OFFSET = 0x9A55_E5


@dataclass(frozen=True, kw_only=True)
class _Part:
    n: int
    moments: Moments
    image: Array | None = None  # the probe times the covariance


def survey(data: Chunked, plan: Plan) -> Measured:
    """Measure all pieces. For Krylov, make its first product in the same pass."""
    assert plan.how is not None
    probe = None
    if plan.solver == "krylov":
        rows = slice(0, min(plan.shape.width, data.d))
        probe = noise(data.spec, plan.options.seed + _SEED_OFFSET, rows, data.d)
        if data.is_complex:
            probe = pairs.with_rotations(data.spec, probe)
    whole = data.over_pieces(partial(_of_piece, probe), partial(_of_both, probe))
    n, weight = (whole.n, whole.moments.weight) if whole else (data.n, 0)
    check_enough(n, weight, plan.options.ddof)
    assert whole is not None
    start = whole.image
    if start is not None and data.is_complex:
        start = pairs.folded_product(spec_of(start), start)
    return Measured(
        moments=whole.moments.to(data.spec),
        rows=data.with_counts(n, whole.moments.counts).replace(
            spec=plan.how.kernel.products
        ),
        start=start,
    )


def _of_piece(probe: Array | None, piece: DataMatrix) -> _Part:
    moments = moments_of(piece, covariance=probe is None)
    image = None if probe is None else covariance_times(piece, moments, probe)
    return _Part(n=piece.n, moments=moments, image=image)


def _of_both(probe: Array | None, a: _Part, b: _Part) -> _Part:
    with a.moments.spec.exact():
        moments, image = merged(a.moments, b.moments), None
        if probe is not None:
            spec = spec_of(a.image)
            p, q = a.moments.weight / moments.weight, b.moments.weight / moments.weight
            step = spec.asarray(b.moments.mean_minus(a.moments))
            image = (p * q * (spec.asarray(probe) @ step))[:, None] * step
            image += p * a.image  # type: ignore[operator]
            image += q * b.image  # type: ignore[operator]
        return _Part(n=a.n + b.n, moments=moments, image=image)
