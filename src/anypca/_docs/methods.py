"""What follows the summary line in methods' docstrings, and the parts that they share."""

_PARTS = {
    "returns_self": """
Returns
-------
self
    This estimator.
""",
    "returns_scores": """
Returns
-------
array of shape (..., n_samples, n_components)
    The scores, in the library, device and float type of `X`. With
    `whiten="zca"` they have the shape of `X`. With a tuple as `feature_axis`,
    one axis of components takes the place of the first of those axes.
""",
    "returns_reconstruction": """
Returns
-------
array of shape (..., n_samples, n_features)
    The reconstructed samples, in the units of the fitted data. What lay along
    the discarded components is lost.
""",
    "returns_residual": """
Returns
-------
array of shape (..., n_samples, n_features)
    The residuals, in the units of the data and in the float type of `X`.
""",
    "fit_errors": """
Raises
------
ValueError
    If an option is not valid, or `X` has too few samples, an infinite value,
    or a missing value that the estimator is not set to accept. After any
    error the estimator is as it was before the call.
TypeError
    If it is called under `jit`, `vmap` or `compile`. Use `anypca.pca` there.
""",
    "sample_errors": """
Raises
------
ValueError
    If `X` does not have the fitted features, or is not finite. A `PCA` with
    `missing="em"` accepts missing values.
""",
    "select_errors": """
Raises
------
ValueError
    If `components` is out of range, selects nothing, or repeats an index.
""",
    "likelihood_errors": """
Raises
------
ValueError
    If the fit is complex, or the model's covariance is singular because the
    data has no variance in some direction that the model needs.
""",
    "layer_errors": """
Raises
------
ValueError
    If the layer holds no fit, or its buffers were cast to half precision. Also
    if the input is complex or has the wrong width, or is float16 and the
    results could overflow that type.
""",
    "example": """
Examples
--------
>>> import numpy as np
>>> from anypca import PCA
>>> X = np.array([[0.0, 0.0], [4.0, 0.0], [0.0, 2.0], [4.0, 2.0]])
>>> fitted = PCA(1).fit(X)
""",
    "stats_example": """
Examples
--------
>>> from anypca import PCA, stats
>>> fitted = PCA(1).fit([[0, 0], [4, 0], [0, 2], [4, 2]])
""",
}

TEXTS = _PARTS | {
    "fit": """
The data is detached first, so no gradient passes through the fit.

Parameters
----------
$fit_arguments

$returns_self

$fit_errors
""",
    "fit_transform": """
The result equals `fit(X, y, sample_weight).transform(X)`. Gradients pass only
through the projection: the components and the mean count as constants. For
gradients through the fit as well, use `anypca.pca`.

Parameters
----------
$fit_arguments

$returns_scores

$fit_errors
""",
    "transform": """
The samples are centred and scaled as in the fit, projected on the components,
and whitened if `whiten` is set. Gradients pass to `X`, and a Dask array stays
lazy. Use `set_output` to get a data frame or an xarray.

Parameters
----------
$samples

$returns_scores

$sample_errors

$example
>>> fitted.transform([[5.0, 3.0]]).round(2).tolist()
[[3.0]]
""",
    "inverse_transform": """
This undoes any whitening, scaling and centring. Gradients pass to `X`.

Parameters
----------
$scores

$returns_reconstruction

Raises
------
ValueError
    If `X` has the wrong number of scores, or is not finite.

$example
>>> fitted.inverse_transform([[3.0]]).round(2).tolist()
[[5.0, 1.0]]
""",
    "residual": """
The result equals `X - inverse_transform(transform(X))` without whitening. It is
computed in float32 or better and rounded only once, so it is accurate for half
types too. Gradients pass to `X`.

Parameters
----------
$samples
$keep_mean

$returns_residual

$sample_errors

$example
>>> fitted.residual([[5.0, 3.0]]).round(2).tolist()
[[0.0, 2.0]]
>>> fitted.residual([[5.0, 3.0]], keep_mean=True).round(2).tolist()
[[2.0, 3.0]]
""",
    "score_samples": """
The model is a Gaussian with the mean `mean_` and the covariance
`get_covariance()`. For a sample with missing values, the result is the
log-likelihood of the observed ones.

Parameters
----------
$samples

Returns
-------
array of shape (..., n_samples)
    The natural logarithm of each sample's density, in float32 or better.

$likelihood_errors
""",
    "score": """
A higher score on held-out samples means a better model, so cross-validation can
use it to choose `n_components`.

Parameters
----------
$samples
$y

Returns
-------
float
    The mean of `score_samples(X)`.

$likelihood_errors
""",
    "get_covariance": """
It has the explained variances along the components, and `noise_variance_` in
every other direction. Any scaling is then undone.

Returns
-------
array of shape (n_features, n_features)
    The covariance matrix, in the units of the data.

Raises
------
ValueError
    If the fit is complex, or leaves out a feature that has a weight of 0 or no
    observed value.
""",
    "get_precision": """
Returns
-------
array of shape (n_features, n_features)
    The inverse of `get_covariance()`.

Raises
------
ValueError
    If the covariance is singular, or `get_covariance` would raise.
""",
    "get_feature_names_out": """
Parameters
----------
input_features : sequence of str or None, default=None
    The names of the features, as a scikit-learn pipeline passes them.

Returns
-------
numpy.ndarray of shape (n_components,)
    The class's name in lower case with a number, as in `pca0`, `pca1`. With
    `whiten="zca"`, the names of the features.

Raises
------
ValueError
    If `input_features` does not match the fitted features.
""",
    "summary": """
Returns
-------
Summary
    Two tables, to print or to show in a notebook. The first has each
    component's standard deviation, variance and explained variance ratio. The
    second has the loadings of up to 30 features on up to six components.
""",
    "to": """
A fit transforms arrays of any library without this. Use it to get the fitted
arrays elsewhere. They keep their float type if the device has it.

Parameters
----------
$like

Returns
-------
same type as self
    The moved copy.

Raises
------
TypeError
    If `like` is neither an array nor a device.
""",
    "align": """
The sign of a component is arbitrary, so it can flip between fits of similar
data. Align the fits before you compare them. For complex data this turns the
phases. The next batch that an `IncrementalPCA` gets undoes the alignment.

Parameters
----------
reference : fitted estimator, Projection, or array of shape (n_reference, n_features)
    The components to agree with, matched by position. Any components after the
    first n_reference keep their signs.

Returns
-------
same type as self
    The aligned copy.

Raises
------
ValueError
    If `reference` has other features, or is complex while this fit is real.

$example
>>> float(fitted.align([[-1.0, 0.0]]).components_[0, 0])
-1.0
""",
    "to_projection": """
Use it inside `jit`, `vmap` or `compile`, or as a field of an Equinox module.
$equinox

Returns
-------
Projection
    The components, the mean, the scaling and the whitening options, without
    the covariance that an `IncrementalPCA` holds.

Raises
------
ValueError
    If some feature was missing in every fitted sample.
""",
    "equinox": """
An optimiser would train the arrays of a `Projection`, as they are leaves of the
pytree. In Equinox, partition it out of the parameters to keep it frozen.
""",
    "affine": """
Use it to run the projection in another program, such as a vector database. The
map includes any scaling and whitening. It multiplies before it centres, so it
loses digits if the mean is far larger than the standard deviations.

Returns
-------
A : array of shape (n_features, n_components)
    The matrix. With `whiten="zca"` it has n_features columns.
b : array of shape (n_components,)
    The offset, with one entry for each column of `A`.
""",
    "select": """
Nothing is fitted again. The other components count as discarded, so `select(3)`
equals a fit of three components, unless the data had missing values.

Parameters
----------
$components

Returns
-------
PCA
    A new fitted estimator.

$select_errors
""",
    "save": """
The file has the safetensors format. A path is written atomically, so a failure
leaves any existing file as it was. A saved `IncrementalPCA` can take more
batches after it is loaded. Of an xarray's attributes, only those that describe
the values are saved, such as units.

Parameters
----------
path : str, path-like or binary file
    Where to write: a path, or a file that is open for writing.

Raises
------
OSError
    If the file cannot be written.
""",
    "state_dict": """
The default `torch.load` reads the dict of a fit in torch or NumPy. For a fit
in another library, call `to("cpu")` first. An estimator that is not fitted
gives only its options.

Returns
-------
dict
    The arrays, and one string that holds the options, for `load_state_dict`.
""",
    "load_state_dict": """
The options in the state replace those that this estimator was built with. The
fit is in the library and on the device of the state's arrays. A NumPy fit stays
in NumPy if its arrays have become CPU tensors, as they do in `torch.save`.

Parameters
----------
state : dict
    What `state_dict` of the same class returned.

$returns_self

Raises
------
ValueError
    If the state is not valid, or comes from the other class.

$example
>>> PCA().load_state_dict(fitted.state_dict())
PCA(n_components=1)
""",
    "sklearn_fit": """
Parameters
----------
$sklearn_data
$y

$returns_self

$sklearn_errors
""",
    "sklearn_errors": """
Raises
------
ValueError
    If an option or `X` is not valid. Any earlier fit is then kept.
""",
    "sklearn_scores": """
Returns
-------
array of shape (n_samples, n_components)
    The coordinates of each sample along the components.
""",
    "sklearn_transform": """
Parameters
----------
$sklearn_data

$sklearn_scores

Raises
------
ValueError
    If `X` does not have the fitted features, or is not finite.
""",
}
