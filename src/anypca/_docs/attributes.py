"""Entries for the Attributes sections of the estimators."""

TEXTS = {
    "basic_attributes": """
components_ : array of shape (n_components, n_features)
    The principal components, as orthonormal rows, from the largest variance
    down. In each row, the entry of the largest magnitude is positive.
explained_variance_ : array of shape (n_components,)
    The variance of the data along each component.
explained_variance_ratio_ : array of shape (n_components,)
    Each explained variance divided by the total variance of the data. It is
    zero for constant data.
singular_values_ : array of shape (n_components,)
    The singular values of the data, after any centring, scaling and weighting.
noise_variance_ : float
    The variance that the components do not explain, divided by
    `n_features - n_components`.
n_components_ : int
    The number of components that were kept.
n_features_in_ : int
    The number of features.
""",
    "fitted_attributes": """
$basic_attributes
feature_names_in_ : numpy.ndarray of shape (n_features,)
    The column labels, as text. It exists only after a fit on a data frame that
    has no integer among its column labels.
n_samples_ : int or float
    The number of samples, or the sum of their weights.
mean_ : array of shape (n_features,)
    The mean that is subtracted from each feature. With `center=False` it is
    zero, except that standardising still subtracts a constant feature's value.
var_ : array of shape (n_features,)
    Each feature's variance about `mean_`. As in scikit-learn, its divisor is
    n_samples, whatever `ddof` is.
scale_ : array of shape (n_features,) or None
    Each feature's standard deviation, or None without `standardize`. For an
    exactly constant feature it is 1. If a feature varies only by rounding
    error, it is `max(1, abs(mean))`.
loadings_ : array of shape (n_features, n_components)
    The components as columns, each multiplied by its standard deviation.
solver_ : str
    The solver that produced the result.
""",
    "attribute_notes": """
The fitted arrays are in the library and on the device of the data. They cannot
be assigned, and each read returns a copy. Before a fit, reading one raises
`NotFittedError`, and so do the methods that need a fit. That error is both a
`ValueError` and an `AttributeError`.

With a `stack_axis`, each array has the shape of the stack in front, and each number
that belongs to a fit is a NumPy array of that shape: `n_components_`, `n_samples_`
and `noise_variance_`.

With a tuple as `feature_axis`, `components_` and `mean_` are flat, with the
axes in the order of the tuple.

For complex data the variances are real, the largest entry of each component is
real and positive, and the scores are `(X - mean_) @ components_.conj().T`.
""",
    "sklearn_attributes": """
$basic_attributes
feature_names_in_ : numpy.ndarray of shape (n_features,)
    The column names, after a fit on a data frame whose names are all text.
mean_ : array of shape (n_features,)
    The mean of each feature.
""",
    "result_arrays": """
components : array of shape (..., n_components, n_features)
    The principal components, as orthonormal rows.
explained_variance : array of shape (..., n_components)
    The variance of the data along each component.
explained_variance_ratio : array of shape (..., n_components)
    Each explained variance divided by the total variance.
mean : array of shape (..., n_features)
    The mean that is subtracted from each feature.
""",
    "pca_results": """
scores : array of shape (..., n_samples, n_components)
    The coordinates of each sample along the components. With `whiten="zca"`
    the last axis has length n_features.
$result_arrays
""",
    "svd_results": """
U : array of shape (..., n, k)
    The left singular vectors, as orthonormal columns.
S : array of shape (..., k)
    The singular values, from the largest down.
Vh : array of shape (..., k, d)
    The right singular vectors, as orthonormal rows. In each row, the entry of
    the largest magnitude is real and positive.
""",
    "stream_moments": """
weight : int or float
    The number of samples, or the sum of their weights, as in `n_samples_`.
mean : array of shape (..., n_features)
    The mean. With `center=False` it is zero.
covariance : array of shape (..., n_features, n_features)
    The covariance about that mean, with the divisor `weight - ddof`.
""",
    "limits": """
t2 : float
    The limit for `hotelling_t2`.
q : float
    The limit for `q_residuals`.
""",
    "rotated": """
loadings : array of shape (n_features, n_components)
    The rotated loadings, `fitted.loadings_ @ rotation`. The columns are not
    sorted again.
rotation : array of shape (n_components, n_components)
    The orthogonal matrix of the rotation.
""",
}
