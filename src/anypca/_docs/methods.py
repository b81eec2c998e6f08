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
    "to": """
A fit transforms arrays of any library without this. Use it to get the fitted
arrays elsewhere. They keep their float type if the device has it.

Parameters
----------
like : array, torch.device or str
    An array whose library and device to use. A torch device, or the name of one
    such as `"cpu"`, moves the fit to torch.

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
phases. An `IncrementalPCA` returns to its own signs with its next batch, or with
another `n_components`; `select` keeps them.

Parameters
----------
reference : estimator, Projection or array of shape (n_reference, n_features)
    The components to agree with, matched by position. Any components after the
    first n_reference keep their signs. For a stack it may be a stack too.

Returns
-------
same type as self
    The aligned copy.

Raises
------
ValueError
    If `reference` has other features, or is complex while this fit is real.
""",
    "orient": """
Use it where a direction must have a meaning, as a steering vector must. For
complex data this turns the phases. An `IncrementalPCA` returns to its own signs with
its next batch, or with another `n_components`; `select` keeps them.

Parameters
----------
$samples
y : array of shape (..., n_samples)
    A number or a boolean for each sample. It is repeated along any axes of
    samples, or of a stack, that it lacks.

Returns
-------
same type as self
    The copy, in which no component's scores have a negative covariance with `y`.

Raises
------
ValueError
    If `y` is constant, is not finite or does not match the samples, or if
    `transform` would refuse `X`.
""",
    "unstack": """
Each has its own number of components, without padding, and takes data that
lacks the axes of the stack. None shares memory with the stack.

Returns
-------
list of the same type as self
    The fits, in C order.

Raises
------
ValueError
    If this is not a stack, or `select` has left one of its fits no component.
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
equals a fit of three components. With missing values in large or wide data it can
differ, as the fills then depend on the number of components.

Parameters
----------
$components

Returns
-------
PCA
    A new fitted estimator.

$select_errors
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
