"""What every solver is given, and what it returns."""

from dataclasses import dataclass

from .._backend import Array, Place, place_of, to_host
from .._linalg import Eigen
from .._moments import Moments
from .._options import Options
from .._rank import Rule, most_components
from .._scaling import Scaling, scaling_for

# Looser than for a kept variance, or any fit that explains 93% would run twice.
_LEFTOVER_ERROR = 1e-2


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The leading variances and their directions, in float64."""

    values: Array  # (m,), falling; all that the solver found, so at least those needed
    vectors: Array  # (k, d) for the k needed, of any sign
    errors: Array  # (k,): how far rounding may have moved each variance
    blur: float  # and the sum of the others
    solver: str
    unseen: float | None = None  # sum of squared shares not in `values`, if any are
    rough: bool = False  # the vectors are still to be made orthonormal


@dataclass(frozen=True, eq=False)
class Problem:
    """A fit whose columns have been measured."""

    options: Options
    moments: Moments
    scaling: Scaling
    rule: Rule
    home: Place  # of the results; its float type sets the accuracy to reach

    @classmethod
    def of(cls, moments: Moments, options: Options, home: Place) -> "Problem":
        d = moments.origin.shape[0]
        limit = most_components(options, moments.live, moments.weight, d)
        scaling = scaling_for(moments, options)
        rule = Rule(options, limit, scaling.rank, scaling.total, moments.weight, d)
        return cls(options, moments, scaling, rule, home)

    @property
    def wide(self) -> Place:
        return self.scaling.place

    def needed(self, eigen: Eigen) -> Eigen:
        """Return the pairs that `n_components` asks about."""
        return eigen.leading(self.rule.known or self.rule.needed(to_host(eigen.values)))

    def unseen(self, matrix: Array, eigen: Eigen) -> float | None:
        """Return `Spectrum.unseen` for some eigenvalues of a matrix."""
        xp, total = self.wide.xp, self.scaling.total or 1.0
        if eigen.values.shape[0] == matrix.shape[0]:
            return None
        unit = total if 1e-100 < total < 1e100 else 1.0  # spares a division
        flat = xp.reshape(matrix if unit == total else matrix / total, (-1,))
        found = eigen.values / total
        return float(flat @ flat / unit**2 - found @ found)

    def leftover(self, spectrum: Spectrum, k: int) -> tuple[float, float]:
        """Return the variance past the first k: of the values found, and of the rest."""
        values, rank = to_host(spectrum.values), self.scaling.rank
        # Only the trace knows what Lanczos has not found, or not found in full.
        partial = spectrum.unseen is not None and k < rank
        gap = self.scaling.total - values[:rank].sum() if partial else 0.0
        return float(values[k:rank].sum()), float(gap)

    def trusts(self, spectrum: Spectrum) -> bool:
        """Say whether the needed variances, and the sum of the others, are accurate."""
        k = min(spectrum.errors.shape[0], self.scaling.rank)
        leftover = sum(self.leftover(spectrum, k))
        if k < self.scaling.rank and spectrum.blur > _LEFTOVER_ERROR * leftover:
            return False
        values, errors = spectrum.values[:k], spectrum.errors[:k]
        return trusted(values, errors, self.scaling.variances, self.home)


def trusted(values: Array, errors: Array, columns: Array, home: Place) -> bool:
    """Say whether each variance is accurate, or else lost in the input's own rounding.

    Accurate means within half the relative error that is promised.
    """
    xp = place_of(values).xp
    accurate = errors <= (5e-9 if home.bits == 64 else 5e-5) * values
    if xp.all(accurate):
        return True
    largest = xp.max(columns, axis=-1, keepdims=True)
    least = xp.min(xp.where(columns > 0, columns, largest), axis=-1, keepdims=True)
    return bool(xp.all(accurate | (values + errors <= (8 * home.eps) ** 2 * least)))


def product_errors(
    wide: Place, eigen: Eigen, k: int, diagonal: Array, eps: float
) -> Array:
    """Estimate the rounding in k eigenvalues of a matrix of products made at `eps`.

    An entry is wrong in proportion to its own row and column, so small columns keep
    their digits beside large ones; the float64 factorisation adds a share of the
    largest value.
    """
    xp, values = wide.xp, eigen.values
    felt = (eigen.vectors**2 @ diagonal[..., None])[..., 0]
    errors = 32 * eps * felt + 16 * wide.eps * values[..., :1]
    if k >= values.shape[-1]:
        return errors
    # A blurred value further down may in truth belong among the first k.
    rival = xp.max(values[..., k:] + errors[..., k:], axis=-1, keepdims=True)
    return xp.maximum(errors[..., :k], rival - values[..., :k])


def factor_errors(wide: Place, eigen: Eigen, eps: float) -> Array:
    """Return the least variance that a method without squaring can tell from zero."""
    return (8 * eps) ** 2 * eigen.values[..., :1] * wide.xp.ones_like(eigen.values)
