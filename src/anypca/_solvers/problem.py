"""What every solver is given, and what it returns."""

from dataclasses import dataclass

from .._backend import Array, Place, to_host
from .._linalg import Eigen
from .._moments import Moments
from .._options import Options
from .._rank import Rule, most_components
from .._scaling import Scaling, scaling_for
from .errors import trusted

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
