"""A program keeps working. signatures.txt lists what has been released."""

import inspect
import pkgutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("signatures.txt").read_text().splitlines()


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_name_takes_the_same_arguments(line):
    name, bracket, arguments = line.partition("(")
    if name.startswith("anypca.torch"):
        pytest.importorskip("torch")
    found = pkgutil.resolve_name(name)
    if not bracket:
        assert isinstance(found, property)
        return
    now = inspect.signature(found).parameters.values()
    names = {part.strip(" *").partition("=")[0] for part in arguments[:-1].split(",")}
    # Only keyword arguments that have a default may have been added.
    old = [
        p
        for p in now
        if p.name in names or p.kind != p.KEYWORD_ONLY or p.default is p.empty
    ]
    assert (
        name + str(inspect.Signature([p.replace(annotation=p.empty) for p in old]))
        == line
    )
