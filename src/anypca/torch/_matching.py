"""Find a model's layers by name, by pattern or by class."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

Layer = str | type[nn.Module]


def layers_of(
    model: nn.Module, layers: Layer | Iterable[Layer]
) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    is_one = isinstance(layers, str | type | nn.Module)
    wanted: list[Any] = [layers] if is_one else list(layers)  # type: ignore[arg-type]
    if not wanted:
        raise ValueError("layers is empty. Give names from model.named_modules().")
    known = dict(model.named_modules(remove_duplicate=False))
    return {name: known[name] for each in wanted for name in _names_for(each, known)}


def _names_for(wanted: Any, known: Mapping[str, nn.Module]) -> list[str]:
    if isinstance(wanted, type) and issubclass(wanted, nn.Module):
        names = [name for name, module in known.items() if isinstance(module, wanted)]
        if not names:
            kinds = sorted({type(module).__name__ for module in known.values()})
            raise ValueError(
                f"The model has no layer of the class {wanted.__name__}. Its classes are "
                f"{', '.join(kinds)}."
            )
    elif not isinstance(wanted, str):
        raise TypeError(
            f"layers holds a {type(wanted).__name__}. Give names as "
            "model.named_modules() lists them, patterns of them, or module classes."
        )
    elif not (names := [wanted] if wanted in known else _outermost(wanted, known)):
        near = get_close_matches(wanted, known, cutoff=0)
        raise ValueError(f"The model has no layer {wanted!r}. The nearest are {near}.")
    # A module that has several names would be recorded under each, from all its calls.
    first = {id(known[name]): name for name in reversed(names)}
    return [name for name in names if first[id(known[name])] == name]


def _outermost(pattern: str, known: Mapping[str, nn.Module]) -> list[str]:
    """Return the matches that lie in no other, so that `blocks.*` means the blocks."""
    names: list[str] = []
    for name, module in known.items():  # each module is followed by those inside it
        is_inside = bool(names) and name.startswith(f"{names[-1]}.")
        is_called = type(module).forward is not nn.Module.forward
        if name and is_called and not is_inside and fnmatchcase(name, pattern):
            names.append(name)
    return names
