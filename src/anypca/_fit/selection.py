"""Keep some of a model's components, and count the others as discarded."""

from dataclasses import replace

from .._backends import HOST
from .._core import pairs
from .._core.model import Model
from .move import host_spectrum


def selected(model: Model, indices: tuple[int, ...]) -> Model:
    selection = tuple(model.selection[i] if model.selection else i for i in indices)
    if selection == tuple(range(len(indices))):
        selection = ()
    if model.is_complex:
        indices = pairs.both_parts(indices)
    spec, spectrum, discarded = model.spec, host_spectrum(model), model.discarded
    variances, floor = (
        HOST.xp.delete(each, indices)
        for each in (spectrum.variances, spectrum.noise_floor)
    )
    # As in a fit, discarded variance that is only rounding error counts as zero.
    if discarded.variance or (variances > floor).any():
        discarded = discarded.including(variances)
    if model.input_rounding:
        model = replace(model, input_rounding=model.input_rounding + float(floor.sum()))
    names = "components", "variances", "noise_floor", "thresholds"
    arrays = {name: x for name in names if (x := getattr(model, name)) is not None}
    taken = {name: spec.copy(spec.take(x, indices, 0)) for name, x in arrays.items()}
    if model.first_discarded is not None:
        both = HOST.xp.stack([spectrum.variances, HOST.asarray(model.thresholds)])
        dropped = HOST.xp.delete(both, indices, axis=1)
        rest = HOST.xp.hstack([dropped, HOST.asarray(model.first_discarded)])
        order = HOST.xp.argsort(-rest[0], stable=True)
        taken["first_discarded"] = spec.copy(rest[:, order])
    return replace(model, discarded=discarded, selection=selection, **taken)
