"""Mathematics that the layers above share, as pure functions of `(..., n, d)` arrays.

Nothing here warns, refuses or names a library, so eager and traced fits share this code.
Vectors are rows, and a value with one number for each matrix has the shape `(..., 1)`.
"""
