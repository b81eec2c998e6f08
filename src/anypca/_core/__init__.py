"""The method, as pure functions of arrays shaped `(..., n, d)`.

Nothing here reads the host, branches on a value, warns or names a library. What could go
wrong is returned as a status, for `_fit.run` to read. Vectors are rows, and a number for
each matrix has the shape `(..., 1)`.
"""
