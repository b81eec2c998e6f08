"""A fit as two tables, in text and in HTML."""

import html
import unicodedata
from dataclasses import dataclass
from typing import Any

from .._backends import HOST, Array, to_numpy
from .model import Model

_COMPONENTS, _LOADING_COLUMNS, _FEATURES, _NAME_WIDTH = 20, 6, 30, 32

Table = tuple[str, list[list[str]]]


@dataclass(frozen=True, repr=False)
class Summary:
    """The tables of explained variances and loadings that `summary()` returns.

    Print it to get plain text. A notebook shows it as HTML.
    """

    __module__ = "anypca"  # the name that pickles record
    _title: str
    _tables: tuple[Table, ...]

    def __repr__(self) -> str:
        lines = [self._title]
        for caption, rows in self._tables:
            rows = [[short_label(row[0], _NAME_WIDTH), *row[1:]] for row in rows]
            widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
            lines += ["", caption]
            for name, *cells in rows:
                left = name + " " * (widths[0] - _width(name))
                lines.append("  ".join([left, *map(str.rjust, cells, widths[1:])]))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        # These classes keep a notebook from reading "$" in a name as mathematics.
        parts = [f'<div class="tex2jax_ignore mathjax_ignore"><p>{self._title}</p>']
        for caption, (head, *body) in self._tables:
            parts.append(f"<table><caption>{caption}</caption>")
            heads = "".join(f"<th>{cell}</th>" for cell in head)
            parts.append(f"<tr>{heads}</tr>")
            for name, *cells in body:
                label = html.escape(name).replace("$", "<span>$</span>")
                numbers = "".join(f"<td>{cell}</td>" for cell in cells)
                parts.append(f"<tr><th>{label}</th>{numbers}</tr>")
            parts.append("</table>")
        return "\n".join([*parts, "</div>"])


def summarise(model: Model) -> Summary:
    scaled = "" if model.standard_deviations is None else ", standardised"
    title = (
        f"PCA of {model.weight:,.10g} samples × {model.n_features:,} features{scaled}"
    )
    return Summary(title, (_variances(model), _loadings(model)))


def feature_labels(model: Model) -> list[str]:
    labels: Any = model.names
    if not labels:
        return [f"x{i}" for i in range(model.n_features)]
    # A frame's text is known without pandas, which the objects may need.
    return list(map(str, labels.flat.text if labels.of_frame else labels))


def strongest(loadings: Array, count: int) -> list[int]:
    """Return, in order, the features that some components of a host matrix load most."""
    size = HOST.xp.sum((abs(loadings) / (abs(loadings).max() or 1)) ** 2, axis=1)
    return sorted(HOST.xp.argsort(-size, stable=True)[:count].tolist())


def _variances(model: Model) -> Table:
    variances = HOST.asarray(model.per_pair(model.variances))
    shares = HOST.asarray(model.shares)
    columns = zip(model.titles, variances, shares, shares.cumsum(), strict=True)
    rows = [
        [title, f"{v**0.5:.5g}", f"{v:.5g}", f"{share:.2%}", f"{so_far:.2%}"]
        for title, v, share, so_far in columns
    ]
    if len(rows) > _COMPONENTS:
        rows[_COMPONENTS - 2 : -1] = [["..."] * 5]
    return "Components", [["", "std", "variance", "ratio", "cumulative"], *rows]


def _loadings(model: Model) -> Table:
    shown = min(model.n_components, _LOADING_COLUMNS)
    loadings = to_numpy(model.loadings[:, :shown]) * HOST.ones(1)  # in float64
    labels = feature_labels(model)
    style = "z.4f" if 0.1 <= abs(loadings).max() < 1e4 else "z.3e"
    rows = [
        [labels[i], *(format(x, style) for x in loadings[i])]
        for i in strongest(loadings, _FEATURES)
    ]
    caption = "Loadings"
    if model.n_features > _FEATURES:
        caption += f" of the {_FEATURES} strongest features"
    if model.n_components > shown:
        caption += f" on the first {shown} components"
    return caption, [["", *model.titles[:shown]], *rows]


def short_label(name: str, width: int) -> str:
    """Return a name on one line, with control characters spelt out, cut in the middle."""
    name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
    keep = (width - 1) // 2
    return name if len(name) <= width else f"{name[:keep]}…{name[-keep:]}"


def _width(text: str) -> int:
    """Count terminal cells: East Asian characters take two, accents none."""
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(bool(unicodedata.combining(c)) for c in text)
