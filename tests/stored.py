"""Store a fit, and open it again."""

import io

from anypca import load


def through_a_file(fitted):
    fitted.save(file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))
