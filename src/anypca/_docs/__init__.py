"""Docstring text that several public objects share.

In a docstring under `@documented`, a line that holds only `$name` stands for the text of
that name in one of this package's modules. A text may name others.
After changing a public docstring, run `python ci/docstrings.py --write`.
"""

import re
from typing import TypeVar

from . import attributes, methods, parameters, plots

T = TypeVar("T")

_TEXTS = parameters.TEXTS | attributes.TEXTS | methods.TEXTS | plots.TEXTS
_PLACEHOLDER = re.compile(r"^( *)\$(\w+)$", re.MULTILINE)


def documented(target: T) -> T:
    """Fill in the docstring. The object is not wrapped, as compilers must trace it."""
    if target.__doc__:  # `python -OO` removes docstrings
        target.__doc__ = _PLACEHOLDER.sub(_text_for, target.__doc__)
    return target


def _text_for(placeholder: re.Match[str]) -> str:
    indent, name = placeholder.groups()
    lines = _PLACEHOLDER.sub(_text_for, _TEXTS[name].strip()).split("\n")
    return "\n".join(line and indent + line for line in lines)
