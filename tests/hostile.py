"""Tall matrices that mislead a sample of rows, or whose rounding errors do not cancel."""

import numpy as np
from cases import pick


def _spectrum(rng, d):
    ranks = np.arange(1, d + 1)
    return pick(
        rng,
        (
            ranks ** -rng.uniform(0.25, 1.6),
            # A few strong directions over tied weak ones.
            np.where(ranks <= rng.integers(1, 25), 1, 10 ** -rng.uniform(0.5, 3.5)),
            # The last few are null, or nearly so, as after layer normalisation.
            np.where(
                ranks < d - rng.integers(4), ranks**-0.5, pick(rng, (0, 1e-6, 1e-4))
            ),
        ),
    )


def _sorted(rng, x):
    return x[np.argsort(x[:, 0])]


def _drifting(rng, x):
    steps = np.linspace(0, 10 ** rng.uniform(0, 3), len(x))[:, None]
    return x + steps * x.std() * rng.standard_normal(x.shape[1])


def _with_an_outlier(rng, x):
    columns = rng.random(x.shape[1]) < pick(rng, (0.02, 1))
    x[rng.integers(len(x)), columns] *= 10 ** rng.uniform(1, 5)
    return x


def _with_a_change_of_basis(rng, x):
    start = int(len(x) * pick(rng, (0.5, 0.99)))
    x[start:] = rng.permutation(x[start:], axis=1)
    return x


def _with_rare_columns(rng, x):
    rare = x[:, :: pick(rng, (3, 40))]
    rare *= rng.random(rare.shape) < 0.002
    return x


def _with_rare_twins(rng, x):
    """Add flags that are seldom set, and near copies of them. Their zeros round alike."""
    count, share = pick(rng, (1, 10)), 10 ** rng.uniform(-3, -1.5)
    flags = rng.random((len(x), count)) < share
    differs = rng.random(flags.shape) < share * 10 ** rng.uniform(-2, -0.5)
    x[:, : 2 * count] = np.c_[flags, flags | differs]
    return x


# Columns whose rounding errors do not cancel, as their terms repeat or are absorbed.
COLUMNS = {
    "rating": lambda rng, n: rng.integers(1, 6, n),
    "cycle": lambda rng, n: np.sin(np.arange(n) * 2 * np.pi / pick(rng, (3, 7, 24))),
    "flag": lambda rng, n: rng.random(n) < pick(rng, (0.01, 0.3, 0.5)),
    "step": lambda rng, n: np.arange(n) > rng.uniform(0.05, 0.95) * n,
    "stuck sensor": lambda rng, n: np.where(
        np.arange(n) % 2000 < pick(rng, (100, 700, 1900)), 3, rng.standard_normal(n)
    ),
    "lognormal": lambda rng, n: rng.lognormal(0, pick(rng, (1.5, 2.5, 3.5)), n),
}


def with_near_copies(rng, x, count, kind=None, depth=3):
    """Replace some columns by one of `COLUMNS`, and by copies that differ a little."""
    n, scale = len(x), x.std()
    column = 1.0 * COLUMNS[kind or pick(rng, list(COLUMNS))](rng, n)
    column[0] += 1  # so that it is never constant
    copies = np.tile(column[:, None], count)
    share = 10 ** rng.uniform(-depth, -0.5)  # of a copy's variance that is its own
    if rng.random() < 0.5:
        copies[:, 1:] += share**0.5 * column.std() * rng.standard_normal((n, count - 1))
    else:  # the copies keep their few values
        others = column[rng.integers(n, size=copies.shape)]
        copies = np.where(rng.random(copies.shape) < share / 2, others, copies)
    units = pick(rng, (1, rng.uniform(1, 2, count))) * scale / column.std()
    x[:, rng.choice(x.shape[1], count, replace=False)] = copies * units
    return x


def _with_categories(rng, x):
    """Add one-hot columns, whose sum is constant but for a few rows that have none."""
    count, missing = pick(rng, (4, x.shape[1] // 3)), 10 ** rng.uniform(-3, -0.5)
    flags = np.eye(count)[rng.integers(count, size=len(x))]
    flags *= rng.random((len(x), 1)) > missing
    x[:, :count] = flags * x.std() * count**0.5
    return x


def _padded(rng, x):
    return x * (rng.random((len(x), 1)) < pick(rng, (0.1, 0.7)))


def _repeated(rng, x):
    distinct = pick(rng, (x.shape[1] + 5, len(x) // 8))
    return x[pick(rng, (np.sort, np.asarray))(rng.integers(distinct, size=len(x)))]


def _in_mixed_units(rng, x):
    return x * 10 ** rng.uniform(-pick(rng, (1, 3)), 0, x.shape[1])


def _with_dead_columns(rng, x):
    x[:, :3] *= [0, 1e-33, 1e-8]
    return x


DISTORTIONS = {
    "plain": lambda rng, x: x,
    "sorted": _sorted,
    "drift": _drifting,
    "outlier": _with_an_outlier,
    "change of basis": _with_a_change_of_basis,
    "rare columns": _with_rare_columns,
    "rare twins": _with_rare_twins,
    "pair": lambda rng, x: with_near_copies(rng, x, 2),
    "triple": lambda rng, x: with_near_copies(rng, x, 3),
    "many copies": lambda rng, x: with_near_copies(rng, x, x.shape[1] // 4),
    "categories": _with_categories,
    "padded": _padded,
    "repeated rows": _repeated,
    "mixed units": _in_mixed_units,
    "dead columns": _with_dead_columns,
    "pixels": lambda rng, x: np.clip(np.round(128 + 50 * x / x.std()), 0, 255),
    "binary": lambda rng, x: 1.0 * (x > pick(rng, (0, 1.5)) * x.std()),
    "rectified": lambda rng, x: np.maximum(x, 0),
    "heavy tails": lambda rng, x: x * rng.lognormal(0, 1.5, (len(x), 1)),
    "large mean": lambda rng, x: x + x.std() * 10 ** rng.uniform(0, 4),
}


def hostile_rows(rng, n, d, names):
    """Return rows with a random spectrum, after the named distortions."""
    basis = np.linalg.qr(rng.standard_normal((d, d)))[0]
    if rng.random() < 0.3:  # as in images, every column follows the first component
        basis = np.linalg.qr(np.c_[np.ones(d), basis[:, 1:]])[0].T
    x = (rng.standard_normal((n, d)) * _spectrum(rng, d)) @ basis
    for name in names:
        x = DISTORTIONS[name](rng, x)
    return x
