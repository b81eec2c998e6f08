"""Check the public docstrings with numpydoc, and that docs/api.md is made from them."""

import argparse
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate
from public import MODULES, members, objects

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
# All other checks apply. These ask every object for an extended summary, a See Also
# section and an example.
IGNORED = {"ES01", "SA01", "EX01"}
LISTS = (
    "Parameters", "Other Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns",
)  # fmt: skip
INTRODUCTION = """\
<!-- Made from the docstrings by `python ci/docstrings.py --write`. Do not edit. -->

# API reference

This page describes the public functions and classes, with the same text as `help()`.
Modules and names that start with an underscore are private. If you do not know which
one you need, start with [the guide to choosing](choosing.md).

An "array" is an array of any [supported library](limits.md), such as NumPy, PyTorch,
CuPy or JAX. In a shape, `...` stands for any number of leading axes.
"""


def import_modules() -> list[ModuleType]:
    """Import the public modules, with a mock of torch, which is slow to install."""
    importlib.import_module("anypca.sklearn")  # SciPy must not meet the mock
    torch = MagicMock()
    torch.nn.Module = type("Module", (), {})
    torch.autograd.Function = type("Function", (), {})
    sys.modules.update({"torch": torch, "torch.distributed": torch.distributed})
    return [importlib.import_module(name) for name in MODULES]


def problems(path: str, value: Any) -> Iterator[str]:
    for code, message in validate(path)["errors"]:
        if code not in IGNORED:
            yield f"{code} {message}"
    if unfilled := re.findall(r"\$\w+", value.__doc__ or ""):
        yield f"{unfilled[0]} was not filled in. Put it alone on a line, under @documented."
    if inspect.isclass(value):
        listed = {entry.name for entry in parsed(value)["Attributes"]}
        for name, member in members(value).items():
            if isinstance(member, property) and name not in listed:
                yield f"{name} is not in the Attributes section."


def parsed(value: Any) -> NumpyDocString:
    return NumpyDocString(inspect.cleandoc(value.__doc__ or ""))


def heading(path: str, value: Any) -> str:
    # Without the word, `anypca.PCA` and `anypca.pca` would have the same anchor.
    return f"class `{path}`" if inspect.isclass(value) else f"`{path}`"


def link(text: str, path: str, value: Any) -> str:
    anchor = re.sub(r"[^\w ]", "", heading(path, value)).lower().replace(" ", "-")
    return f"[`{text}`](#{anchor})"


def signature(name: str, value: Any) -> str:
    found = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    if hasattr(value, "_fields"):  # a named tuple
        found = inspect.signature(value)
    plain = [
        p.replace(annotation=p.empty)
        for p in found.parameters.values()
        if p.name not in ("self", "cls")
    ]
    lines, text = [f"{name}("], str(inspect.Signature(plain))[1:].replace("'", '"')
    for word in text.split():
        if len(lines[-1]) + len(word) > 80:
            lines.append("   ")
        lines[-1] += word if lines[-1].endswith("(") else f" {word}"
    return "\n".join(["```py", *lines, "```"])


def entry_text(entry: Any) -> str:
    title = f"`{entry.name}` (*{entry.type}*)" if entry.name else f"*{entry.type}*"
    return "\n".join([f"- {title}:", *(line and f"  {line}" for line in entry.desc)])


def blocks_of(path: str, value: Any) -> Iterator[str]:
    """Yield a docstring as blocks of Markdown."""
    doc = parsed(value)
    yield signature(path.rpartition(".")[2], value)
    yield "\n".join(doc["Summary"])
    yield "\n".join(doc["Extended Summary"])
    for section in LISTS:
        if doc[section]:
            yield f"**{section}**"
            yield "\n".join(map(entry_text, doc[section]))
    if doc["See Also"]:
        yield "**See also**"
        yield "\n".join(
            f"- {', '.join(f'`{name}`' for name, _ in names)}: {' '.join(text)}"
            for names, text in doc["See Also"]
        )
    for section in ("Warnings", "Notes", "References", "Examples"):
        if doc[section]:
            yield f"**{section}**"
            for _, lines in groupby(doc[section], bool):
                text = "\n".join(lines)
                yield f"```pycon\n{text}\n```" if text.startswith(">>>") else text


def class_blocks(path: str, cls: type, seen: dict[Any, str]) -> Iterator[str]:
    """Yield the methods. One that is already on the page only gets a link."""
    methods = {n: m for n, m in members(cls).items() if not isinstance(m, property)}
    for name, method in methods.items():
        seen.setdefault(method, f"{path}.{name}")
    yield "**Methods**"
    yield "\n".join(
        f"- {link(name, seen[method], method)}: {' '.join(parsed(method)['Summary'])}"
        for name, method in methods.items()
    )
    for name, method in methods.items():
        if seen[method] == f"{path}.{name}":
            yield f"#### {heading(seen[method], method)}"
            yield from blocks_of(seen[method], method)


def page_blocks(modules: list[ModuleType]) -> Iterator[str]:
    exports = {
        module: {f"{module.__name__}.{n}": getattr(module, n) for n in module.__all__}
        for module in modules
    }
    yield INTRODUCTION
    rows = [
        f"| {link(path, path, value)} | {' '.join(parsed(value)['Summary'])} |"
        for values in exports.values()
        for path, value in values.items()
    ]
    yield "\n".join(["| Name | Purpose |", "|---|---|", *rows])
    seen: dict[Any, str] = {}
    for module, values in exports.items():
        yield f"## Module `{module.__name__}`"
        yield inspect.cleandoc(module.__doc__ or "")
        for path, value in values.items():
            yield f"### {heading(path, value)}"
            yield from blocks_of(path, value)
            if inspect.isclass(value):
                yield from class_blocks(path, value, seen)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/api.md first")
    write, modules = parser.parse_args().write, import_modules()
    found = [
        f"{path}: {problem}"
        for module in modules
        for path, value in objects(module)
        for problem in problems(path, value)
    ]
    page = "\n\n".join(filter(None, map(str.strip, page_blocks(modules)))) + "\n"
    if write:
        PAGE.write_text(page, "utf-8", newline="\n")
    elif PAGE.read_text("utf-8") != page:
        found.append("docs/api.md is out of date. Run: python ci/docstrings.py --write")
    for line in found:
        print(line)
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
