"""Entries for the Parameters sections of several docstrings."""

TEXTS = {
    "whitening": """
whiten : bool or "zca", default=False
    $whiten_choices
whiten_eps : float, default=0.0
    $whiten_eps_meaning
$whiten_power
""",
    "whiten_choices": """
True divides each score by its standard deviation, so that it has variance 1.
`"zca"` then rotates the scores back, so that there is one for each feature.
""",
    "whiten_eps_meaning": """
Whitening adds this to each variance, so that it does not amplify very small
components.
""",
    "whiten_power": """
whiten_power : float, default=0.5
    Whitening divides by `(variance + whiten_eps) ** whiten_power`. A power
    between 0 and 0.5 whitens in part.
""",
    "scaling": """
center : bool, default=True
    Whether to subtract each feature's mean. False gives a truncated SVD.
standardize : bool, default=False
    Whether to divide each feature by its standard deviation. Use it when the
    features have different units.
ddof : float, default=1
    Variances are sums of squares divided by `n_samples - ddof`.
""",
    "feature_weight": """
feature_weight : array of shape (n_features,) or None, default=None
    Each feature is multiplied by the square root of its weight, after any
    standardising. A weight of 0 leaves the feature out, so that it is reconstructed
    as its mean, but NaN in it still counts as missing. Labelled weights are matched
    to labelled features. Several feature axes may be given flat or as they are.
""",
    "max_components": """
max_components : int or None, default=None
    An upper limit on whatever `n_components` asks for. If that is None, this many
    are kept, or all if there are fewer.
""",
    "estimator_options": """
n_components : int, float, str or None, default=None
    How many components to keep. A rule always keeps at least one.

    - An int keeps that many, and None keeps min(n_samples, n_features).
    - A float between 0 and 1 keeps the fewest components whose explained
      variance ratios sum to more than it.
    - `"kaiser"` keeps those whose variance is above the mean of all variances.
    - `"mle"` uses Minka's estimate, which needs n_samples >= n_features.
    - `"parallel"` uses Horn's parallel analysis.
    - `"gavish-donoho"` uses the optimal hard threshold for noise that is equal
      in all features.
    - `"rank"` keeps all whose variance is more than rounding error.
$max_components
$whitening
$scaling
feature_axis : int, tuple of int or None, default=None
    The axis that holds the features; all other axes hold samples. Use -1 for
    tokens of shape (batch, length, width), and 1 for NCHW feature maps. The
    axes of a tuple are the features together, as (1, 2, 3) for whole images.
    With None, an array to fit must be a matrix, and an array to transform has
    its features last; in an xarray, all dimensions but the first are features.
stack_axis : int, tuple of int or None, default=None
    The axes that index independent fits, such as heads, positions or experts.
    Every fitted array gains them as leading axes; data and scores keep them
    where they are. If a fraction or a rule gives a fit fewer components than
    others, its arrays are padded with zeros.
$feature_weight
""",
    "verbose": """
verbose : bool, default=False
    Whether to show a progress bar while fitting. It appears only in a terminal, or in
    a notebook that has ipywidgets.
""",
    "stack_arguments": """
X : array of shape (..., n_samples, n_features)
    A matrix, or a stack of matrices that are fitted one by one. It may be real
    or complex, and must be in memory. A single matrix may be sparse.
n_components : int, float, str or None
    How many components to keep, as for `PCA`. It decides the shapes of the
    results, so it must be an int or None for a stack, and under `jit`, `vmap`
    or `compile`.
$max_components
$whitening
$scaling
sample_weight : array of shape (..., n_samples) or None, default=None
    $sample_weight_meaning
$feature_weight
    All matrices share these weights, which must be constants: not traced, and
    with no gradient.
""",
    "stack_errors": """
ValueError
    If an option is not valid, or a matrix is not finite or has too few samples.
    Under `jit`, `vmap` or `compile` the values cannot be checked, so the
    results of such a matrix are NaN.
TypeError
    If `X` is a Dask array, or `feature_weight` is not a constant.
""",
    "fit_arguments": """
X : array of shape (n_samples, n_features)
    The data, real or complex: an array of any supported library, a sparse
    matrix, a data frame, an xarray, a Dask array, or an array in an HDF5, zarr
    or netCDF file. With `feature_axis` it may have more axes. It may also be a
    list of arrays, a nested, packed or distributed tensor, a column of vectors,
    a safetensors slice or an AnnData.
$y
sample_weight : array of shape (n_samples,) or None, default=None
    $sample_weight_meaning
    With `feature_axis`, it has the shape of `X` without the feature axes.
    With `stack_axis`, it may also lack the axes of the stack.
""",
    "sample_weight_meaning": """
How many times each sample counts: an integer repeats it, and a boolean mask
selects samples. If the weights sum to 1, use `ddof=0`.
""",
    "y": """
y : object, default=None
    Ignored. It is accepted because scikit-learn's pipelines pass it. Pass a
    mask as `sample_weight`, not here.
""",
    "samples": """
X : array of shape (..., n_samples, n_features)
    Samples with the same features as the fitted data, in any supported library
    and on any device. With `feature_axis`, the features are on that axis.
""",
    "scores": """
X : array of shape (..., n_samples, n_components)
    Scores, as `transform` returns them.
""",
    "frozen_samples": """
X : array of shape (..., n_samples, n_features) or (n_features,)
    Samples, or a single sample. If the projection is a stack of fits, the
    leading axes of `X` are broadcast against those of the stack. A projection with
    gradients gives results in its own library, so that they keep those gradients.
""",
    "keep_mean": """
keep_mean : bool, default=False
    True adds the mean back to the residual. The result is then the input with
    its scores on the kept components replaced by those of the mean, which is
    known as mean ablation.
""",
    "components": """
components : int, slice, list of int or list of bool
    Which components to keep. An int keeps the first so many, and a list of
    indices keeps those, in that order. A boolean mask has one entry for each
    component. An array may take the place of a list.
""",
    "fitted": """
fitted : PCA or IncrementalPCA
    An estimator that was fitted to real data.
""",
    "fitted_or_frozen": """
fitted : PCA, IncrementalPCA or Projection
    A fit of real or complex data.
""",
    "optional_samples": """
X : array of shape (..., n_samples, n_features) or None, default=None
    Samples to describe. With None, the result describes the features.
""",
    "tensor": """
x : torch.Tensor of shape (..., n_features)
    Real samples. The features are on the layer's feature axis, which is the
    last by default.
""",
    "buffer_options": """
device : torch.device, str or None, default=None
    The device of the buffers.
dtype : torch.dtype or None, default=None
    The float type of the buffers. A half type gives float32.
""",
    "sklearn_data": """
X : array or sparse matrix of shape (n_samples, n_features)
    The samples, which must be real and finite. They are not changed.
""",
    "sklearn_whiten": """
whiten : bool, default=False
    Whether to divide each score by its standard deviation.
""",
    "sklearn_copy": """
copy : bool, default=True
    Ignored, as the input is never changed.
""",
}
