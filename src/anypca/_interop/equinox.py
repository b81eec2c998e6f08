"""Keep Equinox from leaving a fit out of a checkpoint in silence."""

import traceback
from typing import NoReturn


class NoPytree:
    @property
    def __jax_array__(self) -> NoReturn:
        # Equinox skips a leaf that lacks this. It also asks for other reasons, which
        # must go on working.
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(None))
        if any(each.get("__name__") == "equinox._serialisation" for each in callers):
            raise TypeError(
                f"A {type(self).__name__} is no pytree, so a checkpoint would lack its "
                "fit. Keep its to_projection() in the module instead."
            )
        raise AttributeError("__jax_array__")
