"""The mathematics, as pure functions of arrays shaped `(..., n, d)`.

Nothing here reads the host, branches on a value, warns or names a library, so eager and
traced fits share it. What could go wrong is returned as a status, for `_fit` to read.
Vectors are rows, and a number for each matrix has the shape `(..., 1)`.
"""
