"""Docstring text that the functions of `anypca.plot` share."""

TEXTS = {
    "plotted_fit": """
fitted : PCA or IncrementalPCA
    An estimator that was fitted to real data, on any backend.
""",
    "ax": """
ax : matplotlib.axes.Axes, optional
    The axes to draw on. By default, a new figure is made.
""",
    "plane": """
components : sequence of 2 ints, default (0, 1)
    The components on the x and y axes, counted from 0.
""",
    "ellipses": """
ellipses : bool or float, default False
    Whether to draw an ellipse for each group of `color`, or one for all samples if there
    is no `color`. It holds this fraction of a Gaussian with the group's mean and
    covariance, and True means 0.95. A group needs three samples to get one, and samples
    whose group is missing get none.
""",
    "point_labels": """
labels : True or array-like of shape (n_samples,), optional
    Text to write beside each sample; missing and empty entries are left out. True, or a
    boolean mask, takes the text from the index of a pandas frame, or else from the row
    numbers. Up to 60 labels are drawn, from the outermost in, if they have room.
""",
    "features": """
features : sequence or None, default None
    The only features to draw, all with labels. Give their column labels, or their
    positions if the fit has no labels. By default the 30 longest arrows are drawn, and
    those whose labels would collide are faint and have none.
""",
    "returns_axes": """
Returns
-------
matplotlib.axes.Axes
    The axes of the plot. Save it with ``ax.figure.savefig(path)``.
""",
    "needs_matplotlib": """
ImportError
    If matplotlib is not installed.
""",
}
